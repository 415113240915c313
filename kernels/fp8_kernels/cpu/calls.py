"""Packs an op's arguments as its struct in calls.h, and refuses those that do not match it."""

import re
import struct
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

CALL_BYTES = 256  # sizeof(Call) in team.c
_CODES = {"i64": "q", "double": "d"}
_ELEMENTS = {"float": torch.float32, "int32_t": torch.int32, "char": None, "void": None}  # None is any

Arguments = dict[str, Any]  # by field name: tensors or None for pointers, and numbers


class Field(NamedTuple):
    name: str
    type: str  # of what it points to, for a pointer
    pointer: bool

    def accepts(self, value: object) -> bool:
        if not self.pointer:
            return isinstance(value, Integral if self.type == "i64" else float)
        return value is None or (isinstance(value, Tensor) and _ELEMENTS[self.type] in (None, value.dtype))


def _elements(array: re.Match[str]) -> str:
    return ", ".join(f"{array[1]}{index}" for index in range(int(array[2])))


def read_ops(header: str) -> dict[str, list[Field]]:
    """Each op's fields, with a nested struct's in its place."""
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    header = re.sub(r"(\w+)\[(\d+)\]", _elements, header)
    structs: dict[str, list[Field]] = {}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, flags=re.DOTALL):
        structs[name] = []
        for declaration in body.split(";")[:-1]:
            kind, names = declaration.strip().removeprefix("const ").split(maxsplit=1)
            for declared in map(str.strip, names.split(",")):
                field = Field(declared.lstrip("*"), kind, declared.startswith("*"))
                if kind in structs and not field.pointer:
                    structs[name] += structs[kind]
                elif field.name.isidentifier() and kind in (_ELEMENTS if field.pointer else _CODES):
                    structs[name].append(field)
                else:
                    raise TypeError(f"{name} in calls.h cannot hold {kind} {declared}: use i64, double or a pointer")
    return {op: structs[name] for op, name in re.findall(r"void (\w+)\(const (\w+) \*", header)}


class Encoder:
    """Of one op's calls. The backend calls each op from one place, so only the first call is checked."""

    def __init__(self, op: str, address: int, fields: list[Field]) -> None:
        self._op, self._address, self._fields, self._checked = op, address, fields, False
        self._pointers = [index for index, field in enumerate(fields) if field.pointer]
        layout = "q" + "".join("q" if field.pointer else _CODES[field.type] for field in fields)
        self._struct = struct.Struct(f"{layout}{CALL_BYTES - struct.calcsize(layout)}x")

    def encode(self, arguments: Arguments) -> bytes:
        """One call, as `run` in team.c takes it. The caller keeps the tensors alive."""
        if not self._checked:
            self._check(arguments)
        values = list(arguments.values())
        for index in self._pointers:
            values[index] = 0 if values[index] is None else values[index].data_ptr()
        return self._struct.pack(self._address, *values)

    def _check(self, arguments: Arguments) -> None:
        names = [field.name for field in self._fields]
        if list(arguments) != names:
            raise TypeError(f"{self._op} takes ({', '.join(names)}) in calls.h, not ({', '.join(arguments)})")
        for field, value in zip(self._fields, arguments.values(), strict=True):
            if not field.accepts(value):
                given = f"a tensor of {value.dtype}" if isinstance(value, Tensor) else repr(value)
                raise TypeError(f"{self._op} takes {field.type} {'*' * field.pointer}{field.name}, not {given}")
        self._checked = True
