"""Proves by value that the server runs a tiny model as transformers does."""

import torch

from census import weights_in_transformers
from models import TOKENS, runner_for
from serve.runtime.sequence import Chunk

SEQUENCES = [TOKENS, TOKENS[::-1][:31], TOKENS[7:30]]  # each is longer than the census models' windows
# Each step's runs, as (sequence, tokens): chunked prompts beside decoding, then decoding alone.
STEPS = [
    [(0, 17), (1, 9)],
    [(1, 12), (2, 1), (0, 10)],
    [(0, 9), (2, 15)],
    [(2, 3), (1, 6)],
    *[[(0, 1), (1, 1), (2, 1)]] * 4,
]


def stepped_logits(runner):
    done, logits = [0, 0, 0], [[], [], []]
    for runs in STEPS:
        chunks = [
            Chunk(SEQUENCES[row][done[row] :][:count], done[row], [3 * row + 2, 3 * row, 3 * row + 1], count, row=row)
            for row, count in runs
        ]
        for (row, count), rows in zip(runs, runner.run(chunks).split([count for _, count in runs]), strict=True):
            logits[row].append(rows.to("cpu", copy=True))
            done[row] += count
    return torch.cat([rows for each in logits for rows in each])


@torch.no_grad()
def plain_logits(model):
    return torch.cat([model(input_ids=torch.tensor([each]), use_cache=False).logits[0] for each in SEQUENCES])


def assert_rows_close(actual, expected, tolerance=5e-4):
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def assert_served(out, **settings):
    """Returns the mode."""
    runner = runner_for(out, weight_only=True, max_model_len=64, **settings)
    try:
        assert_rows_close(stepped_logits(runner), plain_logits(weights_in_transformers(out)))
    finally:
        runner.close()
    return runner.model.spec.mode
