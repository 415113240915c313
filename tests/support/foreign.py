"""Checkpoints as other tools write them. Nothing here uses fp8kit's writer or its cast."""

import json
import re

import torch

from models import FP8, config_of, rewrite, tensors_of

PROJECTIONS = r"layers\.\d+\.(self_attn|mlp|block_sparse_moe)\..*(_proj|w[123])$|\.h\.\d+\..*\.c_(attn|proj|fc)$"
AUTOFP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
DYNAMIC = AUTOFP8 | {"activation_scheme": "dynamic"}
BLOCKS = DYNAMIC | {"weight_block_size": [128, 128], "fmt": "e4m3"}


def compressed(weights, inputs, targets=("Linear",), **more):
    def arguments(strategy):
        sizes = {"block": {"block_structure": [128, 128]}, "group": {"group_size": 128}}.get(strategy, {})
        return (
            strategy
            and {"type": "float", "num_bits": 8, "strategy": strategy, "dynamic": strategy in ("token", "group")}
            | sizes
        )

    group = {"targets": list(targets), "weights": arguments(weights), "input_activations": arguments(inputs)}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    return config | {"ignore": ["lm_head"], "config_groups": {"group_0": group}} | more


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head*"], "config_groups": {}}


# config, then the arguments of `foreign`
DIALECTS = {
    "autofp8 static": (AUTOFP8, {"inputs": "input_scale"}),
    "autofp8 dynamic": (DYNAMIC, {}),
    "transformers per-tensor": (
        AUTOFP8 | {"weight_block_size": None},
        {"name": "weight_scale_inv", "inputs": "activation_scale"},
    ),
    "fp8 block": (BLOCKS, {"kind": "block", "name": "weight_scale_inv"}),
    "fp8 block bf16": (BLOCKS, {"kind": "block", "name": "weight_scale_inv", "dtype": torch.bfloat16}),
    "fp8 block ue8m0": (BLOCKS | {"scale_fmt": "ue8m0"}, {"kind": "block", "name": "scale", "dtype": torch.uint8}),
    "fp8 block e8m0": (
        BLOCKS | {"scale_fmt": "ue8m0"},
        {"kind": "block", "name": "weight_scale_inv", "dtype": torch.float8_e8m0fnu},
    ),
    "ct tensor": (compressed("tensor", "tensor"), {"shape": (1,), "inputs": "input_scale", "dtype": torch.bfloat16}),
    "ct channel": (compressed("channel", "token"), {"kind": "channel", "dtype": torch.float16}),
    "ct channel static": (compressed("channel", "tensor"), {"kind": "channel", "inputs": "input_scale"}),
    "ct block": (compressed("block", "group"), {"kind": "block"}),
    "ct weight-only": (compressed("channel", None, format="naive-quantized"), {"kind": "channel"}),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]},
        {"kind": "channel"},
    ),
    "modelopt": (modelopt("FP8"), {"inputs": "input_scale"}),
    "modelopt channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), {"kind": "channel", "shape": (-1,)}),
    "modelopt block": (modelopt("FP8_PB_WO"), {"kind": "block", "shape": "rank 4"}),
}


def round_matrix(weight, kind, dtype=torch.float32):
    """The codes, the stored scales, and the float32 matrix that they stand for."""
    weight, (rows, columns) = weight.float(), weight.shape
    height, width = {"tensor": (rows, columns), "channel": (1, columns), "block": (128, 128)}[kind]
    scale = torch.tensor([[part.abs().max() / 448 for part in band.split(width, 1)] for band in weight.split(height)])
    if dtype.itemsize == 1:
        exponent = scale.log2().ceil()
        scale, stored = 2**exponent, (exponent + 127).to(torch.uint8).view(dtype)
    else:
        scale, stored = scale.to(dtype).float(), scale.to(dtype)
    each = torch.kron(scale, torch.ones(height, width))[:rows, :columns]
    codes = (weight / each).clamp(-448, 448).to(FP8)
    return codes, stored, codes.float() * each


def foreign(
    source,
    folder,
    config,
    kind="tensor",
    name="weight_scale",
    shape=None,
    dtype=torch.float32,
    inputs=None,
    modules=PROJECTIONS,
):
    """Writes the checkpoint to folder/fp8, and the float32 model that it stands for to folder/exact."""
    tensors, exact = tensors_of(source), {key: tensor.float() for key, tensor in tensors_of(source).items()}
    for module in [key[:-7] for key in exact if key.endswith(".weight") and re.search(modules, key[:-7])]:
        tensors[f"{module}.weight"], scale, exact[f"{module}.weight"] = round_matrix(
            exact[f"{module}.weight"], kind, dtype
        )
        if shape == "rank 4":
            scale = scale[:, None, :, None]
        elif shape or kind == "tensor":
            scale = scale.reshape(shape or ())
        tensors[f"{module}.{name}"] = scale
        if inputs:
            tensors[f"{module}.{inputs}"] = torch.tensor(24 / 448, dtype=dtype).reshape(shape if shape == (1,) else ())
    with_config = config_of(source) | {"quantization_config": config}
    return rewrite(source, folder / "fp8", tensors, with_config), rewrite(source, folder / "exact", exact)


def dialect(source, folder, name):
    return foreign(source, folder, DIALECTS[name][0], **DIALECTS[name][1])


def as_ultravox(text_model, folder):
    """The wrapper holds only its audio parts, and names a second folder for its language model."""
    tensors = {
        "audio_tower.layers.0.fc1.weight": torch.randn(8, 8),
        "multi_modal_projector.linear_1.weight": torch.randn(64, 8),
    }
    rewrite(
        text_model, folder, tensors, {"model_type": "ultravox", "text_model_id": str(text_model), "audio_config": {}}
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"sampling_rate": 16000}))
    return folder
