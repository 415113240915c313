"""Carries out a job, one layer at a time: calibrate, round, write."""

import hashlib
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.progress import track

from fp8_format import cast
from fp8_format.errors import Fp8KitError, first_line
from fp8_format.layout import Layer, members
from fp8_format.reader import read_finite, read_matrix
from fp8_format.storage import torch_dtype
from fp8_format.writer import Writer, write_checkpoint

from .job import Job
from .scale_search import channel_scales

if TYPE_CHECKING:
    from .calibration import Observed


def run(job: Job) -> None:
    plan, device = job.plan, _device(job.device)
    key = hashlib.sha256(repr((plan.checkpoint.source.name, job.recipe)).encode()).hexdigest()[:16]
    with write_checkpoint(plan, job.out, job.overwrite, key) as writer:
        calibrator = None
        if job.samples:
            from .calibration import Calibrator

            calibrator = Calibrator(plan.checkpoint, job.samples, device)
        layers = plan.checkpoint.layout.layers
        for index in track(range(len(layers)), "Quantizing", console=Console(stderr=True)):
            _quantize_layer(writer, layers[index], calibrator.observe(index) if calibrator else None)


def _quantize_layer(writer: Writer, layer: Layer, observed: "Observed | None") -> None:
    plan = writer.plan
    dtype = torch_dtype(plan.scale_dtype)
    for role, stack in layer.stacks.items():
        if stack[0].members[0].name in plan.ignored:
            continue
        for group in stack:
            weights = [read_matrix(plan.checkpoint, member) for member in group.members]
            amaxes = [cast.absmax(weight, plan.scheme.tile(*weight.shape)) for weight in weights]
            if plan.scheme.weights == "tensor":  # engines that fuse the group would round it again otherwise
                amaxes = [torch.stack(amaxes).amax(dim=0)] * len(amaxes)
            for member, weight, amax in zip(group.members, weights, amaxes, strict=True):
                scale = cast.scale_for(amax, dtype)
                if plan.scheme.weights == "channel":
                    norm = {"qkv": layer.attention_norm, "up": layer.mlp_norm}.get(role)
                    importance = (
                        read_finite(plan.checkpoint.entries[f"{norm}.weight"]).float().square() if norm else None
                    )
                    scale = channel_scales(weight, importance, dtype)
                writer.write_projection(member, cast.quantize(weight, scale, plan.scheme.tile(*weight.shape)), scale)
        if observed and plan.scheme.activations == "static":
            amax = torch.stack([observed.inputs[group.name].amax for group in stack]).max()
            writer.write_input_scale(members(stack), cast.scale_for(amax, dtype))
    if observed and plan.kv_cache:
        writer.write_kv_scales(layer.attention, *cast.scale_for(observed.kv_amax, dtype))


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Fp8KitError(f"the device {name!r} cannot be used: {first_line(error)}") from None
