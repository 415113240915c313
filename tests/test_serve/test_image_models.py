"""Images through the language model, by value, in each way that a model can run. The census has every type."""

import contextlib
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from census import weights_in_transformers
from census_engine import SAMPLED, TOLERANCE, exact_llm
from census_images import picture, save_image_model
from census_serving import assert_rows_close
from census_sight import (
    PICTURES,
    PROMPT,
    assert_sees,
    image_runner,
    plain_inputs,
    plain_logits,
    prompt_with,
    stepped_logits,
)
from census_towers import TOWERS
from fp8_format.files.source import open_source
from fp8_format.models.processor import Processor
from models import DEVICE
from quantize import quantize
from serve.model import model as model_module
from serve.model.calls import Calls
from serve.model.images import encoder
from serve.model.images.encoded import EncodedImage
from serve.runtime import model_runner

pytestmark = pytest.mark.slow
TEXT_ONLY = dict.fromkeys(range(256, 512), -100)  # transformers would want pixels for a placeholder in the answer


def quantized_in(folder, kind, **overrides):
    return quantize(save_image_model(folder / "source", kind, **overrides), folder / "out")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda kind: quantized_in(tmp_path_factory.mktemp(kind), kind))


def started(out, **settings):
    return contextlib.closing(image_runner(out, **settings))


def refusal(out, **settings):
    with started(out, **settings) as runner:
        assert runner.model.encoder is None and runner.model.spec.images is None
        return runner.model.spec.no_images


def no_inner_rows(monkeypatch):
    place = Calls.place
    monkeypatch.setattr(Calls, "place", lambda calls, x, level, batch: x if level else place(calls, x, level, batch))


def no_two_way_attention(monkeypatch):
    with_images = model_module.Model.with_images

    def causal(model, batch, images):
        return with_images(model, batch, images._replace(horizons=images.horizons[:0]))

    monkeypatch.setattr(model_module.Model, "with_images", causal)


def text_positions(monkeypatch):
    with_images = model_module.Model.with_images

    def on_one_axis(model, batch, images):
        places = batch.positions.repeat(3).numpy()[: len(images.places)]
        return with_images(model, batch, images._replace(places=places))

    monkeypatch.setattr(model_module.Model, "with_images", on_one_axis)


def no_shift(monkeypatch):
    monkeypatch.setattr(EncodedImage, "shift", 0)


FAULTS = [
    ("qwen3_vl", no_inner_rows),
    ("gemma3", no_two_way_attention),
    ("qwen3_vl", text_positions),
    ("qwen3_5", text_positions),
    ("qwen3_vl", no_shift),
]


@pytest.mark.parametrize(("kind", "plant"), FAULTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_start_up_proof_catches_a_planted_fault(seeing, monkeypatch, kind, plant, dtype):
    settings = {"backend": "reference", "dtype": dtype, "model_impl": "transformers"}
    with started(seeing(kind), **settings) as runner:
        assert not runner.model.spec.no_images
    plant(monkeypatch)
    reason = refusal(seeing(kind), **settings)
    assert "from the plain forward's" in reason or "positions depend" in reason


@pytest.mark.parametrize(("kind", "plant"), FAULTS)
def test_the_censuss_comparison_catches_a_planted_fault(seeing, monkeypatch, kind, plant):
    with started(seeing(kind), model_impl="transformers") as runner:
        assert_sees(runner, seeing(kind))
        plant(monkeypatch)
        with pytest.raises(AssertionError, match="norm"):
            assert_sees(runner, seeing(kind))


def test_a_model_whose_positions_depend_on_an_images_index_is_refused(seeing, monkeypatch):
    from transformers import Qwen3VLModel

    def numbering(model, *args, mm_token_type_ids, **kwargs):
        positions, deltas = get_rope_index(model, *args, mm_token_type_ids=mm_token_type_ids, **kwargs)
        index = (mm_token_type_ids.diff(prepend=mm_token_type_ids[:, :1]) > 0).cumsum(dim=1) - 1
        positions[0] += index * mm_token_type_ids
        return positions, deltas

    out, get_rope_index = seeing("qwen3_vl"), Qwen3VLModel.get_rope_index
    monkeypatch.setattr(Qwen3VLModel, "get_rope_index", numbering)
    assert refusal(out) == "an image's positions depend on the rest of the prompt"


def test_a_model_whose_rows_depend_on_an_images_index_is_refused(seeing, monkeypatch):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector as Projector

    def numbering(projector, patches):
        return forward(projector, patches) + torch.arange(len(patches))[:, None, None]

    out, forward = seeing("gemma3"), Projector.forward
    monkeypatch.setattr(Projector, "forward", numbering)
    assert refusal(out) == "an image's rows depend on the rest of the prompt"


def test_a_model_that_adds_its_rows_to_the_embeddings_is_refused(seeing, monkeypatch):
    from transformers import Idefics3Model

    def adding(model, input_ids, inputs_embeds, **kwargs):
        blank = torch.zeros_like(inputs_embeds)
        return inputs_embeds + merge(model, input_ids=input_ids, inputs_embeds=blank, **kwargs)

    out, merge = seeing("idefics3"), Idefics3Model.inputs_merger
    monkeypatch.setattr(Idefics3Model, "inputs_merger", adding)
    assert refusal(out) == "its tower's rows do not simply take the place of tokens"


def test_a_model_whose_text_is_seen_both_ways_is_refused(seeing, monkeypatch):
    from transformers.models.gemma3 import modeling_gemma3

    monkeypatch.setattr(modeling_gemma3, "get_block_sequence_ids_for_mask", lambda types, **_: types.cummax(1)[0] - 1)
    assert refusal(seeing("gemma3")) == "it attends both ways beyond one image"


def test_a_model_whose_images_are_seen_beyond_its_window_is_refused(seeing, monkeypatch):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3TextModel

    def unbounded(model, *args, attention_mask=None, **kwargs):
        if isinstance(attention_mask, dict) and attention_mask["full_attention"] is not None:
            attention_mask = dict.fromkeys(attention_mask, attention_mask["full_attention"])
        return forward(model, *args, attention_mask=attention_mask, **kwargs)

    out, forward = seeing("gemma3"), Gemma3TextModel.forward
    monkeypatch.setattr(Gemma3TextModel, "forward", unbounded)
    assert "beyond the model's sliding window" in refusal(out)


def test_a_model_with_other_experts_for_images_is_refused(seeing):
    assert "from the plain forward's" in refusal(seeing("ernie4_5_vl_moe"))


def test_a_model_with_several_axes_and_other_angles_for_a_long_context_is_refused(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 128}
    rope = TOWERS["qwen3_vl"].text["rope_parameters"] | factors | {"rope_type": "longrope", "factor": 2.0}
    assert "changes with a sequence's length" in refusal(quantized_in(tmp_path, "qwen3_vl", rope_parameters=rope))


@pytest.mark.parametrize(("lost", "used"), [("vision_tower", True), ("1.mlp.fc2.bias", True), (".head.", False)])
def test_a_checkpoint_that_lacks_a_weight_which_its_tower_uses_refuses_images(tmp_path, lost, used):
    file = save_image_model(tmp_path / "source", "gemma3") / "model.safetensors"
    tensors = load_file(file)
    assert any(lost in name for name in tensors)
    save_file({name: tensor for name, tensor in tensors.items() if lost not in name}, file, {"format": "pt"})
    with started(quantize(file.parent, tmp_path / "out")) as runner:
        reason = runner.model.spec.no_images
    assert reason.startswith("the checkpoint lacks") and lost in reason if used else not reason


def test_company_is_checked_in_the_chat_templates_own_words(seeing):
    prompt = Processor(open_source(str(seeing("qwen3_vl")))).sample_prompt()
    assert prompt == "<s>[user]{0}two{0}\n".format(TOWERS["qwen3_vl"].written)


def test_the_check_of_company_runs_none_of_the_towers_layers(seeing, monkeypatch):
    from transformers.models.siglip.modeling_siglip import SiglipMLP

    def counting(*args):
        monkeypatch.setattr(SiglipMLP, "forward", lambda mlp, x: ran.append(x.shape[1]) or x)
        check_company(*args)
        monkeypatch.undo()

    out, check_company, ran = seeing("gemma3"), encoder.check_company, []
    monkeypatch.setattr(encoder, "check_company", counting)
    with started(out) as runner:
        assert_sees(runner, out)
    assert ran == [1] * 3  # the pooling head's, once in each look


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_two_ranks_see_the_same(seeing, kind):
    with started(seeing(kind), tensor_parallel_size=2) as runner:
        assert_sees(runner, seeing(kind))


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_vl", "qwen3_5_moe"])
def test_bfloat16_is_not_refused_and_is_about_as_near_as_transformers_own(seeing, kind):
    out = seeing(kind)
    with started(out, backend="reference", dtype="bfloat16") as runner:
        assert not runner.model.spec.no_images
        seen, _, _ = stepped_logits(runner, *prompt_with(runner.model.encoder, kind))
    model, inputs = weights_in_transformers(out), plain_inputs(out)
    expected = plain_logits(model, inputs)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    rounded = plain_logits(model, inputs | {"pixel_values": inputs["pixel_values"].bfloat16()})
    ours, theirs = ((logits - expected).norm(dim=1).median() for logits in (seen, rounded))
    assert ours < 2 * theirs  # the median token, since rounding may flip a routing choice


def answer(llm, out, kind, pictures, prompt):
    """Checks it by value. Returns the tokens of its prompt that were reused, and its images."""
    engine = llm._engine
    tokens, images = prompt_with(engine.runner.model.encoder, kind, pictures, prompt)
    (generation,) = llm._frontend.generations(tokens, replace(SAMPLED, max_tokens=6, logit_bias=TEXT_ONLY))
    generation.images = images
    engine.add(generation)
    scores = []
    while engine.busy:
        for update in engine.step():
            assert not update.error
            scores.append(update.logprobs)
    drawn = generation.tokens[len(tokens) :]
    logits = plain_logits(weights_in_transformers(out), plain_inputs(out, pictures, prompt), drawn[:-1])
    for scored, row in zip(scores, logits[len(tokens) - 1 :].log_softmax(dim=1), strict=True):
        assert (torch.tensor([*scored.top.values()]) - row[[*scored.top]]).abs().max() < TOLERANCE
    return generation.cached_tokens, images


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_second_turn_goes_on_from_a_snapshot_or_a_prefix_after_its_images(seeing, kind, overlap):
    out = seeing(kind)
    llm = exact_llm(out, overlap, max_model_len=256)
    try:
        assert answer(llm, out, kind, PICTURES, PROMPT)[0] == 0
        reused, images = answer(llm, out, kind, PICTURES, PROMPT + " Then say why.")
        assert reused >= images[1].end
        reused, images = answer(llm, out, kind, [PICTURES[0], picture(*PICTURES[1].size, seed=9)], PROMPT)
        assert reused <= images[1].start
    finally:
        llm.close()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the simulated device needs a machine with no real one")
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # rows of padding
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_on_a_card_only_the_steps_with_images_are_not_replayed(seeing, monkeypatch, kind):
    from simulated_cuda import simulated_cuda

    out, prompt = seeing(kind), "{0} or {0} is the one that I want."
    expected = plain_logits(weights_in_transformers(out), plain_inputs(out, prompt=prompt))
    monkeypatch.setattr(model_runner, "check_kernels", lambda *_: [])  # it would refuse kernels that compute nothing
    with simulated_cuda() as gpu:
        gpu.compute = False  # start-up computes only padding
        with started(out, backend="triton", max_num_seqs=2, max_num_batched_tokens=32) as runner:
            gpu.compute = True
            assert not runner.model.spec.no_images
            tokens, images = prompt_with(runner.model.encoder, kind, prompt=prompt)
            steps, run = [], runner.run

            def counting(chunks):
                before = gpu.replays
                logits = run(chunks)
                steps.append(gpu.replays > before)
                return logits

            runner.run = counting
            seen, _, _ = stepped_logits(runner, tokens, images)
    assert_rows_close(seen, expected)
    assert not steps[0] and all(steps[-20:])
