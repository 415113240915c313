"""Tensors in each form that transformers' savers write, and with the heads that trainers add."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from models import (
    FAMILIES,
    assert_tight,
    config_of,
    dequantized,
    randomise,
    rewrite,
    save_tokenizer,
    served_logits,
    tensors_of,
    tiny_config,
    transformers_logits,
)

QUICK = ("mixtral", "granitemoe")
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    "family", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]
)
def test_transformers_own_names_give_the_same_checkpoint(tiny, quantized, family, tmp_path):
    source = saved(AutoModelForCausalLM.from_pretrained(tiny(family)), tmp_path / "in", save_original_format=False)
    assert torch.equal(served_logits(source), served_logits(tiny(family)))
    ours, usual = (quantized(each, "static") for each in (source, tiny(family)))
    assert tensors_of(ours).keys() == tensors_of(usual).keys()
    assert torch.equal(served_logits(ours), served_logits(usual))
    if "moe" in family or family == "mixtral":
        ours, usual = (quantized(each, ignore=["experts"]) for each in (source, tiny(family)))
        assert tensors_of(ours).keys() == tensors_of(usual).keys()
        assert_tight(served_logits(ours, weight_only=True), transformers_logits(dequantized(ours, tmp_path / "plain")))


@pytest.mark.slow
@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_base_model_with_a_tied_head(tiny, quantized, family, original, tmp_path):
    whole = tiny(family, tie_word_embeddings=True)
    source = saved(AutoModelForCausalLM.from_pretrained(whole).base_model, tmp_path, save_original_format=original)
    assert torch.equal(served_logits(source), served_logits(whole))
    assert torch.equal(served_logits(quantized(source, "static")), served_logits(quantized(whole, "static")))


@pytest.mark.slow
@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize(("base", "tied"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(("wrapper", "text"), [("llava", "llama"), ("llava", "mixtral"), ("mistral3", "mistral")])
def test_a_wrapper_in_each_form(quantized, wrapper, text, base, tied, original, tmp_path):
    tower = {"model_type": "pixtral" if wrapper == "mistral3" else "clip_vision_model", "image_size": 28} | VISION
    config = AutoConfig.for_model(
        wrapper, text_config=tiny_config(text).to_dict(), vision_config=tower, tie_word_embeddings=tied
    )
    model = randomise(AutoModelForImageTextToText.from_config(config, experts_implementation="eager")).eval()
    source = saved(model.base_model if base else model, tmp_path, save_original_format=original)
    with torch.no_grad():
        assert_tight(served_logits(source, [1, 2, 3]), model(torch.tensor([[1, 2, 3]])).logits[0])
    assert open_checkpoint(quantized(source)).quant


def test_a_tied_head_that_differs_from_the_embedding_is_used(tiny, tmp_path):
    folder = rewrite(tiny(), tmp_path, config=config_of(tiny()) | {"tie_word_embeddings": True})
    assert_tight(served_logits(folder), transformers_logits(folder))


@pytest.mark.parametrize("head", ["v_head.summary", "score", "medusa_head.0.linear"])
def test_an_unused_head_is_left_out_with_a_note(tiny, quantized, head, tmp_path, caplog):
    extra = {f"{head}.weight": torch.ones(1, 64), f"{head}.bias": torch.ones(1)}
    source = rewrite(tiny(), tmp_path, tensors_of(tiny()) | extra)
    assert tensors_of(quantized(source)).keys() == tensors_of(quantized(tiny())).keys()
    assert f"{head}.weight" in caplog.text
    assert torch.equal(served_logits(source), served_logits(tiny()))


@pytest.mark.parametrize(
    "stray",
    [
        "v_head.summary.weight_scale",
        "lm_head.bias",
        "model.norm.bias",
        "model.layers.2.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight",
    ],
)
def test_a_stray_scale_or_layer_is_no_head(tiny, stray, tmp_path):
    with pytest.raises(Fp8KitError, match=f"{stray}: unexpected"):
        open_checkpoint(rewrite(tiny(), tmp_path, tensors_of(tiny()) | {stray: torch.ones(1)}))


def test_a_module_beside_the_model_is_carried_over(tiny, quantized, tmp_path):
    out = quantized(rewrite(tiny(), tmp_path, tensors_of(tiny()) | {"adapter.weight": torch.ones(3)}))
    assert torch.equal(tensors_of(out)["adapter.weight"], torch.ones(3))


def test_a_classifier_does_not_lose_the_head_that_it_uses(tiny, tmp_path):
    config = config_of(tiny()) | {"architectures": ["LlamaForSequenceClassification"]}
    with pytest.raises(Fp8KitError, match="LlamaForSequenceClassification"):
        open_checkpoint(rewrite(tiny(), tmp_path, tensors_of(tiny()) | {"score.weight": torch.ones(1, 64)}, config))
