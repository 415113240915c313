"""What calibration writes, against transformers' own forward on the same samples."""

import json
from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForCausalLM

from models import BOS, assert_tight, dequantized, rewrite, tensors_of, transformers_logits
from quantize import quantize

TEXTS = ["The quick brown fox jumps.", "def f(x): return x * 2", "0123456789 + ?", "Pack my box with jugs!"]
NORM_BEFORE = dict.fromkeys(["q_proj", "k_proj", "v_proj", "qkv_proj"], "input_layernorm")
NORM_BEFORE |= dict.fromkeys(["gate_proj", "up_proj", "gate_up_proj"], "post_attention_layernorm")
NORM_BEFORE |= {"c_attn": "ln_1", "c_fc": "ln_2"}
DOWN_AFTER = {"up_proj": "down_proj", "gate_up_proj": "down_proj", "w3": "w2"}


def calibrated(source, folder, recipe, **options):
    data = folder / "texts.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return quantize(source, folder / "out", recipe, calibration=data, samples=len(TEXTS), **options)


@torch.no_grad()
def largest_expert_inputs(source):
    """By layer and GEMM, each expert's largest input among the tokens that are routed to it."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")
    largest = defaultdict(lambda: torch.zeros(8))

    def watch(experts, arguments):
        (x, chosen, _), layer = arguments, layers[experts]
        for expert in chosen.unique():
            rows = x[(chosen == expert).any(dim=1)]
            gate, up = (rows @ experts.gate_up_proj[expert].T).chunk(2, dim=1)
            for gemm, seen in (("up", rows), ("down", torch.nn.functional.silu(gate) * up)):
                largest[layer, gemm][expert] = max(largest[layer, gemm][expert], seen.abs().max())

    layers = {module: name.split(".")[2] for name, module in model.named_modules() if name.endswith(".experts")}
    for experts in layers:
        experts.register_forward_pre_hook(watch)
    for text in TEXTS:
        model(torch.tensor([[BOS, *text.encode()]]))
    return largest


@pytest.mark.parametrize(("family", "layers"), [("mixtral", 2), ("qwen3_moe", 1), ("granitemoe", 2)])
def test_experts_share_the_scale_of_the_largest_input_routed_to_any(tiny, family, layers, tmp_path):
    source = tiny(family, dtype=torch.float32)
    largest = largest_expert_inputs(source)
    assert any(each[0] < 0.9 * each.max() for each in largest.values())  # or the first expert's would do
    written = tensors_of(calibrated(source, tmp_path, "static", format="fp8"))  # whose scales are float32
    scales = {name: scale for name, scale in written.items() if ".experts." in name and name.endswith("input_scale")}
    assert len(scales) == layers * 8 * 3
    for name, scale in scales.items():
        gemm = "down" if name.split(".")[-2] in ("w2", "down_proj") else "up"
        assert 448 * float(scale) == pytest.approx(float(largest[name.split(".")[2], gemm].max()), rel=1e-4), name


def with_outliers(source, folder):
    """The same function, but channel 3 of each norm and gated MLP is 2^12 times larger, and its readers smaller."""
    tensors, big = tensors_of(source), 2.0**12
    routed = any(".experts." in name for name in tensors)
    norms = ["input_layernorm", "ln_1"] + ["post_attention_layernorm", "ln_2"] * (not routed)
    for name, tensor in tensors.items():
        module, kind = name.split(".")[-2:]
        if module in (*norms, "up_proj", "w3"):
            tensor[3] *= big
        if module == "gate_up_proj":
            tensor[len(tensor) // 2 + 3] *= big
        if kind == "weight" and module in (*NORM_BEFORE, *DOWN_AFTER.values()):
            as_rows(name, tensor)[:, 3] /= big
    return rewrite(source, folder, tensors)


def exactly_equalised(before, after):
    """`after`, with each matrix unrounded: the source's, times the factors that the written tensors show."""
    matrices = {name: tensor.clone() for name, tensor in before.items() if tensor.dim() == 2}
    for name, matrix in matrices.items():
        if norm := NORM_BEFORE.get(name.split(".")[-2]):
            norm = ".".join([*name.split(".")[:3], norm, "weight"])
            as_rows(name, matrix).mul_(before[norm] / after[norm])
    for name, matrix in matrices.items():
        if down := DOWN_AFTER.get(module := name.split(".")[-2]):
            # Rows are divided by powers of two, which rounding cannot disguise.
            factors = (matrix / after[name]).nanmedian(dim=1).values.log2().round().exp2()
            matrix /= factors[:, None]
            reader = matrices[name.replace(module, down)]
            reader *= factors[-reader.shape[1] :]
    return after | matrices


def as_rows(name, matrix):
    return matrix.T if ".c_" in name else matrix  # GPT-2 stores its matrices transposed


@pytest.mark.parametrize(
    ("family", "shrunk"),
    [
        ("llama", ["input_layernorm", "post_attention_layernorm", "mlp.up_proj"]),
        ("phi3", ["input_layernorm", "post_attention_layernorm"]),
        ("gpt2", ["ln_1", "ln_2"]),
        ("mixtral", ["input_layernorm", "w3"]),
    ],
)
def test_equalisation_keeps_the_function(tiny, family, shrunk, tmp_path):
    """FP8 would hide an error of a few percent, so the factors are read from what was written, and applied exactly."""
    plain = tiny(family, dtype=torch.float32)
    source = with_outliers(plain, tmp_path / "source")
    (tmp_path / "recipe.yaml").write_text("weights: channel\nactivations: static\nequalise: true")
    before = tensors_of(source)
    after = tensors_of(dequantized(calibrated(source, tmp_path, tmp_path / "recipe.yaml"), tmp_path / "plain"))
    exact = exactly_equalised(before, after)
    assert_tight(transformers_logits(rewrite(source, tmp_path / "exact", exact)), transformers_logits(plain))
    for name in (name for name in exact if exact[name].dim() == 2):
        written, expected = as_rows(name, after[name]), as_rows(name, exact[name])
        half_step = torch.maximum(expected.abs() / 16, expected.abs().amax(dim=1, keepdim=True) / 448 / 512)
        for dim in (0, 1):
            assert ((written - expected).norm(dim=dim) <= half_step.norm(dim=dim)).all(), name
    for ending in shrunk:
        name = next(name for name in before if name.endswith(f"0.{ending}.weight"))
        assert after[name][3].norm() < 0.6 * before[name][3].norm(), name
