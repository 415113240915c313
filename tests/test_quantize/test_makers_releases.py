"""FP8 checkpoints in the layouts that model makers and NVIDIA publish."""

import pytest
import torch

from foreign import AUTOFP8, DYNAMIC, foreign, round_matrix
from fp8_format.checkpoint.reader import read_matrix
from fp8_format.checkpoint.validation import open_checkpoint
from models import FP8, config_of, distance, rewrite, tensors_of
from quantize.compat.engines import findings
from quantize.compat.finding import NOT_KNOWN, verdict
from quantize.convert.rewrite import convert, portable_plan

BLOCKS = DYNAMIC | {"weight_block_size": [128, 128]}
MTP = "mtp.layers.0.self_attn.o_proj"


def converted(folder):
    convert(portable_plan(open_checkpoint(folder))[0], folder.with_name("converted"), False)
    return open_checkpoint(folder.with_name("converted"))


def test_deepseek_v3_is_not_condemned_and_nobody_is_told_to_round_it_again(census, tmp_path):
    widths = {"hidden_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 128}
    source = census("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64, **widths)
    fp8, _ = foreign(source, tmp_path, BLOCKS, "block", "weight_scale_inv", modules=r"_proj(_with_mqa)?$")
    checkpoint = open_checkpoint(fp8)
    assert checkpoint.entries["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].shape == (576, 128)
    found = findings(checkpoint)
    assert verdict("sglang", found) == verdict("tgi", found) == NOT_KNOWN
    assert any("partial blocks" in finding.problem for finding in found)
    assert not any("convert" in finding.remedy for finding in found)


@pytest.mark.parametrize(
    ("width", "config", "options", "tolerance"),
    [
        (128, BLOCKS, {"kind": "block", "name": "weight_scale_inv"}, 0),
        (128, DYNAMIC, {}, 0),
        (128, AUTOFP8, {"inputs": "input_scale"}, 0),
        (192, BLOCKS, {"kind": "block", "name": "weight_scale_inv"}, 0.03),  # rounded again, as the projections are
    ],
)
def test_converting_keeps_multi_token_prediction_in_fp8(census, width, config, options, tolerance, tmp_path):
    source = census("olmo2", hidden_size=width, num_key_value_heads=4)
    extra = {f"{MTP}.weight": torch.randn(width, width), "mtp.fc.weight": torch.randn(width, width)}
    source = rewrite(source, tmp_path / "source", tensors_of(source) | extra)
    fp8, exact = foreign(source, tmp_path, config, modules=r"_proj$", **options)
    after = converted(fp8)
    stored, first = after.stored[MTP], after.stored[after.inventory.projections[0].name]
    assert stored.scheme == first.scheme and bool(stored.input_scale) == ("inputs" in options)
    assert stored.scale.name.split(".")[-1] == first.scale.name.split(".")[-1]
    matrix = next(matrix for matrix in after.inventory.others if matrix.name == MTP)
    assert distance(read_matrix(after, matrix), tensors_of(exact)[f"{MTP}.weight"]) <= tolerance
    assert MTP not in after.quant.ignore and "mtp.fc" in after.quant.ignore


def test_converting_keeps_stacked_fp8_experts_of_such_a_layer_off_the_ignore_list(census, tmp_path):
    source = census("olmo2", hidden_size=128, num_key_value_heads=4)
    fp8, _ = foreign(source, tmp_path, BLOCKS, "block", "weight_scale_inv", modules=r"_proj$")
    name = "mtp.layers.0.mlp.experts.down_proj"
    extra = {name: torch.randn(2, 128, 128).to(FP8), f"{name}_scale_inv": torch.ones(2, 1, 1)}
    after = converted(rewrite(fp8, tmp_path / "stacked", tensors_of(fp8) | extra))
    assert extra.keys() <= after.entries.keys() and "mtp" not in str(after.quant.ignore)


@pytest.mark.parametrize(("width", "kind", "tolerance"), [(128, "tensor", 0), (128, "block", 0), (192, "block", 0.03)])
def test_stacked_experts_of_such_a_layer_take_the_new_dialect(census, width, kind, tolerance, tmp_path):
    config, suffix = (BLOCKS, "weight_scale_inv") if kind == "block" else (DYNAMIC, "weight_scale")
    sizes = {"hidden_size": width, "moe_intermediate_size": 128, "intermediate_size": 128, "head_dim": 128}
    fp8, _ = foreign(census("glm4_moe", **sizes), tmp_path, config, kind, suffix, modules=r"_proj$")
    block, count = "mtp.layers.0.mlp.experts", open_checkpoint(fp8).inventory.experts
    extra, exact = {}, {}
    for stack, leaves, shape in ("gate_up", ["gate", "up"], (256, width)), ("down", ["down"], (width, 128)):
        codes, scales, values = zip(*(round_matrix(torch.randn(shape), kind) for _ in range(count)), strict=True)
        extra[f"{block}.{stack}_proj"] = torch.stack(codes)
        extra[f"{block}.{stack}_proj{suffix.removeprefix('weight')}"] = torch.stack(scales)
        for index, expert in enumerate(values):
            names = (f"{block}.{index}.{leaf}_proj" for leaf in leaves)
            exact |= zip(names, expert.chunk(len(leaves)), strict=True)
    after = converted(rewrite(fp8, tmp_path / "stacked", tensors_of(fp8) | extra))
    first = after.stored[after.inventory.projections[0].name]
    ends = ("weight", first.scale.name.split(".")[-1])
    assert {name for name in after.whole if "mtp" in name} == {f"{name}.{end}" for name in exact for end in ends}
    assert "mtp" not in str(after.quant.ignore)
    matrices = {matrix.name: matrix for matrix in after.inventory.others}
    for name, values in exact.items():
        assert after.stored[name].scheme == first.scheme
        assert distance(read_matrix(after, matrices[name]), values) <= tolerance


def test_modelopts_llama4_with_stacked_experts(census, tmp_path):
    source = census("llama4")
    tensors, exact = tensors_of(source), {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = tensors[name]  # [experts, in, out], with one scale for all
        codes, scale, values = round_matrix(stack.flatten(0, 1), "tensor")
        tensors |= {name: codes.view(stack.shape), f"{name}_weight_scale": scale.reshape(())}
        tensors[f"{name}_input_scale"] = torch.tensor(0.25 if "down" in name else 0.5)
        block, leaves = name.rpartition(".")[0], ["down"] if "down" in name else ["gate", "up"]
        for index, expert in enumerate(values.view(stack.shape)):
            for leaf, matrix in zip(leaves, expert.T.chunk(len(leaves)), strict=True):
                exact[f"{block}.{index}.{leaf}_proj"] = matrix
    ignore = ["*lm_head", "*self_attn*", "*shared_expert*", "*router", "*layers.0.feed_forward*", "vision_model*"]
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ignore}}
    fp8 = rewrite(source, tmp_path / "fp8", tensors, config_of(source) | config)
    for checkpoint in open_checkpoint(fp8), converted(fp8):
        experts = [matrix for matrix in checkpoint.inventory.projections if matrix.kind == "expert"]
        assert len(experts) == len(exact) == 24 and not checkpoint.warnings
        for matrix in experts:
            assert torch.equal(read_matrix(checkpoint, matrix), exact[matrix.name])
            assert checkpoint.stored[matrix.name].input_scale.scales()[0] == (0.25 if "down" in matrix.name else 0.5)
