"""Fills transformers' blank model from a checkpoint. Its matrices are read later, straight into the backend's form."""

from collections.abc import Container, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fp8_format.checkpoint.reader import GemmWeights, read_finite, read_linear, read_matrix
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import blank_model
from fp8_format.discovery.parameters import Maker, Parameters
from fp8_format.discovery.structure import structure_of
from fp8_format.models.inventory import Gemm, Layer, Stack, Stacked
from fp8_kernels.operands import Quantizer, Weight

from .calls import Calls
from .layers import Linear, Read
from .modules import EXPERTS, Experts, Fused, Intercepted


class TensorReader:
    """Every value that the loader takes from a checkpoint comes through here, so that a dry run can do without."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._matrices = {f"{matrix.name}.weight": matrix for matrix in checkpoint.inventory.unquantized}

    def tensor(self, name: str) -> Tensor:
        """Another tool may have quantized a matrix that we never would."""
        matrix = self._matrices.get(name)
        if matrix and self.checkpoint.stored[matrix.name].scheme:
            return read_matrix(self.checkpoint, matrix)
        return read_finite(self.checkpoint.entries[name])

    def fill(self, parameters: Parameters, maker: Maker, device: torch.device) -> None:
        parameters.load([maker], lambda name: self.tensor(name).clone(), device)

    def linear(self, stack: Stack, rows: Sequence[range], columns: range | None) -> GemmWeights:
        return read_linear(self.checkpoint, stack, rows, columns)

    def distinct_names(self) -> list[str]:
        """Without a tied head that is only a second copy of the embedding."""
        inventory, entries = self.checkpoint.inventory, self.checkpoint.entries
        embedding, head = f"{inventory.embedding.name}.weight", f"{inventory.head.name}.weight"
        if inventory.tied and embedding in entries and head in entries and self._same(embedding, head):
            return [name for name in entries if name != head]
        return list(entries)

    def _same(self, first: str, second: str) -> bool:
        return torch.equal(self.tensor(first), self.tensor(second))


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        calls: Calls,
        spared: Container[str],
        attention: str | None = "eager",
        reader: TensorReader | None = None,
    ) -> None:
        """The `spared` projections' activations are not quantized."""
        self._reader = reader or TensorReader(checkpoint)
        self._inventory = inventory = checkpoint.inventory
        self._calls = calls
        self._ops = calls.ops
        self._spared = spared
        self.model = blank_model(inventory.config, self._ops.dtype, attention)
        self._parameters = Parameters(self.model, inventory, self._reader.distinct_names(), self._ops.dtype)
        self._direct = structure_of({**inventory.config}).seen.read_directly
        self._makers = {name: maker for maker in self._parameters.makers for name in maker.sources}

        self._load_all_but_projections()
        self.linears = {layer.name: self._prepare_layer(layer) for layer in inventory.layers}  # not yet loaded
        self.model.config._experts_implementation = EXPERTS

    def _load_all_but_projections(self) -> None:
        inventory, device = self._inventory, self._ops.device
        # Whatever is not loaded below must never be read, and would show if it were.
        self._parameters.hollow_all(device, torch.nan)
        projections = {f"{matrix.name}.weight" for matrix in inventory.projections}
        tables = []
        for maker in self._parameters.makers:
            if any(name in projections or inventory.in_tower(name) for name in maker.sources):
                continue
            if all(map(self._is_table_or_head, maker.targets)):
                tables.append(maker)
            else:
                self._reader.fill(self._parameters, maker, device)
        for maker in tables:  # after the head's bias
            self._load_table_and_head(maker)

    def _is_table_or_head(self, parameter: str) -> bool:
        module = self._module(parameter)
        head = module is self.model.get_output_embeddings() and type(module).forward is nn.Linear.forward
        packable = parameter.endswith(".weight") and parameter not in self._direct
        return packable and (head or isinstance(module, nn.Embedding))

    def _load_table_and_head(self, maker: Maker) -> None:
        """It keeps the dtype that it is stored in, and is held once if it is tied."""
        matrix = next(iter(maker.make(self._reader.tensor).values()))
        count, width = matrix.shape
        rows = self._calls.split.share(count)
        modules = [self._module(target) for target in maker.targets]
        biases = [
            module.bias[rows.start : rows.stop] for module in modules if getattr(module, "bias", None) is not None
        ]
        weight = self._ops.pack(matrix[None, rows.start : rows.stop], torch.ones(1, len(rows), 1), *biases[:1])
        for module in modules:
            if module is self.model.get_output_embeddings():
                head = Linear(count, width, lambda _rows, _columns: (weight, None), precise=True)
                head.load(self._calls.split)
                module.forward = partial(Fused(self._calls, head, [count]).forward, 0)
            else:
                module.forward = Intercepted(self._calls, module.forward)
                module.forward.tables[id(module.weight)] = weight, rows.start

    def _prepare_layer(self, layer: Layer) -> list[Linear]:
        linears = []
        experts: dict[str, list[tuple[Gemm, Stacked]]] = {}
        for gemm in layer.gemms:
            if gemm.routed:
                for held in gemm.in_memory:
                    experts.setdefault(self._path(held), []).append((gemm, held))
            else:
                linears.append(self._prepare_projections(gemm))
        for path, stacks in experts.items():
            module = self.model.get_submodule(path)
            uses_interface = hasattr(module, "has_gate") and len(stacks) == 2
            linears += self._prepare_experts(module, stacks) if uses_interface else self._intercept(module, stacks)
        return linears

    def _prepare_projections(self, gemm: Gemm) -> Linear:
        """transformers may split, join or permute rows on loading. Doing the same to their numbers shows how."""
        numbers = {}
        for matrix, rows in zip(gemm.matrices, _row_numbers(gemm), strict=True):
            grid = rows.float()[:, None].expand(-1, matrix.columns)
            numbers[f"{matrix.name}.weight"] = grid.T if matrix.transposed else grid
        made: dict[str, Tensor] = {}
        for name in numbers:
            made |= self._makers[name].make(numbers.__getitem__)
        paths = [self._path(held) for held in gemm.in_memory]
        orders = []
        for path, held in zip(paths, gemm.in_memory, strict=True):
            orders.append(made[f"{path}.weight"].select(0 if held.transposed else 1, 0).long())
        modules = [self.model.get_submodule(path) for path in paths]
        widths = [len(order) for order in orders]
        linear = self._linear(gemm, torch.cat(orders), _joined_bias(modules, widths))
        fused = Fused(self._calls, linear, widths)
        for index, module in enumerate(modules):
            module.forward = partial(fused.forward, index)
        return linear

    def _prepare_experts(self, module: Any, stacks: list[tuple[Gemm, Stacked]]) -> list[Linear]:
        linears = []
        for gemm, held in stacks:
            bias = getattr(module, f"{held.name.rpartition('.')[2]}_bias") if module.has_bias else None
            linears.append(self._linear(gemm, _expert_order(gemm, held), bias))
        module.fp8kit = Experts(self._calls, len(stacks[0][0].groups), *linears)
        return linears

    def _intercept(self, module: Any, stacks: list[tuple[Gemm, Stacked]]) -> list[Linear]:
        """For experts that do not use transformers' ExpertsInterface."""
        module.forward = Intercepted(self._calls, module.forward)
        linears = []
        for gemm, held in stacks:
            name = held.name
            self._parameters.put(name, torch.empty_like(self.model.get_parameter(name), device="meta"))
            linears.append(self._linear(gemm, _expert_order(gemm, held), None))
            module.forward.stacks[id(self.model.get_parameter(name))] = linears[-1], len(gemm.groups)
        return linears

    def _linear(self, gemm: Gemm, order: Tensor, bias: Tensor | None) -> Linear:
        """`order` has the rows of the fused matrix on disk, as the model wants them."""
        spared = gemm.matrices[0].name in self._spared
        read: Read = partial(_read_share, self._reader, self._calls, gemm, order, bias, spared)
        return Linear(len(order), gemm.groups[0].columns, read)

    def _path(self, held: Stacked) -> str:
        return held.name.rpartition(".")[0]

    def _module(self, parameter: str) -> Any:
        return self.model.get_submodule(parameter.rpartition(".")[0])


def _read_share(
    reader: TensorReader,
    calls: Calls,
    gemm: Gemm,
    order: Tensor,
    bias: Tensor | None,
    spared: bool,
    own_rows: Tensor | None,
    own_columns: range | None,
) -> tuple[Weight, Quantizer | None]:
    """No other rows or columns are read."""
    if bias is not None:
        bias = None if own_columns and calls.split.rank else bias.float().cpu()  # once in a sum
    if own_rows is not None:
        order = order[own_rows]
        bias = None if bias is None else bias[..., own_rows]
    rows, places = order.unique(return_inverse=True)
    runs = rows.tensor_split((rows.diff() > 1).nonzero()[:, 0] + 1)
    stored = reader.linear(gemm.groups, [range(int(run[0]), int(run[-1]) + 1) for run in runs], own_columns)
    weight, scale = stored.weight, stored.scale
    if not torch.equal(rows, order):
        weight = weight.view(torch.uint8)[:, places].view(weight.dtype)
        scale = scale[:, places]
    quantizer = None if spared else _quantizer(stored, calls.ops.device)
    return calls.ops.pack(weight, scale, bias, stored.group), quantizer


def _quantizer(stored: GemmWeights, device: torch.device) -> Quantizer | None:
    if stored.activations == "none":
        return None
    static = None if stored.input_scale is None else stored.scale.new_tensor([stored.input_scale]).to(device)
    return Quantizer(stored.activation_group, static, stored.activation_limit)


def _joined_bias(modules: list[Any], widths: list[int]) -> Tensor | None:
    biases = [getattr(module, "bias", None) for module in modules]
    if all(bias is None for bias in biases):
        return None
    pairs = zip(biases, widths, strict=True)
    return torch.cat([torch.zeros(width) if bias is None else bias.float().cpu() for bias, width in pairs])


def _row_numbers(gemm: Gemm) -> list[Tensor]:
    """Each member's rows in the fused matrix."""
    members = gemm.groups[0].members
    ends = accumulate(member.rows for member in members)
    return [torch.arange(end - member.rows, end) for member, end in zip(members, ends, strict=True)]


def _expert_order(gemm: Gemm, held: Stacked) -> Tensor:
    """The rows of an expert's fused matrix, as this parameter has them."""
    numbers = _row_numbers(gemm)[held.members.start : held.members.stop]
    return torch.stack(numbers, dim=int(held.interleaved)).flatten()
