"""Gives a blank model its parameters from the tensors of a checkpoint, a few at a time."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..models.inventory import Gemm, Inventory, Stacked
from .conversions import Conversions, dtypes_in_memory

Read = Callable[[str], Tensor]  # a tensor by its name on disk, in its shape there
Cast = Callable[[Tensor, torch.device, torch.dtype], Tensor]


class Maker(NamedTuple):
    targets: list[str]  # the parameter that it makes, under each of its names. A split makes that one's siblings too
    sources: Collection[str]
    make: Callable[[Read], dict[str, Tensor]]


class Parameters:
    def __init__(self, model: Any, inventory: Inventory, names: Iterable[str], dtype: torch.dtype) -> None:
        """`names` are the stored tensors, with experts one by one."""
        self._model, state = model, model.state_dict()
        self._dtypes = dtypes_in_memory(model, dtype)
        self.makers: list[Maker] = []
        for gemm in (gemm for gemm in inventory.gemms if gemm.routed):
            for held in gemm.in_memory:
                target = held.name
                sources = {f"{group.members[member].name}.weight" for group in gemm.groups for member in held.members}
                self.makers.append(Maker([target], sources, partial(_stack, gemm, held, target, state[target])))
        experts = {name for maker in self.makers for name in maker.sources}
        self._conversions = Conversions(model, [name for name in names if name not in experts], inventory.prefix)
        for target, conversion in self._conversions.by_target.items():
            self.makers.append(Maker(self._twins(target), [*conversion.sources], partial(conversion.run, model)))

    def load(self, makers: Iterable[Maker], read: Read, device: torch.device, cast: Cast = Tensor.to) -> list[str]:
        """Returns the parameters that it filled."""
        filled = []
        for maker in makers:
            for parameter, tensor in maker.make(read).items():
                tensor = cast(tensor, device, self._dtypes[parameter])
                for twin in self._twins(parameter):
                    self.put(twin, tensor)
                    filled.append(twin)
        return filled

    def put(self, parameter: str, tensor: Tensor) -> None:
        path, _, leaf = parameter.rpartition(".")
        module = self._model.get_submodule(path)
        setattr(
            module, leaf, nn.Parameter(tensor, False) if isinstance(getattr(module, leaf), nn.Parameter) else tensor
        )

    def hollow(self, parameters: Iterable[str], device: torch.device | None = None, value: float = 0) -> None:
        """Values that take no memory, for code that asks a weight for its shape, dtype or device."""
        for parameter in parameters:
            path, _, leaf = parameter.rpartition(".")
            shape, dtype = getattr(self._model.get_submodule(path), leaf).shape, self._dtypes[parameter]
            filler = torch.full((), value if dtype.is_floating_point else 0, dtype=dtype, device=device)
            self.put(parameter, filler.expand(shape))

    def hollow_all(self, device: torch.device, value: float = 0) -> None:
        """Every parameter. The buffers, which have their values, move to the device."""
        self.hollow([name for name, _ in self._model.named_parameters(remove_duplicate=False)], device, value)
        for module in self._model.modules():
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, buffer.to(device))

    def _twins(self, parameter: str) -> list[str]:
        """As in transformers, one that is stored for itself is not tied."""
        twins = (twin for twin in self._conversions.twins(parameter) if twin not in self._conversions.by_target)
        return [*dict.fromkeys([parameter, *twins])]


def _stack(gemm: Gemm, held: Stacked, target: str, like: Tensor, read: Read) -> dict[str, Tensor]:
    whole, count, columns = torch.empty_like(like, device="cpu"), len(gemm.groups), gemm.groups[0].columns
    stack = whole.view(count, columns, -1).mT if held.transposed else whole.view(count, -1, columns)
    for matrix, group in zip(stack, gemm.groups, strict=True):
        for member, rows in zip(held.members, held.split(matrix), strict=True):
            weight = read(f"{group.members[member].name}.weight")
            rows.copy_(weight.T if group.members[member].transposed else weight)
    return {target: whole}
