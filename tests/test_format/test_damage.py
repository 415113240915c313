"""A damaged checkpoint loads rightly or is refused clearly: never a traceback, never wrong output."""

import copy
import json
import random
import re
import shutil
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foreign import dialect
from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.errors import FormatError
from models import FP8, config_of, distance, rewrite, served_logits, tensors_of


@pytest.fixture(scope="module", params=["ct channel", "autofp8 static", "fp8 block", "experts"])
def valid(request, tiny, quantized, tmp_path_factory):
    if request.param == "experts":
        folder = quantized(tiny("mixtral"), "static", kv_cache=True)
    else:
        folder, _ = dialect(tiny(intermediate_size=300), tmp_path_factory.mktemp("valid"), request.param)
    return folder, tmp_path_factory.mktemp("damaged")


intact_logits = cache(served_logits)


def damage_tensor(tensors, kind, rng):
    name = rng.choice([name for name in tensors if kind != "value" or "scale" in name])
    tensor = tensors[name]
    if kind == "drop":
        del tensors[name]
    elif kind == "add":
        name = rng.choice([f"{name}_extra", f"model.layers.9.{name}", name.rsplit(".", 1)[0] + ".weight_zero_point"])
        tensors[name] = tensor
    elif kind == "rename":
        tensors[rng.choice([name[:-1], name.replace("layers.", "layer.", 1) + "s"])] = tensors.pop(name)
    elif kind == "reshape":
        shapes = [tensor.flatten(), tensor[None], tensor.flatten()[1:], tensor.flatten().repeat(2)]
        tensors[name] = rng.choice([*shapes, tensor.reshape(tensor.shape[::-1])])
    elif kind == "retype":
        tensors[name] = tensor.float().to(rng.choice([torch.float32, torch.int32, torch.uint8, torch.float8_e5m2, FP8]))
    else:
        tensors[name] = tensor.clone()
        tensors[name].view(-1)[rng.randrange(tensor.numel())] = rng.choice([torch.nan, torch.inf, 0.0, -1.0])
    return name


@settings(max_examples=60)
@given(st.sampled_from(["drop", "add", "rename", "reshape", "retype", "value"]), st.integers(0, 10**6))
def test_damaged_tensors(valid, kind, seed):
    (folder, scratch), tensors = valid, tensors_of(valid[0])
    name = damage_tensor(tensors, kind, random.Random(seed))
    try:
        logits = served_logits(rewrite(folder, scratch, tensors))
    except FormatError as error:
        if kind in ("drop", "rename"):
            name = name.removesuffix("_inv")  # a scale that is missing goes by its usual spelling
        assert any(name in re.split(r"[ ,:]+", fault) for fault in error.faults), error
    else:
        assert kind in ("reshape", "retype")  # to a form that means the same
        assert torch.equal(logits, intact_logits(folder))


def paths(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from paths(inner, (*path, key))


def assert_names(error, parents, key, value):
    """The key or its section, or else the tensors that a value which is sound in itself disagrees with."""
    if isinstance(error, FormatError):
        module = {
            "hidden_size": "norm",
            "intermediate_size": "gate_proj|w1",
            "num_hidden_layers": r"layers\.[12]",
            "vocab_size": "embed_tokens",
            "num_key_value_heads": "k_proj",
        }.get(key)
        pattern = rf"\S*({module})\.\S*weight: " if module else r"\S+_scale(_inv)?: |\S+: .*quantization_config"
        assert any(re.match(pattern, fault) for fault in error.faults), error
    elif key == "model_type":
        assert f"the architecture {str(value)!r}" in str(error) or "has no model_type" in str(error)
    elif key == "hidden_size" and value is not True and value == 1:
        assert "head_dim cannot be 0" in str(error)  # which follows from it, where the config gives none
    elif parents and key not in ("quant_method", "activation_scheme"):
        assert "quantization_config" in str(error)
    else:
        assert key in str(error)


@settings(max_examples=80)
@given(st.data())
def test_damaged_configs(valid, data):
    folder, scratch = valid
    config = copy.deepcopy(config_of(folder))
    sizes = [
        (key,)
        for key in (
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "vocab_size",
            "num_key_value_heads",
            "model_type",
        )
    ]
    *parents, key = data.draw(st.sampled_from([*paths({"quantization_config": config["quantization_config"]}), *sizes]))
    holder = config
    for parent in parents:
        holder = holder[parent]
    wrong = [
        "drop",
        None,
        1,
        -3,
        True,
        "",
        "static",
        "dynamic",
        "channel",
        "block",
        "fp8",
        [],
        [64, 64],
        ["model.layers.0"],
        ["re:("],
        {},
        {"a": 1},
    ]
    holder[key] = data.draw(st.sampled_from(wrong))
    if holder[key] == "drop":
        del holder[key]
    try:
        logits = served_logits(rewrite(folder, scratch, config=config), weight_only=True)
    except Fp8KitError as error:
        assert_names(error, parents, key, holder.get(key))
        return
    apart = distance(logits, intact_logits(folder, weight_only=True))
    # A config that no longer asks for the FP8 cache is still valid, and only more exact.
    if apart:
        assert "kv_cache_scheme" in (*parents, key)
        config = config_of(folder)
        del config["quantization_config"]["kv_cache_scheme"]
        assert torch.equal(logits, served_logits(rewrite(folder, scratch, config=config), weight_only=True))
        assert apart <= 0.2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shards: shards.pop("model.norm.weight"), "model.norm.weight: stored in"),
        (lambda shards: shards.update(ghost=shards["lm_head.weight"]), "ghost: the index puts it in"),
        (lambda shards: shards.update({"lm_head.weight": shards["model.norm.weight"]}), "lm_head.weight"),
        (lambda shards: shards.update(a="gone.safetensors"), "gone.safetensors is missing"),
        (lambda shards: shards.update(a="../outside.safetensors"), "not a file inside the folder"),
        (lambda shards: shards.clear(), "no weight_map"),
    ],
)
def test_an_index_that_disagrees_with_the_shards(tiny, tmp_path, change, message):
    path = shutil.copytree(tiny(shard="60KB"), tmp_path / "model") / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    change(index["weight_map"])
    path.write_text(json.dumps(index))
    with pytest.raises(Fp8KitError, match=message):
        open_checkpoint(path.parent)


def test_every_fault_is_reported_at_once_by_name(tiny, quantized, tmp_path):
    tensors = tensors_of(quantized(tiny("mixtral"), "static"))
    missing = [
        "model.layers.0.self_attn.o_proj.weight_scale",
        "model.layers.1.block_sparse_moe.experts.7.w2.input_scale",
    ]
    for name in missing:
        del tensors[name]
    tensors["model.layers.0.no_such_proj.weight_scale"] = torch.ones(1)
    with pytest.raises(FormatError) as caught:
        open_checkpoint(rewrite(quantized(tiny("mixtral"), "static"), tmp_path, tensors))
    assert [fault.split(":")[0] for fault in caught.value.faults] == [
        *missing,
        "model.layers.0.no_such_proj.weight_scale",
    ]


def test_nan_codes_are_refused_at_load(tiny, quantized, tmp_path):
    tensors = tensors_of(quantized(tiny()))
    tensors["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[5, 5] = 0xFF
    with pytest.raises(Fp8KitError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        served_logits(rewrite(quantized(tiny()), tmp_path, tensors))


def test_a_newer_format_version_is_refused(tiny, quantized, tmp_path):
    folder = shutil.copytree(quantized(tiny()), tmp_path / "out")
    (folder / "fp8kit.json").write_text('{"format_version": 2}')
    with pytest.raises(Fp8KitError, match="upgrade fp8kit"):
        open_checkpoint(folder)
