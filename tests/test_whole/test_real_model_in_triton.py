"""Quantized SmolLM2 through the Triton kernels, which are interpreted where there is no GPU."""

from collections import Counter

import pytest
import torch

from conftest import download
from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.gemm import tiles
from fp8_kernels.gpu.verify import difference
from fp8_kernels.reference import Reference
from models import DEVICE, SMOLLM2, assert_tight, served_logits
from serve import LLM, SamplingParams

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE.type != "cpu", reason="a card's start-up launches more")]

PROMPT, LAYERS = "The capital of France is", 30
GEMMS = 4 * LAYERS + 1
ONE_PASS = {"embed_kernel": 1, "add_norm_kernel": 2 * LAYERS + 1, "scaled_mm_kernel": GEMMS}
ONE_PASS |= {f"{name}_kernel": LAYERS for name in ("rope_and_cache", "plan_splits", "attention", "merge_splits")}


@pytest.fixture
def launches(monkeypatch):
    """By kernel. FP8 GEMMs keep an H100's tiles; float32 ones get large tiles, which are quicker to interpret."""
    counts, launch = Counter(), TritonBackend.launch

    def counting(ops, kernel, *args, **options):
        launch(ops, kernel, *args, **options)
        counts[kernel.__name__] += 1

    monkeypatch.setattr(TritonBackend, "launch", counting)
    monkeypatch.setattr(tiles, "_FLOAT32", tiles.Tile(16, 512, 256, 8, 2))
    return counts


def compare_each_call(monkeypatch, name):
    """With the reference on the same input, since FP8 rounding makes two whole runs drift apart.

    The pass goes on with the kernel's result. Returns a list that gains an entry for each call.
    """
    kernel, calls = getattr(TritonBackend, name), []

    def compared(ops, *args, **options):
        copies = (argument.clone() if isinstance(argument, torch.Tensor) else argument for argument in args)
        expected = getattr(Reference, name)(ops, *copies, **options)
        if isinstance(expected, torch.Tensor):
            expected = expected.clone()  # both may write to one `out`
            actual = kernel(ops, *args, **options)
            assert_tight(actual, expected)
        else:
            actual = kernel(ops, *args, **options)
            assert difference(actual, expected, ops.dtype) is None
        calls.append(name)
        return actual

    monkeypatch.setattr(TritonBackend, name, compared)
    return calls


def first_token(out, backend):
    llm = LLM(out, backend=backend, max_model_len=64, kv_cache_memory_bytes=16 << 20)
    (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=1))
    return result.outputs[0].token_ids, result.outputs[0].text


def test_the_first_token_is_the_references(quantized, launches, monkeypatch):
    out = quantized(download(SMOLLM2))
    expected = first_token(out, "reference")
    assert expected[1] == " Paris" and not launches
    counts = {"scaled_mm": GEMMS, "add_norm": 2 * LAYERS + 1, "activate": LAYERS, "attention": LAYERS}
    calls = {name: compare_each_call(monkeypatch, name) for name in counts}
    assert first_token(out, "triton") == expected
    assert {name: len(made) for name, made in calls.items()} == counts
    assert launches == ONE_PASS | {"activate_kernel": 2 * LAYERS}  # it also quantizes attention's result


def test_with_weights_alone_in_fp8_all_logits_are_the_references(quantized, launches):
    out = quantized(download(SMOLLM2))
    tokens = Tokenizer(open_source(out)).encode(PROMPT)
    actual, expected = (
        served_logits(out, tokens, backend=name, weight_only=True, max_model_len=64) for name in ("triton", "reference")
    )
    assert_tight(actual, expected)
    assert launches == ONE_PASS | {"activate_kernel": LAYERS}
