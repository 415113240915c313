"""Compares what vLLM holds and computes with what a checkpoint means."""

import traceback

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts

from . import loading
from .products import E4M3, expert_weight, linear_weight

# The median token's relative error, since rounding may flip a routing choice. bfloat16 alone gives 0.01 to 0.06.
_MOST_ERROR = {False: 0.08, True: 0.5}  # by whether activations are rounded


def _fp8_matrices(model):
    """Each one's name, decoded weight, whether its activations are rounded, and their static scale."""
    for name, layer in model.named_modules():
        if isinstance(layer, RoutedExperts) and layer.w13_weight.dtype == E4M3:
            for which in ("w13", "w2"):
                scale = getattr(layer, f"{which}_input_scale")
                for expert in range(len(layer.w13_weight)):
                    yield f"{name}.{which}", expert_weight(layer, which, expert), True, scale
        elif getattr(getattr(layer, "weight", None), "dtype", None) == E4M3:
            rounds = "A16" not in type(getattr(layer, "scheme", None)).__name__
            yield name, linear_weight(layer), rounds, getattr(layer, "input_scale", None)


def _rows(weight):
    """As bytes, so that no table of vLLM's names is needed. Rows of zeros are padding, and -0 is 0."""
    weight = weight.detach()
    return [row.tobytes() for row in (weight[(weight != 0).any(1)] + 0.0).contiguous().numpy()]


def _weight_faults(model, matrices, ranks):
    """Every row must be one that was written; the logits tell whether it is in its place."""
    written = {}
    for name, (weight, _, _) in matrices.items():
        written |= dict.fromkeys(_rows(weight), name)
        if ranks > 1:  # the last rank's columns
            written |= dict.fromkeys(_rows(weight.chunk(ranks, 1)[-1]), name)
    seen = set()
    for name, weight, rounds, scale in _fp8_matrices(model):
        rows = _rows(weight)
        seen.update(rows)
        sources = {written.get(row) for row in rows}
        if None in sources:
            yield f"not the weights that were written: {name}"
        held = rounds, None if scale is None else scale.max().item()
        for source in sources - {None}:
            if held != matrices[source][1:]:
                yield f"activations of {source}: (rounded, scale) is {held}, not {matrices[source][1:]}"
    if ranks == 1:
        missing = {name for row, name in written.items() if row not in seen}
    else:
        missing = matrices.keys() - {written.get(row) for row in seen}
    for name in sorted(missing):
        yield f"not held as FP8: {name}"


def _kv_faults(model, scales):
    layers = [layer for layer in model.modules() if isinstance(layer, Attention | MLAAttention)]
    layers = [layer for layer in layers if layer.kv_cache_dtype.startswith("fp8")]
    held = {(layer._k_scale.item(), layer._v_scale.item()) for layer in layers}
    for name, pair in scales.items():
        in_bfloat16 = torch.tensor(pair).bfloat16().tolist()  # as vLLM keeps those of the fp8 dialect
        if held.isdisjoint([tuple(pair), tuple(in_bfloat16)]):
            yield f"KV scales dropped: {name}"


def _latent_faults(model):
    """vLLM decodes kv_b_proj once more, into the two matrices that latent attention absorbs."""
    for name, layer in model.named_modules():
        if isinstance(layer, MLAAttention) and layer.kv_b_proj.weight.dtype == E4M3:
            absorbed = torch.cat([layer.W_UK_T.flatten(), layer.W_UV.flatten()]).float()
            gain = (absorbed.norm() / linear_weight(layer.kv_b_proj).norm()).item()
            if not abs(gain - 1) < 0.004:  # one step of bfloat16
                yield f"absorbed with a gain of {gain:.3f}: {name}"


def _faults(model, config, unfilled, meaning, ranks):
    parameters = dict(model.named_parameters())
    for name in unfilled:  # some loaders forget to report a parameter, so it must also still hold torch.empty's NaN
        if name in parameters and parameters[name].float().isnan().any():
            yield f"never loaded: {name}"
    yield from _weight_faults(model, meaning["matrices"], ranks)
    yield from _latent_faults(model)
    yield from _kv_faults(model, meaning["kv_scales"])
    if ranks > 1:  # one rank alone computes nothing
        return
    wanted = meaning["logits"]
    for rounding, bound in _MOST_ERROR.items():
        got = loading.logits(model, config, meaning["tokens"], rounding)
        error = ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median().item()
        if not error < bound:
            yield f"logits off by {error:.3f}"


def _described(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:200]!r} at {place.filename.split('vllm/')[-1]}:{place.lineno}"


def outcome(folder, meaning, ranks):
    """`right`, `refused`, `misread`, or `untested` if the harness could not run it; and the evidence."""
    try:
        model, config, unfilled = loading.load(folder, ranks, **meaning["options"])
    except Exception as error:
        return "refused", _described(error)
    try:
        fault = next(_faults(model, config, unfilled, meaning, ranks), "")
    except Exception as error:
        return "untested", _described(error)
    return ("misread" if fault else "right"), fault
