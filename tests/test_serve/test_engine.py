"""Batching, chunking, preemption, prefix reuse and sampling, through the LLM class."""

import json
import math
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.generation import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fp8_format import Fp8KitError
from models import BOS, EOS, SMALL, TOKENS, assert_tight, transformers_logits
from quantize import quantize
from serve import LLM, SamplingParams
from serve.runtime import resources

GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
PROMPTS = [TOKENS[:length] for length in (40, 3, 37, 17)] + [TOKENS[::-1]]
BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, tokens, heads, head_dim, float32


def ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def drawn(llm, logits, generations):
    return llm._engine.sampler.draw(logits.to(llm._engine.runner.ops.device), generations).tokens.tolist()


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_greedy_output_is_the_same_however_it_is_scheduled(tiny, quantized, backend):
    def load(**settings):
        return LLM(quantized(tiny()), weight_only=True, backend=backend, dtype="float32", **settings)

    alone = [ids(load().generate(prompt, GREEDY))[0] for prompt in PROMPTS]
    batched, chunked, cramped = (
        load(),
        load(max_num_batched_tokens=7),
        load(kv_cache_memory_bytes=8 * BLOCK_BYTES, max_model_len=80),
    )
    for each in (batched, chunked, cramped):
        assert ids(each.generate(PROMPTS, GREEDY)) == alone
    assert cramped._engine.scheduler.preemptions > 0
    before = batched._engine.scheduler.reused_tokens
    assert ids(batched.generate(PROMPTS, GREEDY)) == alone
    assert batched._engine.scheduler.reused_tokens - before == 32 + 0 + 32 + 16 + 32
    assert cramped._engine.scheduler.cache.used == 0


def test_greedy_decoding_and_repetition_penalty_match_transformers(tiny, llm):
    model = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    for penalty in (1.0, 1.7):
        expected = model.generate(
            torch.tensor([TOKENS]), max_new_tokens=30, do_sample=False, eos_token_id=None, repetition_penalty=penalty
        )
        assert ids(llm.generate(TOKENS, replace(GREEDY, repetition_penalty=penalty))) == [expected[0, 40:].tolist()]


def test_a_seeded_request_repeats_in_any_company(llm):
    seeded = SamplingParams(seed=5, n=2, top_p=0.9, max_tokens=20, ignore_eos=True)
    first = ids(llm.generate(TOKENS, seeded))
    assert first[0] != first[1]
    assert (
        ids(llm.generate([TOKENS[:5], TOKENS, TOKENS[:9]], [SamplingParams(top_k=400), seeded, GREEDY]))[1:3] == first
    )
    assert ids(llm.generate(TOKENS, replace(seeded, seed=6))) != first


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"top_p": 0.97}, [TopPLogitsWarper(0.97)]),  # a nucleus beyond the first candidates
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"top_k": 20, "top_p": 0.6, "min_p": 0.05},
            [TopKLogitsWarper(20), TopPLogitsWarper(0.6), MinPLogitsWarper(0.05)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(llm, settings, warpers):
    logits = torch.randn(1, 512) * 1.5
    scores = logits / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(dim=1)[0]
    draws = 8000
    params = (SamplingParams(temperature=0.8, seed=seed, n=100, **settings) for seed in range(draws // 100))
    generations = [generation for each in params for generation in llm._frontend.generations([1], each)]
    counts = Counter(drawn(llm, logits.expand(draws, -1).contiguous(), generations))
    assert all(expected[token] > 0 for token in counts)
    for token, share in enumerate(expected.tolist()):
        assert abs(counts[token] - draws * share) <= 5 * math.sqrt(draws * share) + 2


def test_a_context_shorter_than_the_proofs_is_traced_too(tiny):
    llm = LLM(tiny(), max_model_len=4, model_impl="native", backend="cpu")
    assert ids(llm.generate([[5]], GREEDY)) == [ids(LLM(tiny(), backend="cpu").generate([[5]], GREEDY))[0][:3]]


@pytest.mark.parametrize("modes", [(True, True, False), (True, False, True), (False, True, False)], ids=str)
@pytest.mark.parametrize("kind", ["llama", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_inference_mode_changes_nothing(census, kind, modes):
    """Whether it is on as the model is made, at its first call, and at its second."""
    params = [replace(GREEDY, max_tokens=6, prompt_logprobs=1), SamplingParams(seed=1, top_p=0.9, presence_penalty=0.5)]
    made, *used = modes
    folder = census(kind)
    with torch.inference_mode(made):
        llm = LLM(folder)
    expected = LLM(folder).generate(PROMPTS[:2], params)
    for mode in used:
        with torch.inference_mode(mode):
            assert llm.generate(PROMPTS[:2], params) == expected


def test_bias_and_penalties_follow_openais_formula(llm):
    params = replace(GREEDY, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: 0.3})
    (generation,) = llm._frontend.generations([0, 0, 1], params)
    generation.tokens += [0, 0]  # the prompt does not count
    for first, expected in ((1.31, 0), (1.29, 2)):
        llm._engine.sampler.enter(generation)
        assert drawn(llm, torch.tensor([[first, 0.2, 0.0] + [-9] * 509]), [generation]) == [expected]


def test_penalties_count_each_generated_token_once_across_preemptions(tiny):
    params = replace(GREEDY, presence_penalty=0.1, frequency_penalty=0.2, repetition_penalty=1.05, logit_bias={9: 4})
    llm = LLM(tiny(), dtype="float32", kv_cache_memory_bytes=8 * BLOCK_BYTES, max_model_len=80)
    answers = ids(llm.generate(PROMPTS, params))
    assert llm._engine.scheduler.preemptions > 0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = transformers_logits(tiny(), prompt + answer)[len(prompt) - 1 : -1]
        for step, scores in enumerate(logits):
            seen, counts = list({*prompt, *answer[:step]}), torch.tensor(answer[:step]).long().bincount(minlength=512)
            scores[seen] *= 1.05 ** -scores[seen].sign()
            scores[9] += 4
            assert (scores - 0.1 * (counts > 0) - 0.2 * counts).argmax() == answer[step]
        assert 1 < answer.count(9) < 30


def test_logprobs_match_transformers_when_chunked_and_cached(tiny):
    llm = LLM(tiny(), max_num_batched_tokens=9, dtype="float32")
    for _ in range(2):
        (result,) = llm.generate(TOKENS, replace(GREEDY, max_tokens=3, logprobs=4, prompt_logprobs=4))
        tokens = TOKENS + result.outputs[0].token_ids
        expected = transformers_logits(tiny(), tokens).log_softmax(dim=1)[:-1]
        first, *scored = result.prompt_logprobs + result.outputs[0].logprobs
        assert first is None
        assert_tight(torch.tensor([each.logprob for each in scored]), expected[range(42), tokens[1:]])
        assert [list(each.top) for each in scored] == expected.topk(4).indices.tolist()


def test_stop_tokens_and_defaults_follow_the_models_files(tiny, llm, tmp_path):
    (greedy,) = ids(llm.generate(TOKENS, GREEDY))
    stop = next(token for token in greedy[2:] if token not in greedy[:2])
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, stop], "top_k": 1}))
    (output,) = LLM(folder).generate(TOKENS)[0].outputs
    assert (output.token_ids, output.finish_reason) == (greedy[: greedy.index(stop) + 1], "stop")


@pytest.mark.parametrize("recipe", ["dynamic", "static", "accurate"])
def test_torchs_default_dtype_changes_no_byte_and_no_logprob(tiny, tmp_path, recipe):
    source, results = tiny("granite", dtype=torch.float32), []
    for dtype in (torch.float32, torch.bfloat16):
        torch.set_default_dtype(dtype)
        try:
            out = quantize(source, tmp_path / str(dtype), recipe, **({} if recipe == "dynamic" else SMALL))
            answer = LLM(out).generate(TOKENS, replace(GREEDY, logprobs=0))
        finally:
            torch.set_default_dtype(torch.float32)
        results.append((next(out.glob("*.safetensors")).read_bytes(), answer))
    assert results[0] == results[1]


def test_one_bos_for_text_and_chat(llm):
    one = replace(GREEDY, max_tokens=1)
    results = [*llm.generate(["Hi", "<s>Hi"], one), *llm.chat([{"role": "user", "content": "Hi"}], one)]
    assert [(result.prompt_token_ids[0], result.prompt_token_ids.count(BOS)) for result in results] == [(BOS, 1)] * 3


def test_generation_ends_at_the_context(llm):
    (output,) = llm.generate([1] * 250, replace(GREEDY, max_tokens=None))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (6, "length")
    with pytest.raises(Fp8KitError, match="maximum context length is 256"):
        llm.generate([1] * 256)


def test_a_context_that_cannot_fit_is_explained(tiny, caplog):
    with pytest.raises(Fp8KitError, match="256 tokens needs 131,072 bytes of KV cache, and there is room for 48"):
        LLM(tiny(), kv_cache_memory_bytes=3 * BLOCK_BYTES, max_model_len=256, dtype="float32")
    assert LLM(tiny(), kv_cache_memory_bytes=3 * BLOCK_BYTES, dtype="float32")._frontend.max_length == 48
    assert "so that is the limit" in caplog.text
    with pytest.raises(Fp8KitError, match="beyond the model's context"):
        LLM(tiny(), max_model_len=257)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {"pod/memory.max": "300000", "pod/memory.current": "150000", "pod/memory.stat": "inactive_file 50000"}
            | {"pod/app/memory.max": "max", "pod/app/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"},
        ),
        (
            "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            {
                "memory/memory.limit_in_bytes": "300000",
                "memory/memory.usage_in_bytes": "100000",
                "memory/memory.stat": "",
            }
            | {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_containers_limits_size_the_cache_and_the_threads(tiny, tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n" * bool(text))
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    assert (resources.available_memory(), resources.usable_cpus()) == (200_000, 1)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert LLM(tiny(), backend="cpu", dtype="float32")._engine.runner.blocks == 100_000 // BLOCK_BYTES
    assert torch.get_num_threads() == 1
