"""The quantizer and the reader know a model by its inventory alone."""

import ast
import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from conftest import ROOT
from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.validation import Checkpoint, open_checkpoint
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import FormatError, Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.inventory import Gemm, Group, Inventory, Layer, Matrix
from models import FAMILIES, FP8, config_of, distance, rewrite, runner_for, tensors_of, tiny_config
from quantize.check.examine import examine
from quantize.convert.rewrite import portable_plan
from quantize.ignore import resolve_ignore
from quantize.job import Job
from quantize.pipeline import run
from quantize.recipe import Recipe

ROLES = {"qkv", "out", "up", "down"}
MODEL_TYPES = {*FAMILIES, "ministral", "llava", "mistral3", "ultravox"}
EXCUSED = {
    # The one table of other engines' ways.
    "quantize/compat/quirks.py": MODEL_TYPES
    | {f"{name}_proj" for name in ("q", "k", "v", "up", "q_a", "weights", "fc1_latent", "fc2_latent")},
    "fp8_format/checkpoint/dialects.py": {"k_proj", "v_proj", "q_proj", "kv_b_proj"},  # as other tools know them
    # The modules that vLLM builds in its own way.
    "quantize/compat/vllm.py": {"in_proj"},
    "quantize/compat/vllm_blocks.py": {"q_proj", "qkv_proj", "gate_up_proj", "in_proj", "up", "down"},
    "quantize/cli.py": {"out"},  # the flag
}


def roles_and_families(code):
    """Those that strings mention. Docstrings and comments may give examples."""
    nodes, found = list(ast.walk(ast.parse(code))), set()
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            words = re.findall(r"\w+", node.value)
            found |= {node.value} & ROLES
            found |= {word for word in words if word in MODEL_TYPES or word.endswith("_proj")}
    return found


def test_nothing_downstream_names_a_role_or_a_family():
    paths = [ROOT / "fp8_format/models/inventory.py"]
    for folder in ("quantize", "fp8_format/checkpoint", "fp8_format/numerics"):
        paths += (ROOT / folder).rglob("*.py")
    found = {str(path.relative_to(ROOT)): roles_and_families(path.read_text()) for path in paths}
    found = {path: rest for path, words in found.items() if (rest := words - EXCUSED.get(path, set()))}
    assert not found


@pytest.mark.parametrize("code", ["role == 'up'", "kind == 'gpt2'", "f'{x}.o_proj'"])
def test_the_search_finds_each_way_of_naming_one(code):
    assert roles_and_families(code)


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "mixtral", "qwen3_moe", "granitemoe"])
def test_the_entries_are_transformers_modules(tiny, family):
    inventory = open_checkpoint(tiny(family)).inventory
    model = AutoModelForCausalLM.from_config(tiny_config(family))
    for matrix in (*inventory.projections, *inventory.unquantized):
        assert bool(matrix.reason) == (matrix.kind not in ("projection", "expert"))
        if matrix.kind != "expert":  # those are stacked in memory
            assert model.get_submodule(matrix.module).weight.shape == matrix.disk_shape


@pytest.mark.parametrize(
    ("family", "overrides", "sections"),
    [
        ("phi3", {}, [(64, 32, 32), (), (128, 128), ()]),
        ("gpt2", {}, [(64, 64, 64), (), (), ()]),
        ("gpt_bigcode", {}, [(64, 16, 16), (), (), ()]),
        ("gpt_bigcode", {"multi_query": False}, [(), (), (), ()]),  # its rows run q, k, v for each head in turn
    ],
)
def test_the_sections_of_a_fused_tensor_are_seen(tiny, family, overrides, sections):
    layer = open_checkpoint(tiny(family, **overrides)).inventory.layers[0]
    assert [gemm.matrices[0].sections for gemm in layer.gemms] == sections


def test_equalisation_is_told_what_feeds_each_gemm(tiny):
    gemms = open_checkpoint(tiny()).inventory.layers[1].gemms
    norms = ["model.layers.1.input_layernorm", None, "model.layers.1.post_attention_layernorm", None]
    assert [gemm.norm for gemm in gemms] == norms
    assert gemms[3].groups[0].fed_by.name == "model.layers.1.mlp.up_proj"


def test_attention_constants_come_from_the_config_alone():
    with torch.inference_mode():
        mixing = structure_of(tiny_config("qwen2", sliding_window=11).to_dict()).mixing
    assert [call[1:] for call in mixing.calls] == [
        (4, 2, 16, 16, 0.25, 0, False, 0.0, None, 0, None),
        (4, 2, 16, 16, 0.25, 11, False, 0.0, None, 1, None),
    ]
    assert not mixing.mixers and not mixing.unpackable


def test_a_size_that_does_not_fit_the_heads_starts_no_worker(tiny, monkeypatch):
    monkeypatch.setattr("serve.runtime.runner.start_workers", lambda *_: pytest.fail("a worker was started"))
    with pytest.raises(Fp8KitError, match="--tensor-parallel-size can be 1, 2, 4"):
        runner_for(tiny(), tensor_parallel_size=3)


def recurrent():
    """Made by hand: no attention, unequal layers, a transposed matrix, and a gate that stays in 16 bits."""

    def matrix(name, rows, columns, **more):
        return Matrix(f"net.{name}", f"model.{name}", rows, columns, **more)

    def gemm(label, name, *members, norm=None):
        return Gemm(label, f"net.{name}", (Group(f"net.{name}", members),), norm)

    mix = gemm("mix", "0.mix", matrix("0.left", 48, 32), matrix("0.right", 16, 32), norm="net.0.gain")
    back = gemm("back", "0.back", matrix("0.back", 32, 64, transposed=True))
    return Inventory(
        config={"model_type": "recurrent"},
        layers=(Layer("net.0", (mix, back)), Layer("net.1", (gemm("lone", "1.lone", matrix("1.lone", 32, 32)),))),
        embedding=matrix("words", 50, 32, kind="embedding", reason="looked up"),
        head=matrix("guess", 50, 32, kind="head", reason="makes the logits"),
        parameters={"net.last.weight": (32,), "net.0.gain.weight": (32,), "net.0.taps": (32, 1, 4)},
        others=(matrix("0.decay", 2, 32, kind="other", reason="a small gate"),),
    )


def test_any_inventory_is_quantized_checked_and_reported(tmp_path, monkeypatch):
    inventory, folder, out = recurrent(), tmp_path / "source", tmp_path / "out"
    monkeypatch.setattr("fp8_format.checkpoint.validation.take_inventory", lambda _source: inventory)
    shapes = {f"{matrix.name}.weight": matrix.disk_shape for matrix in (*inventory.projections, *inventory.unquantized)}
    original = {name: torch.randn(shape) for name, shape in (shapes | inventory.parameters).items()}
    folder.mkdir()
    save_file(original, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(inventory.config))

    assert resolve_ignore(["left"], inventory, [])[0] == {"net.0.left", "net.0.right"}
    ignored, notes = resolve_ignore(["model.1.lone"], inventory, [])
    recipe = Recipe()
    plan = Plan(Checkpoint(open_source(folder)), recipe.scheme, recipe.dialect, ignored)
    run(Job(plan, recipe, [], out, "cpu", False, notes, ""))

    written = tensors_of(out)
    fp8 = {name for name, tensor in written.items() if tensor.dtype == FP8}
    assert fp8 == {f"net.0.{name}.weight" for name in ("left", "right", "back")}
    assert all(torch.equal(written[name], original[name]) for name in original.keys() - fp8)
    for name in fp8:
        scale = written[f"{name}_scale"].T if "back" in name else written[f"{name}_scale"]
        assert 0.01 < distance(written[name].float() * scale, original[name]) < 0.03
    assert config_of(out)["quantization_config"]["ignore"] == [
        f"{root}.{name}" for name in ("guess", "0.decay", "1.lone") for root in ("net", "model")
    ]
    measured = json.loads((out / "fp8kit-report.json").read_text())["measurements"]
    assert {measurement["role"] for measurement in measured} == {"mix", "back"}  # those that were rounded

    reopened = Checkpoint(open_source(out))
    rows, found = examine(reopened)
    assert ("Ignored", "net.1.lone, net.guess") in rows
    assert {finding.engines: finding.covered for finding in found} == {"vllm": False, "sglang tgi": False}
    assert portable_plan(reopened)[0].ignored == ignored
    del written["net.0.right.weight_scale"]
    with pytest.raises(FormatError, match=r"net\.0\.right\.weight_scale: missing"):
        Checkpoint(open_source(rewrite(out, tmp_path / "damaged", written)))
