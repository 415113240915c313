"""Images in the scheduler and the cache, and a tower's faster ops on a CPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fp8_kernels.cpu.library import usable_isas
from models import assert_tight, distance
from serve.engine.cache.manager import CacheManager
from serve.engine.cache.pool import Pool
from serve.engine.scheduler import Scheduler
from serve.model.groups import CacheGroup
from serve.model.images.encoded import EncodedImage, PlacedImage
from serve.model.images.host_ops import HostOps
from serve.runtime.sequence import Sequence

PAGE = 4


def prompt(*images, length=60, two_way=True):
    """Each image is (start, tokens, content)."""
    placed = []
    for start, count, content in images:
        runs = (range(count),) if two_way else ()
        image = EncodedImage([0] * count, np.arange(count), torch.zeros(1, count, 1), runs, None)
        placed.append(PlacedImage(start, content * 32, image))
    return Sequence([0] * length, images=tuple(placed))


def scheduler_for(step_tokens, **options):
    cache = CacheManager(Pool(1000), PAGE, [CacheGroup(), CacheGroup(6)], step_tokens)
    return Scheduler(cache, 8, step_tokens, **options)


def prefill(scheduler, *sequences):
    """Returns each step's chunks."""
    for sequence in sequences:
        scheduler.add(sequence)
    steps = []
    while scheduler.running or scheduler.waiting:
        steps.append(scheduler.schedule())
        assert steps[-1] and len(steps) <= sum(len(sequence.tokens) for sequence in sequences)
        for sequence, chunk in steps[-1]:
            scheduler.cache.advance(sequence, len(chunk.tokens))
            if chunk.logits:
                scheduler.remove(sequence)
    return steps


@pytest.mark.parametrize("step_tokens", [14, 15, 20, 33])
@pytest.mark.parametrize("options", [{}, {"depth": 5, "paced": True}], ids=str)
def test_no_chunk_ends_inside_an_image_whose_tokens_see_each_other(step_tokens, options):
    sequences = [prompt((start, 14, b"a"), (start + 14, 9, b"b"), (40, 13, b"c")) for start in (0, 3, 7)]
    sequences.append(prompt(length=200))
    for step in prefill(scheduler_for(step_tokens, **options), *sequences):
        assert sum(len(chunk.tokens) for _, chunk in step) < max(step_tokens + 1, 14 + len(sequences))
        for sequence, chunk in step:
            end = chunk.start + len(chunk.tokens)
            assert chunk.tokens and not any(placed.start < end < placed.end for placed in sequence.images)


@pytest.mark.parametrize(
    ("second", "reused"),
    [
        (prompt((10, 20, b"a")), 56),
        (prompt((10, 20, b"b")), 8),  # another picture with the same tokens
        (prompt((11, 20, b"a")), 8),
        (prompt(), 8),  # the placeholders as text
        (prompt((10, 20, b"a"), length=31), 8),  # the last whole page is inside the image
        (prompt((10, 20, b"a"), length=31, two_way=False), 28),
    ],
)
def test_an_image_is_part_of_its_prefix(second, reused):
    scheduler = scheduler_for(64)
    prefill(scheduler, prompt((10, 20, b"a")))
    prefill(scheduler, second)
    assert second.cached_tokens == reused


@pytest.mark.parametrize("isa", usable_isas())
def test_a_towers_functions_give_torchs_values_on_our_ops(isa):
    x, weight, bias = torch.randn(2, 37, 45), torch.randn(21, 45), torch.randn(21)
    q, k, v = torch.randn(3, 2, 37, 3, 10).transpose(2, 3)
    mask = torch.rand(37, 37) < 0.8

    def results():
        normed = F.layer_norm(x + 3, [45], weight[0], weight[1], 1e-3)
        masked = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        whole = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, scale=0.7, is_causal=False)
        return [
            F.linear(x, weight, bias),
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
            normed,
            x + x.flip(0),
            x + 2,
            masked,
            causal,
            whole,
        ]

    expected = results()
    with HostOps(isa, exact=True):
        exact = results()
    for ours, theirs in zip(exact, expected, strict=True):
        assert_tight(ours.reshape(-1, ours.shape[-1]), theirs.reshape(-1, ours.shape[-1]))
    assert not torch.equal(exact[-1], expected[-1])  # so it was ours
    with HostOps(isa, exact=False):
        apart = distance(F.linear(x, weight, bias), expected[0])
    assert 1e-3 < apart < 1e-2 if isa in ("avx512", "amx") else apart < 1e-6
