"""The checkpoints that are made of each model, and what each one means by our reader and transformers' forward."""

import contextlib
import io
import json

import torch
import yaml

import census
from fp8_format.checkpoint.dialects import FP8_DIALECT
from fp8_format.checkpoint.reader import read_kv_scales, read_matrix
from fp8_format.checkpoint.validation import open_checkpoint
from models import TOKENS
from quantize import quantize
from quantize.convert.rewrite import convert, portable_plan
from quantize.recipe import built_in_recipes

from .tiny_models import MOST_WANTED, VARIANTS

SOURCE = "source"  # the control: if vLLM fails on it, the fault is the tiny model's or the harness's
_DATA = {"samples": 2, "max_length": 32}
# A slice picks among the fused groups. Two halves leave each kind of module once in and once out.
_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)
# A built-in recipe, and what is changed in it.
RECIPES = {name: (name, {}) for name in built_in_recipes()} | {
    "static-kv": ("static", {"kv_cache": True}),
    "spare-even": ("dynamic", {"keep_activations": _EVEN}),
    "spare-odd": ("static", {"keep_activations": _ODD}),
    "ignore-even": ("dynamic", {"ignore": _EVEN}),
    "ignore-odd": ("block", {"ignore": _ODD}),
    "static-fp8": ("static", {"kv_cache": True, "format": "fp8"}),
    "block-fp8": ("block", {"format": "fp8"}),
    "block-ct": ("block", {"format": "compressed-tensors"}),
}
CONVERTED = {"converted": "static-fp8", "converted-block": "block-fp8"}  # each with the case that it is converted from


def cases_of(kind):
    if kind in MOST_WANTED:
        return [SOURCE, *RECIPES, *CONVERTED]
    if kind in VARIANTS:
        return [SOURCE, "dynamic", "block", "block-fp8", "block-ct", "converted-block", "spare-even"]
    return [SOURCE, "dynamic", "block", "static-kv", "spare-even", "ignore-odd"]


def chooses_format(case):
    """Whether the user asked for the dialect. Otherwise it is our default, which vLLM must never misread."""
    return case in RECIPES and "format" in RECIPES[case][1]


def _options(inventory, case):
    base, changes = RECIPES[case]
    recipe = changes | {"verify": False}
    if base not in ("dynamic", "block", "weight-only"):
        recipe |= _DATA
    if not inventory.attentions:
        recipe.pop("kv_cache", None)
    firsts = [unit[0] for unit in inventory.units.values()]
    if "ignore" in changes:
        recipe["ignore"] = [matrix.name for matrix in firsts[changes["ignore"]]]
    if "keep_activations" in changes:  # as --max-kl, which never spares experts
        dense = [matrix.name for matrix in firsts if matrix.kind != "expert"]
        recipe["keep_activations"] = dense[changes["keep_activations"]]
    return recipe


def _quantize(source, out, case):
    config = RECIPES[case][0]
    options = _options(open_checkpoint(source).inventory, case)
    if "keep_activations" in options:  # it has no argument, only a key
        values = yaml.safe_load(built_in_recipes()[config].read_text())
        config = out.with_suffix(".yaml")
        config.write_text(json.dumps(values | {"keep_activations": options.pop("keep_activations")}))
    quantize(source, out, config, **options)


def make(source, case):
    """The folder of this case, beside `source`. It is written unless it is there."""
    out = source.with_name(case)
    if out.exists():
        return out
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if case in CONVERTED:
            plan, _ = portable_plan(open_checkpoint(make(source, CONVERTED[case])))
            convert(plan, out, overwrite=False)
        else:
            _quantize(source, out, case)
    return out


def meaning_of(folder):
    checkpoint = open_checkpoint(folder)
    matrices = {}
    for matrix in checkpoint.inventory.projections:
        stored = checkpoint.stored[matrix.name]
        if stored.scheme:
            scale = stored.input_scale.tensor().float().item() if stored.input_scale else None
            matrices[matrix.name] = read_matrix(checkpoint, matrix).float(), stored.scheme.activations != "none", scale
    options = {}
    if checkpoint.kv_scales and checkpoint.quant.dialect == FP8_DIALECT:
        options["kv_cache_dtype"] = "fp8"  # as `check` tells the user
    model = census.weights_in_transformers(folder).eval()
    head = model.get_output_embeddings()
    if head.weight.is_meta:  # a wrapper's head, where only its language model was built
        head.weight = torch.nn.Parameter(read_matrix(checkpoint, checkpoint.inventory.head).float())
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TOKENS])).logits[0]
    kv_scales = {name: [*map(float, read_kv_scales(checkpoint, name))] for name in checkpoint.kv_scales}
    return {"matrices": matrices, "kv_scales": kv_scales, "options": options, "tokens": TOKENS, "logits": logits}
