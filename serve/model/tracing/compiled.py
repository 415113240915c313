"""The fastest way to run a model: its packed forward as a program, with our ops wherever they compute the same."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from fp8_format.discovery.blank import lending
from fp8_kernels.operands import Batch

from ..caches import Caches
from ..calls import Calls
from ..forwards.packed import Packed
from ..forwards.states import States
from ..proof import trial_batch, trial_caches
from ..rotary import Rotaries
from . import fusion
from .attention import swap_rotations
from .copies import drop_copies
from .experts import expert_forwards
from .graph import Trace, aten, is_torch, is_view, merge, tidy
from .norms import Norms
from .program import Program
from .recorder import Recorder
from .sharding import shard
from .swaps import swap_activations, swap_routers

_RUNS = (((0, 3), (1, 2)), ((0, 3), (1, 4)))  # of the two recordings, as (sequence, tokens): 5 and 7 in all
# torch ops that only move or compare values, or that round once. The others may give other bits in another batch.
_EXACT = {
    *(aten._to_copy, aten.clone, aten.copy, aten.cat, aten.stack, aten.index, aten.index_select, aten.gather),
    *(aten.embedding, aten.scatter, aten.where, aten.masked_fill, aten.repeat, aten.constant_pad_nd, aten.flip),
    *(aten.abs, aten.amax, aten.new_zeros, aten.full_like),
    *(aten.new_empty, aten.empty, aten.empty_like, aten.zeros, aten.zeros_like, aten.ones, aten.arange),
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.floor, aten.clamp, aten.eq, aten.ne, aten.lt, aten.gt),
}


class Compiled:
    states: States | None = None

    def __init__(self, model: Any, calls: Calls, packed: Packed, rotaries: Rotaries) -> None:
        self.caches = packed.caches

        graph = _trace(model, calls, packed, rotaries)
        drop_copies(graph)
        swap_activations(graph, calls)
        swap_rotations(graph)
        swap_routers(graph, calls)
        tidy(graph)
        if calls.split.size > 1:
            shard(graph, calls.split)
        fusion.embed_tokens_directly(graph)
        fusion.pack_constants(graph, calls)
        fusion.fold_factors(graph)
        fusion.place_in_deltas(graph)
        fusion.fuse_residuals(graph)
        fusion.fuse_quantizing(graph)
        fusion.write_logits_in_place(graph)
        self.screenable = fusion.screenable(graph) if calls.split.size == 1 else None
        fusion.use_backend_kernels(graph, calls)

        left: list[Any] = [node.target for node in graph.nodes if is_torch(node) and not is_view(node)]
        self.exact = all(op.overloadpacket in _EXACT for op in left)
        self.graph = graph
        self._program = Program(graph)

    def __call__(self, batch: Batch, caches: Caches, wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        return self._program(batch, caches, wanted, out)


def _trace(model: Any, calls: Calls, packed: Packed, rotaries: Rotaries) -> Graph:
    norms = Norms(model, calls)
    caches = trial_caches(packed.caches, calls.ops)
    recordings = []
    for runs in _RUNS:
        batch = trial_batch(runs, [0, 0], len(packed.caches.groups), calls.ops.device)
        forwards = norms.forwards | rotaries.forwards(calls, batch) | expert_forwards(model, calls, len(batch.tokens))
        recorder = Recorder([batch.tokens, batch.positions, batch, caches])
        with torch.no_grad(), lending("forward", forwards), calls.switched(tracer=recorder), recorder:
            logits = packed(batch, caches, None)
        recordings.append(Trace(recorder.records, recorder.ref(logits), len(batch.tokens)))
    return merge(*recordings)
