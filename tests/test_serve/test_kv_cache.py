import pytest
import torch

from models import FP8, TOKENS, config_of, distance, rewrite, runner_for, served_logits, tensors_of
from serve.tools.windows import window_logits


@pytest.fixture(scope="module")
def large_keys(tiny, tmp_path_factory):
    """As in Qwen2, a bias takes one channel of the keys far beyond 448."""
    tensors = tensors_of(tiny("qwen2"))
    tensors["model.layers.0.self_attn.k_proj.bias"][7] = 1000
    return rewrite(tiny("qwen2"), tmp_path_factory.mktemp("keys"), tensors)


def cached_keys(folder, **settings):
    runner = runner_for(folder, **settings)
    window_logits(runner, TOKENS[:32])
    keys = runner.caches.paged[0].keys[:: runner.groups][:2]  # the groups take blocks in turn
    return keys.dtype, keys.float() * (runner.model.spec.caches.attentions[0].k_scale if keys.dtype == FP8 else 1)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_calibrated_scales_are_used_and_missing_ones_warn(large_keys, quantized, backend, caplog):
    plain, calibrated = quantized(large_keys), quantized(large_keys, kv_cache=True)
    _, exact = cached_keys(plain, backend=backend)
    dtype, keys = cached_keys(calibrated, backend=backend)
    assert dtype == FP8 and 0 < distance(keys, exact) < 0.02
    assert "no calibrated scales" not in caplog.text
    assert distance(cached_keys(plain, backend=backend, kv_cache_dtype="fp8")[1], exact) > 0.5
    assert "no calibrated scales" in caplog.text


@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_float_type_is_the_one_that_is_stored(large_keys, quantized, backend, name, caplog):
    plain, asked = quantized(large_keys), getattr(torch, name)
    _, exact = cached_keys(plain, backend=backend)
    dtype, keys = cached_keys(plain, backend=backend, kv_cache_dtype=name)
    assert dtype == asked
    torch.testing.assert_close(keys, exact.to(asked).float(), rtol=0, atol=0)
    assert "FAILED ITS CHECK" not in caplog.text


@pytest.mark.parametrize("recipe", ["dynamic", "block"])
def test_an_fp8_cache_stays_near_the_exact_one(tiny, quantized, recipe, tmp_path):
    out = quantized(tiny(), recipe, kv_cache=True)
    assert config_of(out)["quantization_config"]["kv_cache_scheme"]
    scales = [tensors_of(out)[f"model.layers.1.self_attn.{which}_scale"].float() for which in "kv"]
    assert all(2 < 448 * scale < 10 for scale in scales) and not torch.equal(*scales)
    config = config_of(out)  # the same weights: a run with data rounds them differently from one without
    del config["quantization_config"]["kv_cache_scheme"]
    exact = served_logits(rewrite(out, tmp_path, config=config), weight_only=True)
    assert 0.055 < distance(served_logits(out, weight_only=True), exact) < 0.08
