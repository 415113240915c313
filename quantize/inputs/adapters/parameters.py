"""A LoRA on peft's `target_parameters`, such as stacked experts, as a pair of factors for each tensor on disk."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from fp8_format.files.source import ADAPTER
from fp8_format.files.storage import Entry

from .lora import Lora

if TYPE_CHECKING:
    from fp8_format.discovery.names import DiskNames


class Factors(NamedTuple):
    """`left @ right` has the tensor's own shape. Both are views of the adapter's tensors."""

    left: Entry
    right: Entry

    @property
    def transposed(self) -> "Factors":
        return Factors(_transposed(self.right), _transposed(self.left))


class Wrapper(NamedTuple):
    saved_as: str  # its key in `Lora.changes`
    parameter: str  # as it was called in training
    factors: dict[str, Factors]  # by name on disk


def wrappers(lora: Lora, names: "DiskNames") -> Iterator[Wrapper]:
    """peft wraps a module once for each of its targets, the first innermost. Only that depth tells them apart."""
    for path, module in names.structure.model.named_modules():
        for alias in names.aliases([path]):
            own = [name for name, _ in module.named_parameters(recurse=False) if lora.targets(f"{alias}.{name}")]
            keys = [alias + ".base_layer" * depth + ".weight" for depth in reversed(range(len(own)))]
            if lora.changes.keys().isdisjoint(keys):
                continue
            for name, key in zip(own, keys, strict=True):
                parameter, parts = f"{path}.{name}", lora.changes.get(key, {})
                if parts.keys() != {"A", "B"}:
                    cause = f"has no whole pair of LoRA matrices for {parameter}, which {ADAPTER} names"
                    raise lora.refusal(cause, "save the adapter again")
                shape = tuple(names.state[parameter].shape)
                factors = _in_memory(parts["B"], parts["A"], shape, getattr(module, "is_transposed", False))
                if factors is None:
                    sizes = f"{list(parts['B'].shape)} x {list(parts['A'].shape)}"
                    raise lora.refusal(f"has a LoRA of {sizes} for {parameter}, which is {list(shape)}")
                if not (on_disk := _on_disk(factors, parameter, names)):
                    raise lora.refusal(f"changes {parameter}, which transformers rearranges as it loads")
                yield Wrapper(key, f"{alias}.{name}", on_disk)


def _in_memory(b: Entry, a: Entry, shape: tuple[int, ...], inputs_first: bool) -> Factors | None:
    """For a stack, A is [experts * rank, in] and B is [out, rank * experts]. None if they do not fit `shape`."""
    if len(a.shape) != 2 or len(b.shape) != 2 or len(shape) not in (2, 3) or b.shape[1] != a.shape[0]:
        return None
    factors = Factors(b, a)
    if len(shape) == 3:
        experts = shape[0]
        rank, rest = divmod(a.shape[0], experts)
        if rest:
            return None
        (a_row, a_column), (b_row, b_column) = _strides(a), _strides(b)
        factors = Factors(
            replace(b, shape=(experts, b.shape[0], rank), strides=(b_column, b_row, b_column * experts)),
            replace(a, shape=(experts, rank, a.shape[1]), strides=(a_row * rank, a_row, a_column)),
        )
        if inputs_first:
            factors = factors.transposed
    return factors if (factors.left.shape[-2], factors.right.shape[-1]) == shape[-2:] else None


def _on_disk(factors: Factors, parameter: str, names: "DiskNames") -> dict[str, Factors]:
    """Empty unless the files hold the parameter whole, transposed, or as a matrix for each expert and member."""
    sources, steps = names.sources(parameter), names.steps(parameter)
    if not steps:
        return dict.fromkeys(sources, factors)
    if steps == ["Transpose"]:
        fits = names.source.entries[sources[0]].shape == names.state[parameter].shape
        skipped = fits and getattr(names.made_by[parameter].operations[0], "check_dims", False)
        return {sources[0]: factors if skipped else factors.transposed}
    if steps not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
        return {}
    experts, rows, _ = factors.left.shape
    height, found = rows * experts // len(sources), {}
    for index, name in enumerate(sources):
        member, expert = divmod(index, experts)
        left, right = (_expert(factor, expert) for factor in factors)
        found[name] = Factors(left.rows(member * height, (member + 1) * height), right)
    return found


def _strides(matrix: Entry) -> tuple[int, ...]:
    return matrix.strides or (matrix.shape[1], 1)


def _transposed(entry: Entry) -> Entry:
    (*stack, rows, columns), (*between, down, across) = entry.shape, _strides(entry)
    return replace(entry, shape=(*stack, columns, rows), strides=(*between, across, down))


def _expert(stack: Entry, index: int) -> Entry:
    return replace(stack.rows(index, index + 1), shape=stack.shape[1:], strides=stack.strides[1:])
