"""Proves by value that the server runs a tiny model as transformers does."""

import operator

import torch

from census import weights_in_transformers
from models import TOKENS, runner_for
from serve.model.caches import spread
from serve.model.calls import Calls
from serve.model.tracing.graph import is_torch, is_view, times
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
    blocks = [spread([3 * row + 2, 3 * row, 3 * row + 1], runner.groups) for row in range(3)]
    for runs in STEPS:
        chunks = [
            Chunk(SEQUENCES[row][done[row] :][:count], done[row], blocks[row], count, row=row) for row, count in runs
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


def torch_ops_in_a_layer(runner):
    """Those that a CPU's program leaves to torch, and those that a card's would. From one mixer to the next."""
    nodes = [node for node in runner.model._forward.graph.nodes if node.op == "call_function" and not is_view(node)]
    has_convolutions = any(node.target is Calls.convolve for node in nodes)
    kinds = Calls.attend, Calls.convolve if has_convolutions else Calls.recur
    mixers = [index for index, node in enumerate(nodes) if node.target in kinds]
    ours = {times, operator.getitem, *filter(callable, vars(Calls).values())}
    left = [node for node in nodes[mixers[0] : mixers[-1]] if node.target not in ours]
    layers = max(len(mixers) - 1, 1)
    return round(sum(map(is_torch, left)) / layers), round(len(left) / layers)


def proved_runner(out, **settings):
    """It is closed."""
    runner = runner_for(out, weight_only=True, max_model_len=64, **settings)
    try:
        assert_rows_close(stepped_logits(runner), plain_logits(weights_in_transformers(out)))
    finally:
        runner.close()
    return runner


def assert_served(out, **settings):
    """Returns the mode."""
    return proved_runner(out, **settings).model.spec.mode
