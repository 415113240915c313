"""Predicts how much each group's rounding adds to the final KL.

For an error e in a product's output, that is half the mean of (g . e)^2, where g is the gradient there of the
log-likelihood of tokens drawn from the model itself. One backward pass gives it for every group.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fp8_format.checkpoint.plan import Plan
from fp8_format.discovery.blank import refusing
from fp8_format.discovery.products import Product
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Group, Layer
from fp8_format.numerics import cast
from fp8_format.numerics.scheme import Scheme
from fp8_format.process.heap import release_heap

from ..algorithms.equalisation import foldable, shrinkage
from ..algorithms.statistics import InputStatistics
from ..calibration.calibrator import batches, fast_dtype
from ..inputs.data.vision import ImageSample, first_scored
from ..streaming.passes import Call
from ..streaming.streamer import LayerStreamer, States, alone
from ..streaming.taps import Taps
from ..streaming.weights import PlainWeights
from .allowance import logit_rows
from .outcome import Effects

_BATCH_TOKENS = 512  # their states are held for every layer


class _Probed(torch.autograd.Function):
    """A product whose backward pass also notes g . e for each token, for both kinds of rounding."""

    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, note: Any) -> Tensor:
        """The anchor wants a gradient, so that the first layer's products have a backward pass too."""
        ctx.note = note
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        flat, g = x.reshape(-1, x.shape[-1]), gradients[0].reshape(-1, len(weight))
        input_gradient = g @ weight
        ctx.note(flat, weight, g, input_gradient)
        return None, input_gradient.view(x.shape), None, None, None


def _slopes(
    scheme: Scheme, equalised: bool, x: Tensor, weight: Tensor, g: Tensor, input_gradient: Tensor
) -> dict[str, Tensor]:
    """g . e, by kind of rounding: [tokens]."""
    output_error = F.linear(x, _fitted(weight, scheme.tile(*weight.shape)) - weight)
    if scheme.activations == "static":
        input_error = _rounded(x, _static_scale(x, equalised)) - x
    else:
        input_error = _fitted(x, (1, scheme.activation_group or x.shape[1])) - x
    return {
        "weights": (g.float() * output_error).sum(dim=1),
        "activations": (input_gradient.float() * input_error).sum(dim=1),
    }


def _static_scale(x: Tensor, equalised: bool) -> Tensor:
    """The one scale of these tokens, as each of their columns will feel it."""
    seen = InputStatistics(x.shape[1], x.device, correlations=False, mantissas=False)
    seen.observe(x)
    factors = shrinkage(seen) if equalised else torch.ones_like(seen.amax)
    return cast.scale_for((seen.amax / factors).max()) * factors


def _fitted(x: Tensor, tile: cast.Tile) -> Tensor:
    return _rounded(x, cast.spread(cast.scale_for(cast.absmax(x, tile)), tile, x.shape))


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    return cast.snap(x.float() / scale).mul_(scale).to(x.dtype)


def predict_effects(plan: Plan, samples: list[list[int]], device: torch.device, equalise: bool = False) -> Effects:
    """Each layer is loaded for its forward pass, and again for its backward pass."""
    inventory = plan.inventory
    dtype = fast_dtype(torch_dtype(plan.checkpoint.stored[inventory.embedding.name].weight.dtype), device)
    if dtype == torch.float16:  # gradients would underflow
        dtype = torch.float32
    weights = PlainWeights(plan.checkpoint, device, dtype)
    streamer = LayerStreamer(weights)
    units = {group.name: gemm.unit for gemm in inventory.gemms for group in gemm.groups}
    divisible = [gemm for layer in inventory.layers for gemm in foldable(plan, layer)]
    equalised = {group.name for gemm in divisible for group in gemm.groups} if equalise else set()
    tokens = sum(len(sample) - first_scored(sample) for sample in samples)
    anchor = torch.zeros((), requires_grad=True)
    effects: Effects = defaultdict(float)

    def note(group: Group, *operands: Tensor) -> None:
        for kind, slopes in _slopes(plan.scheme, group.name in equalised, *operands).items():
            effects[units[group.name], kind] += float(slopes.square().sum()) / (2 * tokens)

    def probed(group: Group, product: Product) -> Tensor:
        return _Probed.apply(anchor, *product, partial(note, group))

    def run(layer: Layer, call: Call) -> Any:
        with weights.loaded(layer):
            gemms = filter(plan.quantizes, layer.gemms)
            with Taps([(weights.parameter(held.name), gemm) for gemm in gemms for held in gemm.in_memory], probed):
                return streamer.run(layer, call)

    def run_again_for_gradients(layer: Layer, call: Call) -> Any:
        # Nothing in a layer is random. To keep random states, torch forbids CUDA to start here, as it may.
        return checkpoint(partial(run, layer, call), use_reentrant=False, preserve_rng_state=False)

    texts = [sample for sample in samples if not isinstance(sample, ImageSample)]
    scored = [(batch, 0) for batch in batches(texts, _BATCH_TOKENS)]
    scored += [(alone(sample), first_scored(sample)) for sample in samples if isinstance(sample, ImageSample)]
    random = torch.Generator().manual_seed(0)
    with (
        refusing(inventory.model_type, "cannot rank its groups"),
        torch.enable_grad(),
        set_checkpoint_early_stop(False),
    ):
        for batch, first in scored:
            _backward(streamer, streamer.states(batch, run_again_for_gradients), first, logit_rows(inventory), random)
            release_heap()
    return dict(effects)


def _backward(streamer: LayerStreamer, states: States, first: int, step: int, random: torch.Generator) -> None:
    """Through the head from position `first` on, `step` rows at a time, and then once through the layers."""
    hidden = states.hidden[:, first:].flatten(0, 1)
    gradients: list[Tensor] = []
    for rows in hidden.detach().split(step):
        logits = streamer.logits(states, rows.requires_grad_())
        slopes = logits.detach().softmax(dim=1)  # of the loss: the probabilities, less 1 at the label
        slopes[range(len(slopes)), _draw(random, slopes)] -= 1
        gradients += torch.autograd.grad(logits, rows, slopes)
    hidden.backward(torch.cat(gradients))


def _draw(random: torch.Generator, probabilities: Tensor) -> Tensor:
    """One token for each row. `multinomial` would draw a random number for every logit."""
    sums = probabilities.cumsum(dim=1)
    return torch.searchsorted(sums, torch.rand(len(sums), 1, generator=random) * sums[:, -1:])[:, 0]
