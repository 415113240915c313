"""The screened head changes no token, and the CPU's 16-bit defaults move the logits only by their rounding."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import LlamaForCausalLM

from conftest import ROOT
from fp8_kernels.cpu.library import usable_isas
from models import (
    CHUNKED,
    TOKENS,
    assert_same_bits_in_any_batch,
    assert_tight,
    distance,
    runner_for,
    served_logits,
    weights_of,
)
from serve import LLM, SamplingParams
from serve.runtime.sequence import Chunk

WIDE = {"vocab_size": 6000}  # so that most panels of the head are left out
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
TOP_K = replace(GREEDY, temperature=1.5, top_k=8, top_p=0.9, seed=3)


@pytest.fixture(scope="module")
def llm(tiny, quantized):
    return LLM(
        quantized(tiny(**WIDE)),
        backend="cpu",
        kv_cache_memory_bytes=4 << 20,
        speculative_config={"method": "ngram", "num_speculative_tokens": 1},
    )


def answers(llm, params, monkeypatch):
    """The tokens, and the share of the logits that each step left out."""
    runner, left_out = llm._engine.runner, []
    run = runner.run

    def watched(chunks):
        logits = run(chunks)
        left_out.append(float(logits.isinf().float().mean()))
        return logits

    with monkeypatch.context() as patch:
        patch.setattr(runner, "run", watched)
        results = llm.generate([TOKENS[:9], TOKENS[3:20]], params, use_tqdm=False)
    return [result.outputs[0].token_ids for result in results], left_out


@pytest.mark.parametrize("params", [GREEDY, TOP_K, [GREEDY, TOP_K]])
def test_tokens_are_those_of_the_whole_head(llm, params, monkeypatch):
    listed = params if isinstance(params, list) else [params] * 2
    screened, left_out = answers(llm, listed, monkeypatch)
    whole, none_left_out = answers(llm, [replace(one, logprobs=0) for one in listed], monkeypatch)
    assert screened == whole
    assert min(left_out) > 0.5 and max(none_left_out) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1.0},
        {"temperature": 1.0, "top_k": 129},
        {"prompt_logprobs": 0},
        {"repetition_penalty": 1.2},
        {"presence_penalty": 0.5},
        {"logit_bias": {7: 5.0}},
        {"min_tokens": 3},
        {"structured_outputs": {"regex": "[a-z]{400}"}},
    ],
)
def test_one_request_that_any_logit_can_change_gets_them_all(llm, change, monkeypatch):
    (beside, _), left_out = answers(llm, [GREEDY, replace(GREEDY, **change)], monkeypatch)
    assert left_out[0] == 0
    assert beside == answers(llm, GREEDY, monkeypatch)[0][0]


def test_many_rows_with_top_k_read_the_whole_head_once(tiny):
    runner = runner_for(tiny(**WIDE), backend="cpu")

    def screened(rows, leading):
        return runner.run([Chunk(TOKENS[:rows], 0, [0, 1, 2], rows, leading=leading)]).isinf().any()

    assert screened(2, 20) and not screened(3, 20) and screened(40, 1)


@pytest.mark.parametrize("kind", ["granite", "gemma2", "cohere", "phi"])  # a divisor, a soft cap, a factor and a bias
def test_what_follows_the_head_keeps_the_highest_logits(census, kind):
    runner = runner_for(census(kind, **WIDE), backend="cpu")
    chunk = Chunk(TOKENS[:9], 0, list(range(runner.groups)), 9)
    whole = runner.run([chunk]).clone()
    screened = runner.run([chunk._replace(leading=3)])
    assert all(map(torch.equal, screened.topk(3), whole.topk(3)))
    assert (screened != whole).float().mean() > 0.5


@pytest.mark.parametrize("reorder", [lambda logits: logits * -2.0, lambda logits: logits + torch.arange(512.0)])
def test_a_model_that_reorders_its_logits_is_not_screened(tiny, monkeypatch, reorder):
    forward = LlamaForCausalLM.forward

    @functools.wraps(forward)
    def reordering(*args, **kwargs):
        result = forward(*args, **kwargs)
        result.logits = reorder(result.logits)
        return result

    assert weights_of(runner_for(tiny(), backend="cpu"))[-1].screen
    monkeypatch.setattr(LlamaForCausalLM, "forward", reordering)
    assert not weights_of(runner_for(tiny(), backend="cpu"))[-1].screen


@pytest.mark.parametrize("isa", usable_isas())
def test_the_defaults_round_the_cache_and_unquantized_rows_to_16_bits(tiny, quantized, isa, monkeypatch):
    monkeypatch.setenv("FP8KIT_CPU_ISA", isa)
    out, options = quantized(tiny()), {"backend": "cpu", "weight_only": True}
    runner = runner_for(out, dtype="auto", **options)
    assert runner.model.spec.traced and runner.cache_dtype == torch.float16
    exact = served_logits(out, **options)
    from_cache = distance(served_logits(out, kv_cache_dtype="float16", **options), exact)
    from_rows = distance(served_logits(out, dtype="auto", kv_cache_dtype="float32", **options), exact)
    from_fp8 = distance(served_logits(out, backend="cpu"), exact)
    assert 0 < from_cache < from_fp8 / 64  # float16 has 7 more bits, and bfloat16 4
    assert from_fp8 / 32 < from_rows < from_fp8 / 8 if isa in ("avx512", "amx") else from_rows == 0


@pytest.mark.parametrize("factor", [2.0**18, 2.0**-24])
def test_values_that_float16_would_clip_or_lose_are_cached_in_float32(tiny, tmp_path, factor, caplog):
    model = LlamaForCausalLM.from_pretrained(tiny())
    attention = model.model.layers[-1].self_attn
    for parameter in attention.v_proj.parameters():
        parameter.data *= factor
    attention.o_proj.weight.data /= factor
    shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(tmp_path / "model")
    expected = served_logits(tiny(), backend="cpu")
    assert_tight(served_logits(tmp_path / "model", backend="cpu", dtype="auto"), expected)
    assert "too large or small for float16" in caplog.text
    assert distance(served_logits(tmp_path / "model", backend="cpu", kv_cache_dtype="float16"), expected) > 0.01


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text"])
@pytest.mark.parametrize("isa", [isa for isa in usable_isas() if isa in ("avx2", usable_isas()[-1])])
def test_a_hybrid_and_a_windowed_model_give_the_same_bits_in_any_batch(census, quantized, kind, isa, monkeypatch):
    monkeypatch.setenv("FP8KIT_CPU_ISA", isa)
    assert_same_bits_in_any_batch(LLM(quantized(census(kind)), **CHUNKED))


def test_the_start_up_line_offers_weight_only_with_the_figures_of_the_docs(llm, tiny, quantized):
    line, docs = llm._engine.description, (ROOT / "docs/benchmarks.md").read_text()
    figures = [word.strip(",") for word in line.split() if word.startswith("0.0")]
    assert "--weight-only" in line and len(figures) == 2
    assert f"| `accurate`, served `--weight-only` | {figures[0]};" in docs and f"| `accurate` | {figures[1]};" in docs
    spared = LLM(quantized(tiny(**WIDE)), backend="cpu", weight_only=True, kv_cache_memory_bytes=4 << 20)
    assert "--weight-only" not in spared._engine.description
