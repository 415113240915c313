"""Faults planted in a good checkpoint of a Llama. A harness that misses one proves nothing."""

import json
import shutil

from safetensors.torch import load_file, save_file

_ATTENTION = "model.layers.0.self_attn"


def _swap_k_and_v(folder, suffixes):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for suffix in suffixes:
        k, v = (f"{_ATTENTION}.{which}_proj.{suffix}" for which in "kv")
        tensors[k], tensors[v] = tensors[v], tensors[k]
    save_file(tensors, path, {"format": "pt"})


def _lose_ignore_list(folder):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["ignore"] = ["lm_head"]
    (folder / "config.json").write_text(json.dumps(config))


# The case that each is planted in, and how.
FAULTS = {
    "swapped-scales": ("dynamic", lambda folder: _swap_k_and_v(folder, ["weight_scale"])),
    "swapped-k-and-v": ("dynamic", lambda folder: _swap_k_and_v(folder, ["weight", "weight_scale"])),
    "lost-ignore-list": ("ignore-even", _lose_ignore_list),
}


def plant(good, fault):
    folder = shutil.copytree(good, good.with_name(fault))
    FAULTS[fault][1](folder)
    return folder
