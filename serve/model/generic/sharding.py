"""Which rows or columns of each Linear one rank holds, by the model's own `base_model_tp_plan`."""

from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any

from fp8_format.errors import Fp8KitError

from .products import Part

# Every other style leaves a module whole on each rank. transformers has renamed these between versions.
_GATHERED = ("colwise_gather_output", "colwise_rep")
_BY_ROWS, _BY_COLUMNS = ("colwise", *_GATHERED), ("rowwise", "rowwise_split_input", "rowwise_rep")


class Sharding:
    def __init__(self, config: Any, modules: Iterable[str], rank: int, size: int) -> None:
        """`modules` are the projections, as in memory."""
        self.rank, self.size = rank, size
        self._plan = (config.get_text_config().base_model_tp_plan or {}) if size > 1 else {}
        self._refusal = f"the architecture {config.model_type!r} cannot be split {size} ways"
        if size > 1 and not any(self._style(module) in _BY_ROWS + _BY_COLUMNS for module in modules):
            raise Fp8KitError(f"{self._refusal}: transformers has no tensor-parallel plan for its layers")

    def rows(self, module: str, count: int) -> Part:
        style = self._style(module)
        if style in _GATHERED and count >= self.size:
            return Part(self.share(count), count, True)
        return Part(self._equal_share(module, count) if style == "colwise" else range(count), count, False)

    def columns(self, module: str, count: int) -> range | None:
        return self._equal_share(module, count) if self._style(module) in _BY_COLUMNS else None

    def splits(self, count: int) -> bool:
        """Into equal shares, and even ones, since the kernels take columns in pairs."""
        return self.size > 1 and count % (2 * self.size) == 0

    def share(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _equal_share(self, module: str, count: int) -> range:
        if not self.splits(count):
            raise Fp8KitError(f"{self._refusal}: {module} is {count} wide; change --tensor-parallel-size")
        return self.share(count)

    def _style(self, module: str) -> str | None:
        return next((style for pattern, style in self._plan.items() if fnmatch(f".{module}", f"*.{pattern}")), None)
