"""A config's values under one spelling. A bad one is refused by the name that the file gives it."""

import math
from typing import Any

from ..errors import Fp8KitError
from .families import Family


class Values(dict[str, Any]):
    """Holds only the keys that the family reads, with its defaults for those that `raw` lacks."""

    def __init__(self, raw: dict[str, Any], family: Family) -> None:
        self._spellings = {
            key: next(filter(raw.__contains__, names), names[-1]) for key, names in family.spellings.items()
        }
        super().__init__({key: raw.get(self.spelled(key), default) for key, default in family.defaults.items()})

    def spelled(self, key: str) -> str:
        return self._spellings.get(key, key)

    def count(self, key: str, fallback: int | None = None, most: int = 2**31 - 1) -> int:
        value = fallback if self.get(key) is None else self[key]
        if type(value) is not int or not 0 < value <= most:
            raise Fp8KitError(f"config.json: {self.spelled(key)} cannot be {value!r}")
        return value

    def number(self, key: str, fallback: float = 1.0) -> float:
        return positive(self.spelled(key), self.get(key, fallback))


def positive(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise Fp8KitError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)
