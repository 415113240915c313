"""An adapter is merged as peft merges it, or refused by name; a loaded model is its folder."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from conftest import assert_one_line_error, download, run
from fp8_format import Fp8KitError
from models import REVISIONS, SMALL, SMOLLM2, TOKENS, assert_tight, config_of, rewrite, tensors_of, transformers_logits
from quantize import quantize
from quantize.inputs.adapters.merge import merge, open_fine_tune
from quantize.job import prepare
from quantize.progress import work_key
from quantize.recipe import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS = "adapter_model.safetensors"
Q = {"target_modules": ["q_proj"]}
SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
EXPERTS = {"target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
PATTERNS = {"rank_pattern": {"k_proj": 2, r"^model.layers.1.mlp.\w+": 4}, "alpha_pattern": {"v_proj": 3, "k_proj": 20}}


def tune(base, folder, vocabulary=None, kind=AutoModelForCausalLM, **options):
    model = kind.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(lora_alpha=16, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.03
    model.save_pretrained(folder)
    return model


def merged(adapter):
    return merge(*open_fine_tune(adapter, None, None, False))


def assert_same_tensors(source, folder):
    expected = tensors_of(folder)
    assert source.entries.keys() == expected.keys()
    for name, entry in source.entries.items():
        torch.testing.assert_close(entry.tensor(), expected[name], rtol=1e-6, atol=1e-7, msg=name)


def shards(folder):
    return [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "pirate"
    tune(tiny(), folder, target_modules="all-linear").merge_and_unload().save_pretrained(folder.with_name("merged"))
    AutoTokenizer.from_pretrained(tiny()).save_pretrained(folder.with_name("merged"))
    return folder


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "bias": "all"} | PATTERNS),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "vocabulary": 520}),
        ("llama", Q | {"trainable_token_indices": {"lm_head": [300, 3], "embed_tokens": [7]}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("mixtral", Q | {"modules_to_save": ["gate", "input_layernorm"]}),
        ("qwen3", Q | {"modules_to_save": ["lm_head"], "vocabulary": 520}),
        ("qwen3", Q | {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", Q | {"vocabulary": 520}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "init_lora_weights": "mica"}),
        ("llama", Q | {"init_lora_weights": "nora"}),
        ("qwen3_moe", {"target_modules": SEVEN}),
        ("qwen3_moe", Q | {"target_parameters": ["experts.down_proj"]}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"], "use_rslora": True}),
        ("granitemoe", Q | EXPERTS | {"rank_pattern": {"experts.down_proj": 3}}),
        ("qwen3", Q | {"trainable_token_indices": [300, 3]}),
        ("qwen3", Q | {"trainable_token_indices": [3, 515], "vocabulary": 520}),
    ],
)
def test_the_merged_tensors_are_pefts(tiny, tmp_path, family, options):
    expected = tune(tiny(family, dtype=torch.float32), tmp_path / "lora", **options).merge_and_unload()
    expected.save_pretrained(tmp_path / "merged")
    source = merged(tmp_path / "lora")
    assert_same_tensors(source, tmp_path / "merged")
    for key in ("vocab_size", "tie_word_embeddings"):
        assert source.config[key] == getattr(expected.config, key)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt_oss", AutoModelForCausalLM),
        ("deepseek_v3", AutoModelForCausalLM),
        ("qwen3_vl_moe", AutoModelForImageTextToText),
    ],
)
@pytest.mark.slow
def test_a_lora_on_experts_is_merged_however_they_are_stored(census, tmp_path, family, kind):
    base = census(family)
    model = tune(base, tmp_path / "lora", kind=kind, target_modules=["o_proj"], **EXPERTS)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_tensors(merged(tmp_path / "lora"), tmp_path / "merged")


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_lora_on_experts_gives_the_checkpoint_of_pefts_merged_folder(tiny, tmp_path, family):
    model = tune(tiny(family, dtype=torch.float32), tmp_path / "lora", **Q, **EXPERTS)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    ours, theirs = (quantize(tmp_path / name, tmp_path / f"{name}8", verify=False) for name in ("lora", "merged"))
    assert shards(ours) == shards(theirs)


def test_a_lora_on_experts_that_lost_a_wrapper_is_refused(tiny, tmp_path):
    tune(tiny("qwen3_moe"), tmp_path, target_modules=SEVEN)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file({name: tensor for name, tensor in tensors.items() if "base_layer" not in name}, tmp_path / WEIGHTS)
    with pytest.raises(Fp8KitError, match=r"no whole pair.*gate_up_proj"):
        merged(tmp_path)


def test_a_model_without_a_family_row_is_merged_tower_and_all(census, tmp_path):
    base = census("gemma3")
    model = tune(base, tmp_path / "lora", kind=AutoModelForImageTextToText, target_modules=["q_proj", "down_proj"])
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_tensors(merged(tmp_path / "lora"), tmp_path / "merged")


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "vocabulary": 520}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_a_lora_on_a_tied_table_gives_the_model_that_was_trained(tiny, tmp_path, options, tied):
    """peft's own merge does not: it adds each change to the one table that both share."""
    base = tiny("qwen3", dtype=torch.float32)
    expected = tune(base, tmp_path / "lora", **options)(torch.tensor([TOKENS])).logits[0].detach()
    source = merged(tmp_path / "lora")
    tensors = {name: entry.tensor() for name, entry in source.entries.items()}
    assert_tight(transformers_logits(rewrite(base, tmp_path / "merged", tensors, source.config)), expected)
    out = quantize(tmp_path / "lora", tmp_path / "out")
    assert config_of(out)["tie_word_embeddings"] == tied == ("lm_head.weight" not in tensors_of(out))


def test_any_rows_are_those_of_the_whole_and_only_they_are_computed(tiny, tmp_path, monkeypatch):
    tune(tiny(), tmp_path / "lora", vocabulary=1000, target_modules=["embed_tokens"], modules_to_save=["lm_head"])
    entry = merged(tmp_path / "lora").entries["model.embed_tokens.weight"]
    whole = entry.tensor()
    for start, stop in [(0, 1), (255, 257), (700, 2000)]:
        part = entry.rows(start, stop).tensor()
        assert part.equal(whole[start:stop]) and part.untyped_storage().nbytes() < whole.nbytes * 0.6


@pytest.mark.parametrize(("config", "options"), [("dynamic", {}), ("accurate-static", SMALL | {"verify": False})])
def test_the_checkpoint_is_that_of_pefts_merged_folder(adapter, tmp_path, config, options):
    expected = quantize(adapter.with_name("merged"), tmp_path / "expected", config, **options)
    assert shards(quantize(adapter, tmp_path / "out", config, **options)) == shards(expected)


def test_the_command_merges_a_pickled_adapter_and_publishes_no_path(tiny, adapter, tmp_path):
    pickled = shutil.copytree(adapter, tmp_path / "pickled", ignore=shutil.ignore_patterns(WEIGHTS))
    torch.save(load_file(adapter / WEIGHTS), pickled / "adapter_model.bin")
    result = run("quantize", "--model", tiny(), "--adapter", pickled, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert shards(tmp_path / "out") == shards(quantize(adapter, tmp_path / "expected"))
    for path in (tmp_path / "out").iterdir():
        assert "adapter_" not in path.name and not path.is_symlink()
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path.name
    assert_one_line_error(run("quantize.check", "--model", adapter), "adapter", "quantize")


def test_the_adapters_tokenizer_and_template_win(tiny, tmp_path, caplog):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens([f"<new{index}>" for index in range(260)])
    tokenizer.chat_template = "{% for m in messages %}<new259>{{ m.content }}{% endfor %}"
    for name, vocabulary in (("unsized", None), ("lora", 520)):
        tune(tiny(), tmp_path / name, vocabulary, **Q)
        tokenizer.save_pretrained(tmp_path / name)
    rows = load_recipe("static", rows=[[{"role": "user", "content": "a"}]], verify=False)
    assert prepare(tmp_path / "lora", tmp_path / "out", rows).samples == [[519, 97]]
    out = quantize(tmp_path / "lora", tmp_path / "out")
    saved = AutoTokenizer.from_pretrained(out)
    assert len(saved) == config_of(out)["vocab_size"] == 520 and saved.chat_template == tokenizer.chat_template
    assert "no embedding" not in caplog.text
    merged(tmp_path / "unsized")
    assert "no embedding" in caplog.text


def test_another_adapter_is_other_work(adapter, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "copy")

    def key():
        return work_key(prepare(copy, tmp_path / "out", load_recipe("dynamic")), torch.device("cpu"))

    before = key()
    assert key() == before
    edit(copy, lora_alpha=160)
    assert key() != before


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": IA3Config().peft_type}, "IA3"),
        ({"peft_type": PromptTuningConfig().peft_type}, "PROMPT_TUNING"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"modules_to_save": ["lm_head", "score"]}, "lacks the tensors for lm_head,"),
        ({"trainable_token_indices": [3]}, "lacks the tensors"),
        ({"r": 4}, "rank 8"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "--adapter"),
        ({"base_model_name_or_path": "/gone/base"}, "/gone/base.*--adapter"),
    ],
)
def test_a_config_that_is_not_applied_is_refused_by_name(adapter, tmp_path, changes, words):
    edit(copy := shutil.copytree(adapter, tmp_path / "copy"), **changes)
    with pytest.raises(Fp8KitError, match=words):
        quantize(copy, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("score.weight", (2, 64), "score.weight"),
        ("model.layers.0.self_attn.q_proj.lora_magnitude_vector", (64,), "lora_magnitude_vector"),
        ("model.layers.2.mlp.up_proj.lora_A.weight", (8, 64), "layers.2"),
        ("lm_head.lora_A.weight", (8, 64), "pair"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", (8, 32), "up_proj.*base model"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", (0,), "empty"),
        ("model.norm.weight", (32,), "model.norm"),
        ("lm_head.weight", (520, 64), "512 tokens in the embedding and 520"),
        ("model.embed_tokens.token_adapter.trainable_tokens_delta", (2, 64), "trainable_token_indices"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(adapter, tmp_path, name, shape, words):
    copy = shutil.copytree(adapter, tmp_path / "copy")
    save_file(load_file(adapter / WEIGHTS) | {f"base_model.model.{name}": torch.ones(shape)}, copy / WEIGHTS)
    with pytest.raises(Fp8KitError, match=words):
        quantize(copy, tmp_path / "out")


def test_the_base_must_be_plain_and_its_own_adapter_asked_for(tiny, quantized, adapter, tmp_path):
    with pytest.raises(Fp8KitError, match="16-bit base"):
        quantize(quantized(tiny()), tmp_path / "out", adapter=adapter)
    with pytest.raises(Fp8KitError, match=r"no adapter_config\.json"):
        quantize(tiny(), tmp_path / "out", adapter=tiny())
    both = shutil.copytree(adapter, shutil.copytree(tiny(), tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(Fp8KitError, match="merged already"):
        quantize(both, tmp_path / "out")
    assert shards(quantize(both, tmp_path / "out", adapter=both)) == shards(quantize(adapter, tmp_path / "expected"))


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_a_loaded_model_gives_its_folders_bytes_and_stays_as_it_was(tiny, quantized, tmp_path, family):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny(family)), AutoTokenizer.from_pretrained(tiny(family))
    model.train().config.architectures = None
    config, state = model.config.to_dict(), {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(2):  # the second replaces the first
        out = quantize(model, tmp_path / "out", tokenizer=tokenizer)
    assert shards(out) == shards(quantized(tiny(family)))
    assert [*tmp_path.iterdir()] == [out]
    assert json.loads((out / "fp8kit.json").read_text())["source"] == tiny(family).name
    assert model.training and model.config.to_dict() == config
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_mistakes_with_a_loaded_model_are_named_and_leave_nothing(tiny, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny())
    for given, options, words in [
        (model, {}, "tokenizer="),
        (model, {"tokenizer": tokenizer, "ignore": ["typo"]}, "typo"),
        (model, {"tokenizer": tokenizer, "revision": "main"}, "revision"),
        (tiny(), {"tokenizer": tokenizer}, "loaded model"),
        (model.state_dict(), {"tokenizer": tokenizer}, "OrderedDict"),
    ]:
        with pytest.raises(Fp8KitError, match=words):
            quantize(given, tmp_path / "out", **options)
    with pytest.raises(Fp8KitError, match="PeftModel"):
        quantize(get_peft_model(model, LoraConfig(**Q)), tmp_path / "out", tokenizer=tokenizer)
    assert not [*tmp_path.iterdir()]


def test_an_adapter_of_the_same_name_is_another_model_and_brings_its_licence(adapter, tmp_path):
    out, other = quantize(adapter, tmp_path / "out"), shutil.copytree(adapter, tmp_path / "run" / adapter.name)
    quantize(adapter, out)
    (other / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (other / "LICENSE").write_text("Not for sale")
    with pytest.raises(Fp8KitError, match="holds another model"):
        quantize(other, out)
    card = (quantize(other, out, overwrite=True) / "README.md").read_text()
    assert "license: cc-by-nc-4.0" in card and "the adapter's: cc-by-nc-4.0, LICENSE.adapter" in card
    assert (out / "LICENSE.adapter").read_text() == "Not for sale"


def test_a_loaded_model_keeps_its_licence_and_is_known_by_its_weights(tiny, tmp_path):
    source, out = shutil.copytree(tiny(), tmp_path / "base"), tmp_path / "out"
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("Free")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    for recipe in ("dynamic", "weight-only"):
        quantize(model, out, recipe, tokenizer=tokenizer)
    assert "mit, LICENSE" in (out / "README.md").read_text() and (out / "LICENSE").read_text() == "Free"
    model.lm_head.weight.data[0, 0] += 1
    with pytest.raises(Fp8KitError, match="holds another model"):
        quantize(model, out, tokenizer=tokenizer)


@pytest.mark.slow
def test_a_model_loaded_from_the_hub_keeps_its_licence(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM2))
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, revision=REVISIONS[SMOLLM2])
    assert "license: apache-2.0" in (quantize(model, tmp_path / "out", tokenizer=tokenizer) / "README.md").read_text()
