"""How a step's tokens are shared out. test_cache_manager.py has the property test."""

import itertools

import pytest

from serve.engine.cache.manager import CacheManager
from serve.engine.cache.pool import Pool
from serve.engine.scheduler import Scheduler
from serve.model.groups import CacheGroup
from serve.runtime.sequence import Sequence


def roomy():
    return CacheManager(Pool(20_000), 4, [CacheGroup()], 512)


def prefill(scheduler):
    """One step. A sequence leaves with its last prompt token."""
    step = scheduler.schedule()
    for sequence, chunk in step:
        scheduler.cache.advance(sequence, len(chunk.tokens))
        if chunk.logits:
            scheduler.remove(sequence)
    return {sequence: len(chunk.tokens) for sequence, chunk in step}


@pytest.mark.parametrize(("length", "steps"), [(2, 1), (200, 1), (1000, 4)])
@pytest.mark.parametrize("paced", [False, True])
def test_a_short_request_passes_long_prefills(length, steps, paced):
    scheduler, short = Scheduler(roomy(), 8, 512, paced=paced), Sequence([9] * length)
    for token in range(3):
        scheduler.add(Sequence([token] * 15_000))
    prefill(scheduler)
    scheduler.add(short)
    assert sum(prefill(scheduler).get(short, 0) for _ in range(steps)) == length


def test_a_flood_of_short_requests_leaves_long_prefills_half_of_each_step():
    scheduler, tokens = Scheduler(roomy(), 64, 512), itertools.count()
    longs = [Sequence([next(tokens)] * 15_000) for _ in range(2)]
    scheduler.waiting += longs
    for _ in range(2 * 15_000 // 240):
        scheduler.waiting += [Sequence([next(tokens)] * 50) for _ in range(12)]
        prefill(scheduler)
    assert not {*longs} & {*scheduler.running, *scheduler.waiting}


def test_the_answers_to_one_prompt_still_share_its_prefill():
    scheduler, computed = Scheduler(roomy(), 64, 512), 0
    scheduler.waiting += [Sequence([1] * 5000) for _ in range(32)]
    while scheduler.running or scheduler.waiting:
        computed += sum(prefill(scheduler).values())
    assert computed < 5000 + 2 * 512


def test_a_paced_long_prompt_takes_about_as_many_tokens_as_the_others():
    scheduler, long = Scheduler(roomy(), 64, 512, paced=True), Sequence([0] * 15_000)
    taken = []
    scheduler.add(long)
    for others in (0, 1, 40, *[0] * 16):
        scheduler.waiting += [Sequence([1, 2]) for _ in range(others)]
        taken.append(prefill(scheduler)[long])
    assert taken == [512, 2, 41, *[2] * 15, 512]
    scheduler.waiting += [Sequence([1, 2]), *(Sequence([token] * 10_000) for token in range(600))]
    assert sum(prefill(scheduler).values()) == 512  # a burst loses no throughput


def test_chunks_shrink_as_attention_grows_costly():
    scheduler = Scheduler(roomy(), 8, 512, depth=1000)
    scheduler.add(Sequence([1] * 15_000))
    assert [sum(prefill(scheduler).values()) for _ in range(8)] == [512, 512, 256, 256, 256, 256, 171, 171]
