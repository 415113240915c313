"""Calibration of models that no family row describes, against transformers' own forward on the same samples."""

import json
import math
from collections import defaultdict

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from census import load_plain, weights_in_transformers
from census_proof import decoded
from fp8_format import Fp8KitError
from fp8_format.checkpoint.shards import Shards
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.discovery import watch
from fp8_format.discovery.blank import cache_argument
from fp8_format.discovery.structure import _structure
from models import BOS, assert_tight, distance, rewrite, tensors_of
from quantize import quantize

TEXTS = ["The quick brown fox jumps over the lazy dog.", "def f(x): return x * 2", "0123456789 + ?", "Pack my box!"]
_SLOW = ["gemma3", "deepseek_v3", "llama4", "nemotron_h"]
KINDS = ["gemma4", "qwen3_5_moe", "gpt_oss", "olmo2", *(pytest.param(kind, marks=pytest.mark.slow) for kind in _SLOW)]


def calibrated(source, folder, recipe, **options):
    folder.mkdir(exist_ok=True)
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    if ":" in recipe:
        (folder / "recipe.yaml").write_text(recipe)
        recipe = folder / "recipe.yaml"
    return quantize(source, folder / "out", recipe, calibration=folder / "texts.jsonl", samples=len(TEXTS), **options)


class LargestInputs(TorchFunctionMode):
    """By parameter, the largest value that was multiplied with it or with a slice of it."""

    def __init__(self, model):
        super().__init__()
        self.names = {parameter.untyped_storage().data_ptr(): name for name, parameter in model.named_parameters()}
        self.largest = defaultdict(float)

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function.__name__ in ("linear", "matmul", "__matmul__", "bmm") and args[0].numel():
            name = self.names.get(args[1].untyped_storage().data_ptr())
            self.largest[name] = max(self.largest[name], float(args[0].abs().max()))
        return function(*args, **kwargs or {})


class LargestCached(DynamicCache):
    def update(self, keys, values, layer, *args, **kwargs):
        self.largest[layer] = torch.maximum(self.largest[layer], torch.stack([keys.abs().max(), values.abs().max()]))
        return super().update(keys, values, layer, *args, **kwargs)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_static_scales_are_the_whole_models_maxima(census, kind, tmp_path):
    model, cached = load_plain(census(kind))[0], defaultdict(lambda: torch.zeros(2))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # its own storage, not the file's
    with LargestInputs(model) as inputs:
        for text in TEXTS:
            cache = LargestCached(config=model.config)
            cache.largest = cached
            model(input_ids=torch.tensor([[BOS, *text.encode()]]), use_cache=True, **{cache_argument(model): cache})
    recipe = "weights: tensor\nactivations: static\nformat: fp8"
    out = calibrated(census(kind), tmp_path, recipe, kv_cache=kind != "deepseek_v3")
    written, inventory = tensors_of(out), open_checkpoint(out).inventory
    for gemm in inventory.gemms:
        scales = {448 * float(written[f"{matrix.name}.input_scale"]) for matrix in gemm.matrices}
        largest = inputs.largest[gemm.in_memory[0].name]
        if gemm.unit.endswith(".kv_b_proj"):  # the format rounds its scale up to a power of two
            largest = 448 * 2 ** math.ceil(math.log2(largest / 448))
        assert [*scales] == [pytest.approx(largest, rel=1e-3)], gemm.unit
    kv = {int(name.split("layers.")[1].split(".")[0]): name for name in written if name.endswith(".k_scale")}
    assert bool(kv) == (kind != "deepseek_v3")
    for layer, name in kv.items():
        scales = torch.stack([written[name], written[name.replace(".k_", ".v_")]])
        assert_tight(448 * scales, cached[layer % 2 if kind == "gemma4" else layer], 1e-3)  # its last two borrow


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_static_and_accurate_keep_the_function_and_accurate_is_closer(census, kind, tmp_path):
    def error(out):
        """Of the median token, since a flipped routing choice says nothing of the rounding."""
        logits = weights_in_transformers(out)(input_ids=ids).logits[0]
        return ((logits - exact).norm(dim=1) / exact.norm(dim=1)).median()

    ids = torch.tensor([[BOS, *TEXTS[0].encode()]])
    exact = load_plain(census(kind))[0](input_ids=ids).logits[0]
    static, accurate = (error(calibrated(census(kind), tmp_path / each, each)) for each in ("static", "accurate"))
    (tmp_path / "plain.yaml").write_text("weights: tensor")  # how far a model moves depends on the model
    plain = error(quantize(census(kind), tmp_path / "plain", tmp_path / "plain.yaml"))
    assert 0.005 < accurate < 0.9 * min(static, plain) and static < 1.2 * plain


def with_outlier(source, folder, offset):
    """The same function, but channel 3 of the first norm's output is 2^12 times larger."""
    tensors, layer = tensors_of(source), "layers.0."
    for name, tensor in tensors.items():
        if "vis" not in name and name.endswith(f"{layer}input_layernorm.weight"):
            tensor[3] = (tensor[3] + offset) * 2.0**12 - offset
            norm = name
        elif "vis" not in name and name.endswith(tuple(f"{layer}self_attn.{part}_proj.weight" for part in "qkv")):
            tensor[:, 3] /= 2.0**12
    return rewrite(source, folder, tensors), norm


@pytest.mark.parametrize(("kind", "offset"), [("gemma3", 1), ("gemma4", 0), ("gpt_oss", 0)])
def test_equalisation_follows_the_norms_own_formula(census, kind, offset, tmp_path):
    source, norm = with_outlier(census(kind), tmp_path / "source", offset)
    before = tensors_of(source)
    after = tensors_of(calibrated(source, tmp_path, "weights: channel\nactivations: static\nequalise: true"))
    factors = (before[norm] + offset) / (after[norm] + offset)
    assert factors[3] > 2
    for part in "qkv":
        name = norm.replace("input_layernorm", f"self_attn.{part}_proj")
        written = decoded(after)[name][0] / factors
        assert max(distance(written[:, column], before[name][:, column]) for column in range(4, 64)) < 0.06


def test_a_fold_that_would_change_the_function_is_not_made(census, tmp_path, monkeypatch):
    """Gemma's norm is taken for `x * weight`, so only the comparison by value stands in the way."""
    source, norm = with_outlier(census("gemma3"), tmp_path / "source", 1)
    monkeypatch.setattr(watch, "_offsets", lambda _model, calls: dict.fromkeys(calls, 0.0).items())
    _structure.cache_clear()
    out = calibrated(source, tmp_path, "static")
    assert open_checkpoint(out).inventory.gemms[0].norm == norm.removesuffix(".weight")
    _structure.cache_clear()
    assert torch.equal(tensors_of(out)[norm], tensors_of(source)[norm])


@pytest.mark.slow
def test_a_model_whose_layers_pass_keys_along_resumes_to_the_same_bytes(census, tmp_path, monkeypatch, caplog):
    whole, write = tensors_of(calibrated(census("gemma4"), tmp_path / "whole", "static")), Shards.write

    def interrupted(shards, name, *rest):
        if "layers.3." in name and name.endswith("input_scale"):
            raise KeyboardInterrupt
        return write(shards, name, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shards, "write", interrupted)
        calibrated(census("gemma4"), tmp_path / "resumed", "static")
    caplog.set_level("INFO")
    resumed = tensors_of(calibrated(census("gemma4"), tmp_path / "resumed", "static"))
    assert "resuming after layer" in caplog.text
    assert all(torch.equal(resumed[name].float(), tensor.float()) for name, tensor in whole.items())


@pytest.mark.parametrize("kind", ["mamba", "deepseek_v3"])
def test_an_fp8_cache_needs_plain_attention(census, kind, tmp_path):
    with pytest.raises(Fp8KitError, match=f"--kv-cache needs plain attention, and {kind}"):
        calibrated(census(kind), tmp_path, "static", kv_cache=True)
