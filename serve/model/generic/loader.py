"""Fills transformers' blank model from a checkpoint. Matrices go straight into the backend's packed form."""

import contextlib
from collections.abc import Container, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fp8_format.checkpoint.reader import read_finite, read_linear, read_matrix
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import blank_model
from fp8_format.discovery.parameters import Maker, Parameters
from fp8_format.discovery.structure import structure_of
from fp8_format.models.inventory import Gemm, Layer, Stacked

from ..decoder import Linear
from ..loader import quantizer_for
from .products import EXPERTS, Arithmetic, Experts, Fused, Intercepted, Part
from .sharding import Sharding


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        arithmetic: Arithmetic,
        rank: int,
        size: int,
        spared: Container[str],
        attention: str | None = "eager",
    ) -> None:
        """The `spared` projections' activations are not quantized."""
        self._checkpoint, self._arithmetic, self._spared = checkpoint, arithmetic, spared
        self._inventory, self._ops = inventory, ops = checkpoint.inventory, arithmetic.ops
        self._model = blank_model(inventory.config, ops.dtype, attention)
        self._parameters = Parameters(self._model, inventory, checkpoint.entries, ops.dtype)
        self._sharding = Sharding(self._model.config, (matrix.module for matrix in inventory.projections), rank, size)
        self._matrices = {f"{matrix.name}.weight": matrix for matrix in inventory.unquantized}
        self._direct = structure_of({**inventory.config}).seen.read_directly
        self._makers = {name: maker for maker in self._parameters.makers for name in maker.sources}

    def load(self, with_layers: bool = True) -> Any:
        model, inventory, parameters = self._model, self._inventory, self._parameters
        # Whatever is not loaded below must never be read, and would show if it were.
        parameters.hollow(
            [name for name, _ in model.named_parameters(remove_duplicate=False)], self._ops.device, torch.nan
        )
        for module in model.modules():
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, buffer.to(self._ops.device))
        projections = {f"{matrix.name}.weight" for matrix in inventory.projections}
        rest = [each for each in parameters.makers if not any(name in projections for name in each.sources)]
        rest = [each for each in rest if not any(map(inventory.in_tower, each.sources))]
        tables = [maker for maker in rest if all(map(self._is_table_or_head, maker.targets))]
        others = [maker for maker in rest if maker not in tables]
        parameters.load(others, lambda name: self._read(name).clone(), self._ops.device)
        for maker in tables:
            self._table_and_head(maker)
        for layer in inventory.layers if with_layers else ():
            self._layer(layer)
        model.config._experts_implementation = EXPERTS
        return model

    @contextlib.contextmanager
    def loaded(self, layer: Layer) -> Iterator[None]:
        """Gives one layer its matrices for a while."""
        modules = [self._model.get_submodule(self._path(held)) for gemm in layer.gemms for held in gemm.in_memory]
        self._layer(layer)
        yield
        for module in modules:
            for name in ("forward", "fp8kit"):
                vars(module).pop(name, None)

    def _layer(self, layer: Layer) -> None:
        experts: dict[str, list[tuple[Gemm, Stacked]]] = {}
        for gemm in layer.gemms:
            if gemm.routed:
                for held in gemm.in_memory:
                    experts.setdefault(self._path(held), []).append((gemm, held))
            else:
                self._linears(gemm, [self._makers[f"{member.name}.weight"] for member in gemm.matrices])
        for path, stacks in experts.items():
            self._experts(self._model.get_submodule(path), stacks)

    def _is_table_or_head(self, parameter: str) -> bool:
        path, _, leaf = parameter.rpartition(".")
        module = self._model.get_submodule(path)
        head = module is self._model.get_output_embeddings() and type(module).forward is nn.Linear.forward
        return leaf == "weight" and parameter not in self._direct and (head or isinstance(module, nn.Embedding))

    def _table_and_head(self, maker: Maker) -> None:
        """It keeps the dtype that it is stored in, and is held once if it is tied."""
        matrix = next(iter(maker.make(self._read).values()))
        rows, modules = self._sharding.share(len(matrix)), [self._module(target) for target in maker.targets]
        bias = next(
            (each.bias[rows.start : rows.stop] for each in modules if getattr(each, "bias", None) is not None), None
        )
        weight = self._ops.pack(matrix[None, rows.start : rows.stop], torch.ones(1, len(rows), 1), bias)
        for module in modules:
            if module is not self._model.get_output_embeddings():
                module.forward = Intercepted(self._arithmetic, module.forward)
                module.forward.tables[id(module.weight)] = weight, rows.start
            else:
                head = Fused(self._arithmetic, Linear(weight, None), [Part(rows, len(matrix), True)], None, True)
                module.forward = partial(head.forward, 0)

    def _linears(self, gemm: Gemm, makers: list[Maker]) -> None:
        """transformers may split, join or permute rows on loading. Doing the same to their numbers shows how."""
        numbers = {}
        for matrix, rows in zip(gemm.matrices, _row_numbers(gemm), strict=True):
            grid = rows.float()[:, None].expand(-1, matrix.columns)
            numbers[f"{matrix.name}.weight"] = grid.T if matrix.transposed else grid
        made = {name: grid for maker in makers for name, grid in maker.make(numbers.__getitem__).items()}
        paths, parts, order, biases = [*map(self._path, gemm.in_memory)], [], [], []
        for path, held in zip(paths, gemm.in_memory, strict=True):
            rows = made[f"{path}.weight"].select(0 if held.transposed else 1, 0).long()
            parts.append(part := self._sharding.rows(path, len(rows)))
            order.append(rows[part.rows.start : part.rows.stop])
            bias = getattr(self._model.get_submodule(path), "bias", None)
            biases.append(None if bias is None else bias[part.rows.start : part.rows.stop].float().cpu())
        columns = self._sharding.columns(paths[0], gemm.groups[0].columns) if len(paths) == 1 else None
        bias = None
        if any(each is not None for each in biases) and not (columns and self._sharding.rank):  # once in a sum
            bias = torch.cat(
                [
                    torch.zeros(len(part.rows)) if each is None else each
                    for each, part in zip(biases, parts, strict=True)
                ]
            )
        fused = Fused(self._arithmetic, self._linear(gemm, torch.cat(order), columns, bias), parts, columns)
        for index, path in enumerate(paths):
            self._model.get_submodule(path).forward = partial(fused.forward, index)

    def _experts(self, module: Any, stacks: list[tuple[Gemm, Stacked]]) -> None:
        if not hasattr(module, "has_gate") or len(stacks) != 2:  # it does not use transformers' ExpertsInterface
            module.forward = Intercepted(self._arithmetic, module.forward)
            for gemm, held in stacks:
                name = self._inventory.nested(held.name)
                self._parameters.put(name, torch.empty_like(self._model.get_parameter(name), device="meta"))
                module.forward.stacks[id(self._model.get_parameter(name))] = self._linear(gemm, _order(gemm, held))
            return
        (up, held), (down, _) = stacks
        order, width = _order(up, held), down.groups[0].columns
        columns = self._sharding.share(width) if self._sharding.splits(width) else None
        if columns:
            own = torch.cat(
                [rows[columns.start : columns.stop] for rows in held.split(torch.arange(len(order)))]
            ).sort()[0]
            order, bias = order[own], f"{self._inventory.nested(held.name)}_bias"
            if module.has_bias:
                self._parameters.put(bias, self._model.get_parameter(bias)[:, own])
        linears = self._linear(up, order), self._linear(down, torch.arange(down.groups[0].rows), columns)
        module.fp8kit = Experts(self._arithmetic, *linears, split=bool(columns))

    def _linear(self, gemm: Gemm, order: Tensor, columns: range | None = None, bias: Tensor | None = None) -> Linear:
        """Of these rows of the fused matrix, in this order. No others are read."""
        rows, places = order.unique(return_inverse=True)
        runs = rows.tensor_split((rows.diff() > 1).nonzero()[:, 0] + 1)
        stored = read_linear(
            self._checkpoint, gemm.groups, [range(int(run[0]), int(run[-1]) + 1) for run in runs], columns
        )
        weight, scale = stored.weight, stored.scale
        if not torch.equal(rows, order):
            weight, scale = weight.view(torch.uint8)[:, places].view(weight.dtype), scale[:, places]
        quantizer = None if gemm.matrices[0].name in self._spared else quantizer_for(stored, self._ops.device)
        return Linear(self._ops.pack(weight, scale, bias, stored.group), quantizer)

    def _read(self, name: str) -> Tensor:
        """Another tool may have quantized a matrix that we never would."""
        if (matrix := self._matrices.get(name)) and self._checkpoint.stored[matrix.name].scheme:
            return read_matrix(self._checkpoint, matrix)
        return read_finite(self._checkpoint.entries[name])

    def _path(self, held: Stacked) -> str:
        return self._inventory.nested(held.name).rpartition(".")[0]

    def _module(self, parameter: str) -> Any:
        return self._model.get_submodule(parameter.rpartition(".")[0])


def _row_numbers(gemm: Gemm) -> list[Tensor]:
    """Each member's rows in the fused matrix."""
    members = gemm.groups[0].members
    ends = accumulate(member.rows for member in members)
    return [torch.arange(end - member.rows, end) for member, end in zip(members, ends, strict=True)]


def _order(gemm: Gemm, held: Stacked) -> Tensor:
    """The rows of an expert's fused matrix, as this parameter has them."""
    numbers = _row_numbers(gemm)[held.members.start : held.members.stop]
    return torch.stack(numbers, dim=int(held.interleaved)).flatten()
