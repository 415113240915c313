"""The part `models` of `make gpu-check`: tiny models that run through transformers' forward, by value in bfloat16."""

import pytest
import torch

from census import weights_in_transformers
from models import TOKENS, assert_tight, distance, runner_for
from quantize import quantize
from serve.model.caches import spread
from serve.runtime import model_runner
from serve.runtime.sequence import Chunk
from test_card import SETTINGS, no_fallback, ops  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_fallback")]

WHOLE_MODEL = 0.03  # bfloat16 from float32, with transformers' roundings between our kernels. FP8 is past 0.05
SEQUENCES = TOKENS[:14], TOKENS[14:25]  # each is longer than the window
STEPS = [(0, 12)], [(0, 1), (1, 10)], [(0, 1), (1, 1)]  # of (sequence, tokens): a prefill, a mixed and a decode step
# Each token takes every expert: otherwise rounding could flip a choice, and right kernels would fail.
EVERY_EXPERT = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
KINDS = {  # the recipe and the config
    "gemma3": ("dynamic", {}),
    "deepseek_v3": ("block", EVERY_EXPERT),
    "qwen3_5": ("dynamic", {}),
}


def last_logits(runner):
    """Of each run of each step."""
    done, logits = [0, 0], []
    for runs in STEPS:
        chunks = [
            Chunk(SEQUENCES[row][done[row] :][:count], done[row], spread([row], runner.groups), 1, row=row)
            for row, count in runs
        ]
        logits.append(runner.run(chunks).to("cpu", copy=True))
        for row, count in runs:
            done[row] += count
    return torch.cat(logits)


@torch.no_grad()
def exact_logits(out):
    model = weights_in_transformers(out)
    first, second = (model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0] for tokens in SEQUENCES)
    return torch.stack([first[-3], first[-2], second[-2], first[-1], second[-1]])


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_quantized_and_served_on_the_card(ops, census, tmp_path, monkeypatch, kind):  # noqa: F811
    recipe, config = KINDS[kind]
    dialect = "fp8" if recipe == "block" else None  # so that a tiny model keeps its blocks
    source = census(kind, dtype=torch.bfloat16, **config)
    out = quantize(source, tmp_path / "fp8", recipe, format=dialect, device="cuda")
    exact, served = exact_logits(out), runner_for(out, **SETTINGS)
    assert (served.ops.name, served.model.spec.mode) == ("triton", "packed")
    apart = distance(last_logits(served), exact)
    assert served.graphs.buckets
    if ops.fp8_arithmetic:
        assert WHOLE_MODEL < apart < 0.2
        monkeypatch.setattr(model_runner, "check_kernels", lambda *_: [])  # the bound below judges these kernels
        served = runner_for(out, weight_only=True, enforce_eager=True, **SETTINGS)
    assert_tight(last_logits(served), exact, WHOLE_MODEL)
