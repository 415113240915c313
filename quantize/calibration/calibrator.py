"""Runs the samples through the original model with transformers, one decoder layer at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_format.checkpoint.plan import Plan
from fp8_format.discovery.blank import refusing
from fp8_format.discovery.products import Product
from fp8_format.errors import Fp8KitError
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Gemm, Group, Layer
from fp8_format.numerics import cast

from ..algorithms.equalisation import Folded, foldable
from ..algorithms.statistics import InputStatistics
from ..inputs.data.vision import ImageSample, count_images, without_images
from ..streaming.passes import Call, Pass
from ..streaming.streamer import Batch, LayerStreamer, alone
from ..streaming.taps import Tap, Taps
from ..streaming.weights import PlainWeights

_BATCH_TOKENS = 2048
_PROBE_TOKENS = 128


@dataclass
class Observed:
    inputs: dict[str, InputStatistics]  # by group name
    kv_amax: dict[str, Tensor]  # by attention module, [2]: of the keys after RoPE, and of the values
    equalisable: list[Gemm]  # a trial showed that their inputs can be divided where they are made


def fast_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without bfloat16 instructions emulates them several times slower than float32."""
    if device.type != "cpu":
        emulated = stored == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float32 if emulated else stored
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return stored if stored == torch.bfloat16 and native else torch.float32


class Calibrator(contextlib.ExitStack):
    """Holds each batch's pass between layers, and the weights of no more than one layer."""

    def __init__(
        self, plan: Plan, samples: list[list[int]], drawn: list[list[int]], device: torch.device, equalise: bool
    ) -> None:
        """The `drawn` samples only widen the ranges."""
        super().__init__()
        checkpoint, inventory = plan.checkpoint, plan.inventory
        self._plan, self._samples, self._equalise = plan, samples, equalise
        self._drawn = drawn
        self._dtype = fast_dtype(torch_dtype(checkpoint.stored[inventory.embedding.name].weight.dtype), device)
        self._weights = PlainWeights(checkpoint, device, self._dtype, with_head=False)
        self._streamer = LayerStreamer(self._weights)
        self._passes: list[Pass] = []  # one per batch, then per drawn sample. The last is short, and only for trials

    def __enter__(self) -> "Calibrator":
        with contextlib.ExitStack() as started, self._running():
            probe = max(map(without_images, self._samples), key=len)[:_PROBE_TOKENS]
            for batch in (*batches(self._samples, _BATCH_TOKENS), *map(alone, self._drawn), alone(probe)):
                self._passes.append(self._streamer.start(batch))
                started.callback(self._passes[-1].abandon)
            self.push(started.pop_all())
        return self

    @property
    def hidden(self) -> list[Tensor]:
        """The next layer's input, if that is all that a run needs in order to resume."""
        has_images = self._drawn or count_images(self._samples)  # whose rows may be added between layers
        if has_images or not self._plan.inventory.chained:
            return []
        return [batch.call.args[0] for batch in self._passes]

    def catch_up(self, layers: Iterable[Layer], hidden: list[Tensor]) -> None:
        """Pass the layers of an interrupted run: at once if its `hidden` was saved, and otherwise by running them."""
        with self._running():
            for layer in layers:
                with contextlib.nullcontext() if hidden else self._weights.loaded(layer):
                    for index, batch in enumerate(self._passes):
                        self._go_on(layer, batch, hidden[index] if hidden else self._output(layer, batch.call))

    def observe(self, layer: Layer, inputs: dict[str, InputStatistics]) -> Observed:
        """Advance every batch through the next layer, filling `inputs`."""
        weights = self._weights
        *passes, probe = self._passes
        attentions = {attention.module for attention in layer.attentions if self._plan.kv_cache}
        with self._running(), weights.loaded(layer):
            # The members of a group read the same input, so the first speaks for all.
            firsts = [(weights.parameter(gemm.in_memory[0].name), gemm) for gemm in layer.gemms]
            watch = Taps(firsts, lambda group, product: inputs[group.name].observe(product.x))
            widen = Taps(firsts, lambda group, product: inputs[group.name].widen(product.x))
            with weights.watching_cache(attentions) as kv_amax:
                for index, batch in enumerate(passes):
                    taps = watch if index < len(passes) - len(self._drawn) else widen
                    self._go_on(layer, batch, self._output(layer, batch.call, taps))
            proved = self._equalisable(layer) if self._equalise else []
            self._go_on(layer, probe, self._output(layer, probe.call))  # last, so that no trial's side effect lasts
        return Observed(inputs, kv_amax, proved)

    def _equalisable(self, layer: Layer) -> list[Gemm]:
        exact = self._trial(layer)
        return [gemm for gemm in foldable(self._plan, layer) if self._folding_changes_nothing(layer, gemm, exact)]

    def _folding_changes_nothing(self, layer: Layer, gemm: Gemm, exact: Tensor) -> bool:
        """With arbitrary factors, the output must move far less than when they are applied on one side only."""
        random = torch.Generator().manual_seed(0)
        factors = torch.randint(-2, 3, (gemm.groups[0].columns,), generator=random).exp2()
        folded = Folded(self._plan.checkpoint)
        for group in gemm.groups:
            folded.fold(gemm, group, factors)
        with self._weights.changed(layer, folded.names, folded.tensor):
            both_sides = self._trial(layer)
        one_side = self._trial(layer, gemm, partial(_magnified, factors))
        moved, control = ((output.float() - exact).norm(dim=-1).median() for output in (both_sides, one_side))
        return bool(moved < max(4 * torch.finfo(self._dtype).eps, 1e-3) * control)

    def _trial(self, layer: Layer, gemm: Gemm | None = None, tap: Tap | None = None) -> Tensor:
        """The short batch's hidden states, with one GEMM computed by `tap`."""
        taps = None
        if gemm and tap:
            taps = Taps([(self._weights.parameter(held.name), gemm) for held in gemm.in_memory], tap)
        args, kwargs = self._passes[-1].call
        return _hidden(self._output(layer, Call((*map(torch.clone, args[:1]), *args[1:]), kwargs), taps))

    def _output(self, layer: Layer, call: Call, taps: Taps | None = None) -> Any:
        with taps or contextlib.nullcontext():
            return self._streamer.run(layer, call)

    def _go_on(self, layer: Layer, batch: Pass, output: Any) -> None:
        if not cast.all_finite(_hidden(output)):
            raise Fp8KitError(f"{layer.name} gives NaN or infinite values on the calibration data, in {self._dtype}")
        if layer is not self._plan.inventory.layers[-1]:  # the head's logits are of no use here
            batch.go_on(output)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with refusing(self._plan.inventory.model_type, "cannot run it layer by layer"), torch.no_grad():
            yield


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _magnified(factors: Tensor, _group: Group, product: Product) -> Tensor:
    return torch.nn.functional.linear(product.x * factors.to(product.x), product.weight, product.bias)


def batches(samples: list[list[int]], tokens: int) -> list[Batch]:
    """Only samples of equal length share a batch, so there is no padding to leave out."""
    by_length = defaultdict(list)
    for sample in samples:
        if not isinstance(sample, ImageSample):
            by_length[len(sample)].append(sample)
    texts = (ids for length, group in by_length.items() for ids in torch.tensor(group).split(max(tokens // length, 1)))
    return [*map(Batch, texts), *(alone(sample) for sample in samples if isinstance(sample, ImageSample))]
