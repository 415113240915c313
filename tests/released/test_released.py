"""What has been released keeps working. Add to these tests; do not change them."""

import json

import fp8_format
import fp8_kernels
import quantize
import serve
from foreign import dialect
from models import assert_tight, served_logits, transformers_logits
from quantize.recipe import load_recipe

RECIPE = """
weights: tensor
activations: static
rounding: compensated
equalise: true
kv_cache: true
keep_worst: 1
ignore: [down_proj]
format: fp8
calibration: owner/dataset
calibration_split: train
calibration_config: default
samples: 8
max_length: 64
text_column: text
"""


def test_a_version_1_checkpoint_opens(tiny, tmp_path):
    fp8, exact = dialect(tiny(), tmp_path, "ct channel")
    (fp8 / "fp8kit.json").write_text(json.dumps({"format_version": 1, "source": "a/b", "revision": None, "files": []}))
    assert_tight(served_logits(fp8, weight_only=True), transformers_logits(exact))


def test_a_recipe_with_every_key_opens(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    assert len(load_recipe(tmp_path / "recipe.yaml").as_file()) >= 14


def test_the_public_names():
    released = {
        fp8_format: "Fp8KitError",
        fp8_kernels: "PackedWeight pack_weight quantize_activations scaled_mm",
        quantize: "quantize",
        serve: "LLM CompletionOutput RequestOutput SamplingParams TokenLogprobs",
    }
    assert all(hasattr(package, name) for package, names in released.items() for name in names.split())
