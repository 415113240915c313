"""Freezes a release: check it out elsewhere and, from that checkout, run: python THIS_FILE COMMIT SCRATCH_FOLDER

It writes checkpoints with that release, their values, and those of its names that its pages show.
"""

import dataclasses
import json
import re
import sys
from pathlib import Path

import promises

_DATA = {"samples": 8, "max_length": 64}
_TIED = {"tie_word_embeddings": True}
_SMALL = _TIED | {"vocab_size": 260, "intermediate_size": 64}
_EXPERTS = _SMALL | {"n_routed_experts": 4, "moe_intermediate_size": 32}
_STATIC = {"weights": "tensor", "activations": "static", "equalise": True}
# name: (model type, config, recipe). Add what is new in a release.
CHECKPOINTS = {
    "experts": ("deepseek_v3", _EXPERTS, _DATA | {"rounding": "compensated"}),
    "hybrid": ("qwen3_5_text", _SMALL, _DATA | _STATIC),
    "wrapper": ("gemma3", _TIED | {"intermediate_size": 64}, {"weights": "channel"}),
    "mixed": ("llama", _SMALL, _DATA | _STATIC | {"keep_activations": ["down_proj", "layers.0.self_attn"]}),
}


def write_checkpoints(folder, scratch):
    import torch

    from census import save_census_model
    from quantize import quantize
    from quantize.recipe import load_recipe

    values = {}
    for name, (model_type, config, recipe) in CHECKPOINTS.items():
        source = save_census_model(scratch / name, model_type, torch.bfloat16, **config)
        (scratch / f"{name}.yaml").write_text(json.dumps(recipe))
        out = quantize(source, folder / name, scratch / f"{name}.yaml")
        values[name] = {"recipe": dataclasses.asdict(load_recipe(out / "fp8kit-recipe.yaml"))}
        values[name] |= promises.values(out, weight_only=True) | promises.values(out, weight_only=False)
    (folder / "values.json").write_text(json.dumps(values) + "\n")


def is_shown(name, pages):
    """By its last word. Names in `__all__` have a dot, and are promised as a whole."""
    if re.fullmatch(r"\w+(\.\w+)+", name):
        return True
    if name.startswith("python -m ") and name.split()[2] not in pages:
        return False
    word = re.split(r"[ (]", name.removesuffix(")"))[-1]
    if name.endswith(")") and f"--{word.replace('_', '-')}" in pages:  # flags are keywords too
        return True
    if name.startswith("/") and word != name:  # a field, whose name may be an everyday word
        return f"`{word}`" in pages
    if word.startswith("fp8kit_"):
        word = word.removeprefix("fp8kit_").removesuffix("_total")
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(_total)?(?![\w-])", pages))


def write_names(folder, lines):
    pages = "\n".join(path.read_text() for path in [Path("README.md"), *Path("docs").glob("*.md")])
    shown = {line for line in lines if is_shown(promises.name_of(line), pages)}
    (folder / "names.txt").write_text("\n".join(sorted(shown)) + "\n")


if __name__ == "__main__":
    sys.path += ["tests", "tests/support"]
    release = Path(__file__).with_name(sys.argv[1])
    write_checkpoints(release, Path(sys.argv[2]))
    write_names(release, promises.observe(release / "mixed"))
