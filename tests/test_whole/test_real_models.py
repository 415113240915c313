"""Downloaded models. held_out.txt is model-written, and shares nothing with the calibration corpus."""

import math
from functools import cache

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoProcessor

from census import load_plain
from conftest import ROOT, download
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from fp8_kernels.backends import create_backend
from models import (
    CHUNKED,
    FP8,
    GRANITE,
    OLMO2,
    SMOLLM2,
    SMOLVLM,
    assert_same_bits_in_any_batch,
    assert_tight,
    runner_for,
    served_logits,
    tensors_of,
    transformers_logits,
)
from quantize.inputs.data.reader import Reader
from quantize.quality.distance import summarise, window_sums
from quantize.quality.evaluate import read_windows
from serve import LLM, SamplingParams
from serve.model.calls import Calls
from serve.model.model import ModelPlan
from serve.model.split import Split
from serve.tools.windows import window_logits

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@cache
@torch.no_grad()
def original(model):
    source = open_source(download(model))
    (window,) = read_windows(
        Reader("text", str(ROOT / "tests/support/held_out.txt"), verbatim=True), Tokenizer(source), 1, 512
    )
    return window, transformers_logits(source.folder, window)


def measure(model, logits):
    window, reference = original(model)
    return summarise(window_sums(logits, reference, window), [window])


@cache
def served(model, out, **settings):
    runner = runner_for(out, max_model_len=512, kv_cache_memory_bytes=256 << 20, **settings)
    return measure(model, window_logits(runner, original(model)[0]))


@pytest.fixture
def smollm2(quantized):
    few = {"samples": 16, "max_length": 256}
    return lambda recipe: quantized(download(SMOLLM2), recipe, **({} if recipe == "dynamic" else few))


def test_smollm2_splits_digits_as_its_tokenizer_file_does():
    text = "Steps:\n\n1. Mix\n\n2. Bake\n\n3. Cool\n\nsizes = [\n    10,\n    20,\n]"
    assert len(Tokenizer(open_source(download(SMOLLM2))).encode(text)) == 29  # AutoTokenizer gives 34


def test_it_answers_sensibly(smollm2):
    (answer,) = LLM(smollm2("dynamic")).chat(QUESTION, SamplingParams(temperature=0, max_tokens=20))
    assert "Paris" in answer.outputs[0].text


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "most"), [("dynamic", 0.022), ("static", 0.028)])
def test_kl_with_all_210_projections_in_fp8(smollm2, recipe, most):
    out = smollm2(recipe)
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(out).values()) == 210
    assert not open_checkpoint(out).warnings
    assert served(SMOLLM2, out, weight_only=True)["kl"] * 1.2 < served(SMOLLM2, out)["kl"] < most


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dynamic", "static"])
@torch.no_grad()
def test_an_independent_reader_agrees(smollm2, recipe):
    model, info = AutoModelForCausalLM.from_pretrained(smollm2(recipe), dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    result = measure(SMOLLM2, model(torch.tensor([original(SMOLLM2)[0]])).logits[0])
    assert 0 < abs(math.log(result["perplexity"] / result["reference_perplexity"])) < math.log(1.03)


@pytest.mark.slow
def test_granite_chats_with_its_experts_in_fp8(quantized):
    out = quantized(download(GRANITE))
    assert 1.35e9 < sum(path.stat().st_size for path in out.glob("*.safetensors")) < 1.45e9
    (answer,) = LLM(out).chat(QUESTION, SamplingParams(temperature=0, max_tokens=20))
    assert "Paris" in answer.outputs[0].text
    assert served(GRANITE, out)["kl"] < 0.019


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dynamic", "static"])
@torch.no_grad()
def test_olmo2_keeps_its_perplexity_in_transformers(quantized, recipe):
    out = quantized(download(OLMO2), recipe, **({} if recipe == "dynamic" else {"samples": 16, "max_length": 256}))
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(out).values()) == 16 * 7
    model, info = load_plain(out)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    result = measure(OLMO2, model(torch.tensor([original(OLMO2)[0]])).logits[0])
    print(recipe, result)
    assert 0 < abs(math.log(result["perplexity"] / result["reference_perplexity"])) < math.log(1.03)


@pytest.mark.slow
def test_smolvlm_still_describes_a_picture_in_transformers(quantized):
    out, picture = quantized(download(SMOLVLM)), Image.new("RGB", (256, 256), "white")
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(out).values()) == 30 * 7
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), fill="red")
    processor = AutoProcessor.from_pretrained(out, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What is the shape, and what is its colour?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    tokens = load_plain(out)[0].generate(**inputs, max_new_tokens=24, do_sample=False)
    answer = processor.decode(tokens[0, inputs["input_ids"].shape[1] :]).lower()
    assert "red" in answer and ("circle" in answer or "round" in answer), answer


@pytest.mark.slow
@pytest.mark.parametrize("model", [OLMO2, SMOLVLM])
def test_it_chats_through_transformers_forward(quantized, model):
    llm = LLM(quantized(download(model)))
    (answer,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=60))
    assert llm._engine.spec.packed
    assert "Paris" in answer.outputs[0].text and answer.outputs[0].finish_reason == "stop", answer


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM2, "ibm-granite/granite-4.0-350m", OLMO2, GRANITE])
def test_real_models_give_the_same_bits_in_any_batch(quantized, model):
    assert_same_bits_in_any_batch(LLM(quantized(download(model)), **CHUNKED))


@pytest.mark.slow
def test_both_implementations_give_smollm2_the_same_logits(smollm2):
    options = {"weight_only": True, "max_model_len": 128}
    native, generic = (
        served_logits(smollm2("dynamic"), original(SMOLLM2)[0][:128], model_impl=each, **options)
        for each in ("native", "transformers")
    )
    assert_tight(generic, native, 1e-4)


@pytest.mark.slow
def test_gpt2_keeps_its_perplexity(quantized):
    out = quantized(download("openai-community/gpt2"))
    assert sum(tensor.dtype == FP8 for tensor in tensors_of(out).values()) == 48
    result = served("openai-community/gpt2", out)
    assert result["perplexity"] == pytest.approx(result["reference_perplexity"], rel=0.03)


@pytest.mark.slow
def test_the_accurate_recipe_is_the_most_accurate(smollm2):
    assert served(SMOLLM2, smollm2("accurate"))["kl"] < min(0.85 * served(SMOLLM2, smollm2("dynamic"))["kl"], 0.015)


@pytest.mark.slow
def test_keeping_the_worst_groups_in_16_bits_pays(smollm2, quantized):
    kept = quantized(download(SMOLLM2), keep_worst=8, samples=16, max_length=256)
    assert served(SMOLLM2, kept)["kl"] < 0.8 * served(SMOLLM2, smollm2("dynamic"))["kl"]


def weight_bytes(checkpoint, rank, size):
    ops, split, weights = create_backend("reference", torch.device("cpu")), Split(rank, size), []
    pack = ops.pack
    ops.pack = lambda *args: weights.append(pack(*args)) or weights[-1]
    with torch.no_grad():
        for linear in ModelPlan(checkpoint, Calls(ops, split), 16, weight_only=False, swaps=True).linears:
            linear.load(split)
    return sum(each.data.nbytes + each.scale.nbytes for each in weights)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "size"), [(SMOLLM2, 3), (GRANITE, 2)])
def test_a_split_model_keeps_its_accuracy_in_its_share_of_the_memory(quantized, model, size):
    out = quantized(download(model))
    whole, split = (served(model, out, tensor_parallel_size=each, backend="cpu")["kl"] for each in (1, size))
    checkpoint = open_checkpoint(out)
    share = max(weight_bytes(checkpoint, rank, size) for rank in range(size)) / weight_bytes(checkpoint, 0, 1)
    print(f"{model}: KL {whole:.4f} whole and {split:.4f} split; the largest rank holds {share:.1%} of the weights")
    assert split < 1.15 * whole and share < 1.02 / size
