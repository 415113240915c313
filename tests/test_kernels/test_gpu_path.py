"""What can be proven of the GPU path on a CPU: bounds, hardware fallbacks and the start-up check."""

import contextlib
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from bounds import checked_bounds
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels import scaled_mm
from fp8_kernels.gpu import backend, interpreter, verify
from fp8_kernels.gpu.backend import TritonBackend, to_fnuz
from fp8_kernels.gpu.target import Target
from fp8_kernels.operands import FP8, PAGE, Activations, Attention, KVCache, Quantizer, Weight
from models import (
    DEVICE,
    TOKENS,
    assert_tight,
    dequantized,
    distance,
    runner_for,
    served_logits,
    transformers_logits,
    weights_of,
)
from serve import LLM, SamplingParams
from serve.runtime import loading
from serve.runtime.batches import make_batch
from serve.runtime.kernel_check import check_kernels
from serve.runtime.sequence import SCORED_ROWS, Chunk
from serve.tools.windows import window_logits

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="these tests reach into the interpreter")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _bounds():
    with checked_bounds():
        yield


@triton.jit
def copy_kernel(source, target, read, written):
    at = tl.arange(0, 32)
    tl.store(target + at, tl.load(source + at, mask=at < read, other=0.0), mask=at < written)


@triton.jit
def narrow_offset_kernel(source, target, stride):
    tl.store(target, tl.load(source + tl.program_id(0) * stride))


@pytest.mark.parametrize(("read", "written"), [(21, 20), (20, 21)])
def test_the_hook_catches_a_planted_over_read_or_over_write(read, written):
    source, target = torch.zeros(40).split(20)  # neighbours, so the stray access hits valid memory
    interpreter.launch(copy_kernel, (1,), source, target, 20, 20)
    with pytest.raises(Exception, match="out of bounds"):
        interpreter.launch(copy_kernel, (1,), source, target, read, written)


def far_apart(tensor):
    """The same rows, 2^30 elements apart in memory that is never touched."""
    return torch.empty_strided(tensor.shape, (2**30, 1), dtype=tensor.dtype).copy_(tensor)


def test_offsets_past_2_to_the_31():
    x, weight, ops = torch.randn(3, 64).to(FP8), torch.randn(3, 64).to(FP8), TritonBackend(CPU)
    with pytest.raises(Exception, match="out of bounds"):
        interpreter.launch(narrow_offset_kernel, (3,), far_apart(x), torch.zeros(1).to(FP8), 2**30)
    expected, one = x.float() @ weight.float().T, torch.ones(3, 1)
    assert_tight(scaled_mm(far_apart(x), weight, one, one, backend="triton"), expected)
    assert_tight(
        ops.scaled_mm(Activations(x, one), Weight(far_apart(weight)[None], one[None], None, 1, 3, 64, 0)), expected
    )
    assert torch.equal(ops.quantize(far_apart(x.half()), Quantizer(scale=one[0])).values.float(), x.float())

    spec, blocks = Attention(1, 1, 64, 0.1), 2**31 // (PAGE * 64) + 1
    keys = torch.empty(blocks, 1, PAGE, 64, dtype=FP8)
    qkv = torch.randn(1, 192).to(FP8).float()
    qkv[:, 64:128] = qkv[:, 128:]  # so that one tensor can be both halves of the cache
    batch, _ = make_batch([Chunk([0], 0, [blocks - 1], 1)], 0, CPU)
    ops.rope_and_cache(qkv, spec, KVCache(keys, keys), batch)
    assert_tight(ops.attention(qkv, spec, KVCache(keys, keys), batch), qkv[:, 128:])


def test_an_interpreter_that_cannot_be_mended_is_refused(monkeypatch):
    monkeypatch.setattr(interpreter, "_convert", triton.runtime.interpreter._convert_float)
    with pytest.raises(ValueError, match="cannot be made to compute FP8"):
        interpreter.self_test.__wrapped__()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_tiny_models_generate_through_the_kernels(tiny, quantized, family):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    outputs = [
        LLM(quantized(tiny(family)), backend=name, weight_only=True, dtype="float32").generate(
            [TOKENS[:18], [5]], params
        )
        for name in ("triton", "cpu")
    ]
    assert_tight(
        *(
            torch.tensor([[each.logprob for each in result.outputs[0].logprobs] for result in results])
            for results in outputs
        )
    )
    (result,) = LLM(quantized(tiny(family), "static", kv_cache=True), backend="triton", dtype="bfloat16").generate(
        TOKENS[:5], params
    )
    assert len(result.outputs[0].token_ids) == 4


def test_fnuz_conversion_on_all_256_codes():
    codes = torch.arange(256, dtype=torch.uint8)
    finite = codes[codes & 0x7F != 0x7F].view(FP8)
    assert torch.equal(to_fnuz(finite).float() * 2, finite.float())
    assert to_fnuz(codes[0x80:0x81].view(FP8)).view(torch.uint8).tolist() == [0]
    for nan in (0x7F, 0xFF):
        with pytest.raises(ValueError, match="NaN"):
            to_fnuz(codes[nan : nan + 1].view(FP8))


def served_as(monkeypatch, target):
    monkeypatch.setattr(
        loading, "create_backend", lambda _, device, dtype, narrow: TritonBackend(device, dtype, Target(target))
    )


def test_fnuz_with_row_scales_static_activations_and_an_fp8_cache(tiny, quantized, monkeypatch, tmp_path):
    pytest.importorskip("triton", "3.7", reason="older interpreters have no e4m3fnuz")
    (tmp_path / "recipe.yaml").write_text("weights: channel\nactivations: static\nkv_cache: true")
    out = quantized(tiny(), tmp_path / "recipe.yaml")
    expected = served_logits(out, TOKENS[:9], backend="triton")
    served_as(monkeypatch, "gfx942")
    on_mi300 = runner_for(out)
    assert weights_of(on_mi300)[0].data.dtype == on_mi300.caches.paged[0].keys.dtype == torch.float8_e4m3fnuz
    assert torch.equal(window_logits(on_mi300, TOKENS[:9]), expected)  # halving and doubling are exact


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0)])
def test_below_sm_89_weight_only_is_chosen_and_announced(tiny, quantized, monkeypatch, caplog, capability, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    served_as(monkeypatch, Target.of(CPU).name)
    logits, exact = (
        served_logits(quantized(tiny()), TOKENS[:9]),
        transformers_logits(dequantized(quantized(tiny()), tmp_path), TOKENS[:9]),
    )
    apart = distance(logits, exact)
    assert ("no FP8 arithmetic" in caplog.text) == (capability < (8, 9))
    assert apart < 2e-5 if capability < (8, 9) else 0.06 < apart < 0.095


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.to.dtype and result is args[0]:  # inference mode shows one that does nothing
            return result
        self.calls.append((function.__name__.split(".")[0], result.nbytes if isinstance(result, torch.Tensor) else 0))
        return result


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("rows", [1, 8, 64])
def test_a_decode_step_reads_nothing_on_the_host_and_copies_no_weight(tiny, quantized, family, rows, monkeypatch):
    """Between launches are only allocations and routers, so nothing can synchronise or stop a capture."""
    served = runner_for(quantized(tiny(family, hidden_size=256, intermediate_size=1001)), backend="triton")
    batch, _ = make_batch([Chunk([1], 0, [row], 1) for row in range(rows)], 0, CPU)
    launches = Counter()
    monkeypatch.setattr(served.ops, "launch", lambda kernel, *_, **__: launches.update([kernel.__name__]))
    for method in ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__index__"):
        monkeypatch.setattr(torch.Tensor, method, lambda *_: pytest.fail("a tensor was read on the host"))
    with Recorder() as recorder:
        served.model.forward(batch, served.caches)
    monkeypatch.undo()
    routers = 2 * (family == "mixtral")
    allocation = {"empty", "new_empty", "slice", "select", "alias"}
    assert [name for name, _ in recorder.calls if name not in allocation] == ["mm"] * routers
    assert max(size for _, size in recorder.calls) <= rows * 2 * 2002 * 4  # the widest activation
    gemms = 2 * 4 + routers + 1
    assert launches["scaled_mm_kernel"] == gemms - routers
    assert launches["add_norm_kernel"] + launches["activate_kernel"] == gemms  # one quantization each, mostly fused


@pytest.mark.parametrize(
    ("family", "dtype", "cached"), [("llama", "bfloat16", FP8), ("mixtral", "float32", torch.bfloat16)], ids=str
)
def test_the_start_up_check_passes_right_kernels(tiny, quantized, family, dtype, cached):
    folder = quantized(tiny(family))
    served = runner_for(folder, backend="triton", dtype=dtype)
    assert check_kernels(served.model, open_checkpoint(folder).inventory, cached, 4, 6, 2) == []


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_the_start_up_check_names_a_bad_kernel_and_falls_back(tiny, quantized, monkeypatch, caplog, fault):
    attention = TritonBackend.attention
    bad = {
        "wrong": lambda ops, qkv, spec, *rest: attention(ops, qkv, replace(spec, scale=spec.scale * 1.05), *rest),
        "raises": None,
    }
    monkeypatch.setattr(backend.TritonBackend, "attention", bad[fault] or (lambda *_: 1 / 0))
    folder = quantized(tiny())
    served = runner_for(folder, backend="triton", weight_only=True)
    assert check_kernels(served.model, open_checkpoint(folder).inventory, served.cache_dtype, 4, 6, 2) == ["attention"]
    assert "THE KERNEL attention FAILED" in caplog.text
    assert_tight(window_logits(served, TOKENS[:9]), served_logits(quantized(tiny()), TOKENS[:9], weight_only=True))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("tokens", "sequences"), [(16, 2), (65, 40), (1100, 256)])
def test_the_start_up_check_compiles_what_steps_launch_and_no_more(
    tiny, quantized, monkeypatch, family, tokens, sequences
):
    compiler, variants = make_backend(GPUTarget("cuda", 90, 32)), set()

    @cache
    def binder(kernel):
        return create_function_from_signature(kernel.signature, kernel.params, compiler)

    def launch(kernel, _grid, *args, **options):
        _, specialisation, rest = binder(kernel)(*args, **options)  # Triton's own key for a compiled kernel
        variants.add((kernel.__name__, str(specialisation), str(rest)))

    folder = quantized(tiny(family))
    served = runner_for(folder, backend="triton", dtype="bfloat16")
    monkeypatch.setattr(served.ops, "launch", launch)
    monkeypatch.setattr(verify, "verifying", lambda _: contextlib.nullcontext([]))
    check_kernels(served.model, open_checkpoint(folder).inventory, False, 256, tokens, sequences)
    checked = {each for each in variants if each[0] not in ("penalise_kernel", "cutoff_kernel")}
    variants.clear()
    for count in {min(2**power + extra, tokens) for power in range(11) for extra in (0, 1)} | {tokens}:
        prompt = Chunk([0] * count, 0, [0] * 70, min(count, sequences + SCORED_ROWS))
        for chunks in ([prompt], [prompt._replace(logits=1)], [Chunk([0], 5, [0], 1)] * min(count, sequences)):
            batch, wanted = make_batch(chunks, 0, CPU)
            served.model.forward(batch, served.caches, wanted)
    assert variants == checked


@pytest.mark.parametrize("factor", [1, 2])
def test_a_gemm_that_is_given_its_output_is_checked_too(monkeypatch, factor):
    """As a float32 model's are in transformers' forward. The kernel must not overwrite what it is compared with."""
    kernel = TritonBackend.scaled_mm
    monkeypatch.setattr(TritonBackend, "scaled_mm", lambda *args, **kwargs: kernel(*args, **kwargs).mul_(factor))
    ops, x, matrix, out = TritonBackend(DEVICE), torch.randn(3, 32), torch.randn(1, 16, 32), torch.empty(3, 16)
    with verify.verifying(ops) as retired:
        ops.scaled_mm(Activations(x), ops.pack(matrix, torch.ones(1, 16, 1)), out=out)
    assert retired == ([] if factor == 1 else ["scaled_mm"])
    assert_tight(out, x @ matrix[0].T)


def test_as_reference_launches_nothing_and_leaves_a_retired_kernel_retired(monkeypatch):
    ops, x, matrix = TritonBackend(DEVICE), torch.randn(3, 20, device=DEVICE), torch.randn(1, 16, 20, device=DEVICE)
    weight, launches, launch = ops.pack(matrix, torch.ones(1, 16, 1)), [], ops.launch
    monkeypatch.setattr(TritonBackend, "activate", lambda *args: 1 / 0)
    monkeypatch.setattr(ops, "launch", lambda *args, **options: (launches.append(args), launch(*args, **options)))

    def count_launches():
        launches.clear()
        assert_tight(ops.scaled_mm(ops.activate(x, "relu", False, None), weight), x.relu() @ matrix[0].T)
        return len(launches)

    with verify.verifying(ops) as retired:
        with ops.as_reference():
            assert count_launches() == 0 and retired == []
        assert count_launches() == 1 and retired == ["activate"]
    with ops.as_reference():
        assert count_launches() == 0
    assert count_launches() == 1
