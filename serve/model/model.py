"""A loaded model, as the engine sees it. Every architecture takes these steps: plan, load, prove."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fp8_format.checkpoint.reader import read_kv_scales
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import refusing
from fp8_format.discovery.mixing import Unpackable
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import Fp8KitError, first_line
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Batch

from .caches import Caches, CacheSpec
from .calls import Calls
from .forwards.base import Forward
from .forwards.by_sequence import BySequence
from .forwards.packed import Packed
from .images.batch import ImageBatch
from .images.encoded import ImageInput, ImageLayout
from .images.encoder import NO_TOWER, ImageEncoder
from .images.proof import prove_images, proved_length
from .loader import Loader, TensorReader
from .modules import Intercepted
from .proof import PROVED_LENGTH, Proof
from .rotary import Rotaries
from .split import Split, check_split
from .tracing.compiled import Compiled

T = TypeVar("T")


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    longest: int  # the most tokens in a sequence
    short_context: int | None  # a longer sequence has other angles, and so other cached keys, from its first token on
    caches: CacheSpec
    packed: bool  # otherwise it runs once for each sequence, on a cache of transformers' own
    state_bytes: int  # that a sequence keeps outside the pool of blocks: at once,
    token_bytes: int  # and for each token
    traced: bool  # its parts are swapped, and its step is a list of calls
    replayable: bool
    exact: bool  # on a backend whose own ops do so, a token's logits are the same bits in any step
    rounds_activations: bool  # to FP8, before some of its GEMMs
    fits_float16: bool  # its keys and values, by those of the proof
    faults: list[str]  # why each faster way was passed over
    images: ImageLayout | None = None
    no_images: str = NO_TOWER  # why it refuses them, if it does

    @property
    def stateful(self) -> bool:
        """Whether it keeps anything outside the pool, so that a step cannot be repeated."""
        return bool(self.caches.states) or not self.packed

    @property
    def mode(self) -> str:
        return "packed" if self.packed else "per-sequence"

    @property
    def description(self) -> str:
        way = "traced" if self.traced else "in Python"
        return ", ".join([f"transformers' forward {way}", self.mode, *(f"since {fault}" for fault in self.faults)])


def check_ranks(checkpoint: Checkpoint, size: int) -> None:
    """Refuses a tensor-parallel size that does not fit the heads, from the config alone."""
    calls = structure_of(checkpoint.inventory.config).mixing.calls
    check_split([(call.heads, call.kv_heads) for call in calls], size)


class ModelPlan:
    """How a model will run and be split. None of its projections is loaded yet."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        calls: Calls,
        length: int,
        weight_only: bool,
        swaps: bool,
        reader: TensorReader | None = None,
        rotaries: Callable[[Any, torch.device, int], Rotaries] = Rotaries,
        images: ImageLayout | None = None,
    ) -> None:
        """A dry run gives its own `reader` and `rotaries`, which take no memory."""
        inventory = checkpoint.inventory
        check_ranks(checkpoint, calls.split.size)
        self._split = calls.split
        self.faults: list[str] = []
        spared = {matrix.name for matrix in inventory.projections} if weight_only else set()
        loader = Loader(checkpoint, calls, spared, reader=reader)
        self.module = loader.model
        self.linears = [linear for linears in loader.linears.values() for linear in linears]
        length = max(length, PROVED_LENGTH)
        self.rotaries = rotaries(self.module, calls.ops.device, length)
        mixing = structure_of(inventory.config).mixing
        scales = _kv_scales(checkpoint)
        self.packed = self.attempt(partial(Packed, self.module, mixing, calls, scales, length, images))
        if self.packed:
            self.linears += self.packed.linears
        self.compiled = None
        if self.packed and swaps:
            self.compiled = self.attempt(partial(Compiled, self.module, calls, self.packed, self.rotaries))

    def attempt(self, make: Callable[[], T]) -> T | None:
        made, fault = _attempt(make, self._split)
        if fault:
            self.faults.append(fault)
        return made


def _attempt(make: Callable[[], T], split: Split) -> tuple[T | None, str]:
    """What was made if that worked on every rank, or else why not."""
    made, fault = None, ""
    try:
        made = make()
    except (torch.OutOfMemoryError, torch.AcceleratorError, Fp8KitError):
        raise
    except Unpackable as reason:
        fault = str(reason)
    except Exception as error:  # a model that was not written for this fails in any way
        fault = f"a trial failed with {type(error).__name__}: {first_line(error)[:200]}"
    if split.least(not fault):
        return made, ""
    return None, fault or "a trial failed on another rank"


class Model:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Backend,
        split: Split,
        length: int,
        weight_only: bool,
        swaps: bool,
        images: bool = True,
    ) -> None:
        """A sequence is to have up to `length` tokens. Kernels have their own check, so it is proved without."""
        self.ops = ops
        calls = Calls(ops, split)
        model_type = checkpoint.inventory.model_type
        with trying(model_type, ops):
            encoder, no_images = None, "the server was told to take none"
            if images:
                encoder, no_images = _attempt(
                    partial(ImageEncoder, checkpoint, ops, exact=weight_only or not checkpoint.quant), split
                )
            self._layout = encoder.layout if encoder else None
            reach = max(length, proved_length(encoder)) if encoder else length
            plan = ModelPlan(checkpoint, calls, reach, weight_only, swaps, images=self._layout)
            self._rotaries = plan.rotaries
            for linear in plan.linears:
                linear.load(split)
            proof = Proof(plan.module, calls)
            forward = _fastest_proved(plan, proof)
            if forward is None:
                raise Fp8KitError(f"the architecture {model_type!r} cannot be served: {plan.faults[-1]}")
            if encoder:
                _, no_images = _attempt(
                    partial(prove_images, plan.module, calls, forward, encoder, self.with_images), split
                )
        self._forward = forward
        self.leading = np.zeros(1, np.int32)  # how many of each row's highest logits are wanted, if not all
        if isinstance(forward, Compiled) and forward.screenable:
            head, ceiling = forward.screenable
            head.screen(ops, torch.from_numpy(self.leading), ceiling)
        self.states = forward.states  # what each running sequence keeps outside our caches
        self.encoder = None if no_images or split.rank else encoder  # the other ranks are sent its rows
        spec = describe(plan, forward, proof, ops, split)
        self.spec = replace(spec, images=None if no_images else self._layout, no_images=no_images)

    def with_images(self, batch: Batch, images: ImageInput) -> Batch:
        assert self._layout
        layout, device = self._layout, self.ops.device
        tokens, rows, places, horizons = (torch.from_numpy(array).to(device) for array in images)
        rotations, by_axis = {}, None
        if len(places):
            by_axis = places.view(layout.axes, -1).long()
            rotations = self._rotaries.rotations(by_axis)
            batch = replace(batch, angles=torch.arange(len(batch.tokens), dtype=torch.int32, device=device))
        return ImageBatch(
            **vars(batch),
            replaced=tokens.long(),
            rows=rows.view(torch.float32).view(1 + len(layout.inner), len(tokens), layout.width),
            image_horizons=horizons if len(horizons) else None,
            places=by_axis,
            rotations=rotations,
        )

    @torch.inference_mode()
    def forward(self, batch: Batch, caches: Caches, wanted: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Logits in float32, of the `wanted` rows or of all."""
        logits = self._forward(batch, caches, wanted, out)
        if out is None or logits is out:
            return logits.float()
        return out.copy_(logits)


@contextlib.contextmanager
def trying(model_type: str, ops: Backend) -> Iterator[None]:
    """Around the trials that plan and prove a model."""
    with (
        refusing(model_type, "cannot run it"),
        torch.inference_mode(False),
        torch.no_grad(),
        _float32_by_default(),
        warnings.catch_warnings(action="ignore"),
        ops.as_reference(),
    ):
        yield


@contextlib.contextmanager
def _float32_by_default() -> Iterator[None]:
    """The trials need it: under a caller's bfloat16 they would find no part to swap."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _fastest_proved(plan: ModelPlan, proof: Proof) -> Forward | None:
    for forward in (plan.compiled, plan.packed):
        if forward and plan.attempt(partial(proof.check, forward)):
            return forward
    return plan.attempt(lambda: proof.check(BySequence(plan.module)))


def describe(plan: ModelPlan, forward: Forward, proof: Proof, ops: Backend, split: Split) -> ModelSpec:
    compiled = forward if isinstance(forward, Compiled) else None
    longest, switch = plan.rotaries.longest, plan.rotaries.switch
    if switch and not compiled:  # transformers would give a whole batch the other angles
        longest = switch
    # A CPU's recording cannot see every read of a value, so there it rests on a trace that was proved.
    recordable = compiled is not None or (ops.device.type != "cpu" and not _picks_experts_on_the_host(plan.module))
    return ModelSpec(
        vocabulary=proof.vocabulary,
        longest=longest,
        short_context=switch if switch and switch < longest else None,
        caches=forward.caches,
        packed=forward.states is None,
        state_bytes=proof.state_bytes if forward.states else forward.caches.state_bytes,
        token_bytes=proof.token_bytes,
        traced=compiled is not None,
        replayable=recordable and not forward.states,
        exact=compiled is not None and compiled.exact and split.size == 1,
        rounds_activations=any(linear.quantizer for linear in plan.linears),
        fits_float16=bool(split.least(proof.fits_float16)),
        faults=list(dict.fromkeys(plan.faults)),
    )


def _picks_experts_on_the_host(model: Any) -> bool:
    forwards = (vars(module).get("forward") for module in model.modules())
    return any(isinstance(forward, Intercepted) and forward.stacks for forward in forwards)


def _kv_scales(checkpoint: Checkpoint) -> dict[str, tuple[float, float]]:
    """By the module that fills each cache."""
    inventory, scales = checkpoint.inventory, {}
    for attention in inventory.attentions:
        if pair := read_kv_scales(checkpoint, attention.name):
            scales[attention.module] = pair
    return scales
