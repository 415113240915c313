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

from ..calibration.calibrator import batches, fast_dtype
from ..calibration.damage import fitted
from ..calibration.passes import Call
from ..calibration.skeleton import Skeleton
from ..calibration.taps import Taps

_BATCH_TOKENS = 512  # their logits, and those logits' gradients, are held whole

Effects = dict[tuple[str, str], float]  # by unit, and "activations" or "weights"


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

    def note(key: tuple[str, str], slopes: Tensor) -> None:
        effects[key] += float(slopes.float().square().sum()) / (2 * tokens)

    def probed(group: Group, product: Product) -> Tensor:
        (x, weight, _), y = product, F.linear(*product)
        with torch.no_grad():
            flat = x.reshape(-1, x.shape[-1])
            errors = {"weights": F.linear(x, fitted(weight, plan.scheme.tile(*weight.shape)) - weight)}
            errors["activations"] = F.linear(
                fitted(flat, (1, plan.scheme.activation_group or flat.shape[1])).view(x.shape) - x, weight
            )
        for kind, error in errors.items():
            amount = y.new_zeros(*y.shape[:-1], 1).requires_grad_()  # its gradient is g . e
            amount.register_hook(partial(note, (units[group.name], kind)))
            y = y + amount * error
        return y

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
        forward = skeleton.whole(run_again_for_gradients)
        for ids in batches(samples, _BATCH_TOKENS):
            logits = forward(ids).flatten(0, 1)
            drawn = torch.cat(
                [rows.detach().float().softmax(dim=1).multinomial(1, generator=random) for rows in logits.split(64)]
            )
            F.cross_entropy(logits.float(), drawn[:, 0], reduction="sum").backward()
    return effects
