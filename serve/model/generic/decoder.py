"""Loads a model, proves a way to run it, and gives it the native decoder's face."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fp8_format.checkpoint.reader import read_kv_scales
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import refusing
from fp8_format.errors import Fp8KitError, first_line
from fp8_kernels.operands import Batch, KVCache

from .forwards import BySequence, Forward, Packed
from .loader import Loader
from .products import Arithmetic, Intercepted
from .proof import Proof
from .survey import Unpackable


class GenericDecoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        arithmetic: Arithmetic,
        rank: int,
        size: int,
        weight_only: bool,
        least: Callable[[int], int],
    ) -> None:
        """`least` is over the ranks, which must all choose alike."""
        inventory, self.ops = checkpoint.inventory, arithmetic.ops
        spared = {matrix.name for matrix in inventory.projections if weight_only}
        self.model = model = Loader(checkpoint, arithmetic, rank, size, spared).load()
        scales = {inventory.nested(each.module): read_kv_scales(checkpoint, each.name) for each in inventory.attentions}
        ways = (
            partial(Packed, model, self.ops, {path: pair for path, pair in scales.items() if pair}),
            partial(BySequence, model, self.ops),
        )
        with refusing(inventory.model_type, "cannot run it"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            proof, faults = Proof(model, arithmetic), list[str]()
            forward = next(filter(None, (_proved(way, proof, faults, least) for way in ways)), None)
        if forward is None:
            remedy = f" on {size} ranks" * (size > 1)
            raise Fp8KitError(f"the architecture {inventory.model_type!r} cannot be served{remedy}: {faults[-1]}")
        self._forward, self.mode = forward, forward.mode + "".join(f", since {fault}" for fault in faults)
        self.attentions, self.states = forward.attentions, forward.states
        self.state_bytes, self.token_bytes = proof.state_bytes, proof.token_bytes
        self.vocabulary = self.logit_columns = proof.vocabulary
        # A CPU's recording holds C calls alone. States, and experts outside transformers' interface, wait for the host.
        forwards = (vars(module).get("forward") for module in model.modules())
        waits = self.states or any(isinstance(each, Intercepted) and each.stacks for each in forwards)
        self.replayable = self.ops.device.type != "cpu" and not waits

    @torch.inference_mode()
    def forward(
        self, batch: Batch, caches: list[KVCache], wanted: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        logits = self._forward(batch, caches, wanted)
        return logits.float() if out is None else out.copy_(logits)


def _proved(way: Callable[[], Forward], proof: Proof, faults: list[str], least: Callable[[int], int]) -> Forward | None:
    forward, fault = None, None
    try:
        proof.check(forward := way())
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Unpackable as reason:
        fault = str(reason)
    except Exception as error:  # a model that was not written for this fails in any way
        fault = f"a trial failed with {type(error).__name__}: {first_line(error)[:200]}"
    if least(fault is None):
        return forward
    faults.append(fault or "a trial failed on another rank")
    if forward:
        forward.close()
    return None
