"""Predicts how much each group's rounding adds to the final KL.

For an error e in a product's output, that is half the mean of (g . e)^2, where g is the gradient there of the
log-likelihood of tokens drawn from the model itself. One backward pass gives it for every group.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from fp8_format.checkpoint.plan import Plan
from fp8_format.discovery.blank import refusing
from fp8_format.discovery.products import Product
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Group, Layer
from fp8_format.numerics.scheme import Scheme
from fp8_format.process.heap import release_heap

from ..calibration.calibrator import batches, fast_dtype
from ..calibration.damage import fitted
from ..calibration.passes import Call
from ..calibration.skeleton import Skeleton
from ..calibration.taps import Taps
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


def _slopes(scheme: Scheme, x: Tensor, weight: Tensor, g: Tensor, input_gradient: Tensor) -> dict[str, Tensor]:
    """g . e, by kind of rounding: [tokens]."""
    output_error = F.linear(x, fitted(weight, scheme.tile(*weight.shape)) - weight)
    input_error = fitted(x, (1, scheme.activation_group or x.shape[1])) - x
    return {
        "weights": (g.float() * output_error).sum(dim=1),
        "activations": (input_gradient.float() * input_error).sum(dim=1),
    }


def predict_effects(plan: Plan, samples: list[list[int]], device: torch.device) -> Effects:
    """Each layer is loaded for its forward pass, and again for its backward pass."""
    stored = torch_dtype(plan.checkpoint.stored[plan.inventory.embedding.name].weight.dtype)
    dtype = fast_dtype(stored, device)
    skeleton = Skeleton(
        plan.checkpoint, device, torch.float32 if dtype == torch.float16 else dtype
    )  # gradients underflow
    effects: Effects = defaultdict(float)
    units = {group.name: gemm.unit for gemm in plan.inventory.gemms for group in gemm.groups}
    tokens, random = sum(map(len, samples)), torch.Generator().manual_seed(0)
    anchor = torch.zeros((), requires_grad=True)

    def note(unit: str, *operands: Tensor) -> None:
        for kind, slopes in _slopes(plan.scheme, *operands).items():
            effects[unit, kind] += float(slopes.square().sum()) / (2 * tokens)

    def probed(group: Group, product: Product) -> Tensor:
        return _Probed.apply(anchor, *product, partial(note, units[group.name]))

    def run(layer: Layer, call: Call) -> Any:
        with skeleton.loaded(layer):
            gemms = filter(plan.quantizes, layer.gemms)
            with Taps([(skeleton.parameter(held.name), gemm) for gemm in gemms for held in gemm.in_memory], probed):
                return skeleton.run(layer, call)

    def run_again_for_gradients(layer: Layer, call: Call) -> Any:
        # Nothing in a layer is random. To keep random states, torch forbids CUDA to start here, as it may.
        return checkpoint(partial(run, layer, call), use_reentrant=False, preserve_rng_state=False)

    with (
        refusing(plan.inventory.model_type, "cannot rank its groups"),
        torch.enable_grad(),
        set_checkpoint_early_stop(False),
    ):
        model, body = skeleton.whole(run_again_for_gradients)
        for ids in batches(samples, _BATCH_TOKENS):
            _backward(model, body, ids, logit_rows(plan.inventory), random)
            release_heap()
    return dict(effects)


def _backward(model: Any, body: nn.Module, ids: Tensor, step: int, random: torch.Generator) -> None:
    """The layers run once. The head, and whatever the model does to its logits, then run on a few rows at a time."""
    head, outputs, inputs = model.get_output_embeddings(), [], []

    def logits_of(rows: Tensor | None) -> Tensor:
        def replace_input(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            if rows is None:
                inputs.append(args[0].flatten(0, 1))
                return args[0][:1, :1]
            return rows[None]

        with head.register_forward_pre_hook(replace_input):
            return model(input_ids=ids, use_cache=False).logits[0].float()

    with body.register_forward_hook(lambda *call: outputs.append(call[-1])):
        logits_of(None)
    body.forward = lambda *_args, **_kwargs: outputs[0]
    gradients = []
    for part in inputs[0].detach().split(step):
        logits = logits_of(part.requires_grad_())
        slopes = logits.detach().softmax(dim=1)  # of the loss: the probabilities, less 1 at the label
        slopes[range(len(slopes)), _draw(random, slopes)] -= 1
        gradients += torch.autograd.grad(logits, part, slopes)
    del body.forward
    inputs[0].backward(torch.cat(gradients))


def _draw(random: torch.Generator, probabilities: Tensor) -> Tensor:
    """One token for each row. `multinomial` would draw a random number for every logit."""
    sums = probabilities.cumsum(dim=1)
    return torch.searchsorted(sums, torch.rand(len(sums), 1, generator=random) * sums[:, -1:])[:, 0]
