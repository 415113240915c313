"""Seeded property tests. A dict stands in for the cache, and remembers which prefix each slot was computed from."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve.engine.cache_manager import CacheManager
from serve.engine.scheduler import Scheduler
from serve.runtime.sequence import Sequence

PAGE = 4
REQUESTS = st.lists(
    st.fixed_dictionaries(
        {
            "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=20),  # two symbols: prefixes collide often
            "new": st.integers(1, 12),
            "arrives": st.integers(0, 15),
            "leaves": st.none() | st.integers(0, 30),
        }
    ),
    min_size=1,
    max_size=20,
)


@settings(max_examples=300)
@given(REQUESTS, st.integers(8, 30), st.integers(1, 6), st.integers(1, 24), st.integers(0, 30), st.integers(4, 40))
def test_no_leak_double_use_or_starvation(requests, total, max_sequences, max_tokens, keep, depth):
    blocks = CacheManager(total, PAGE, keep)
    scheduler = Scheduler(blocks, max_sequences, max_tokens, depth)
    sequences = {Sequence(list(request["prompt"])): request for request in requests}
    cache, alive, clock = {}, [], 0
    while alive or clock <= 15:
        for sequence, request in sequences.items():
            if request["arrives"] == clock:
                scheduler.add(sequence)
                alive.append(sequence)
            if sequence in alive and request["leaves"] == clock - request["arrives"]:
                scheduler.remove(sequence)
                alive.remove(sequence)
        clock += 1
        step = scheduler.schedule()
        assert bool(step) == bool(alive)
        assert len(step) <= max_sequences and sum(len(chunk.tokens) for _, chunk in step) <= max_tokens
        rows = {chunk.row for _, chunk in step}
        assert len(rows) == len(step) and rows <= set(range(max_sequences))
        users = Counter(block for sequence in alive for block in sequence.blocks)
        assert blocks.used == len(users) and all(0 <= block < total for block in users)

        for sequence, chunk in step:
            assert chunk.tokens
            for position in range(chunk.start, chunk.start + len(chunk.tokens)):
                assert users[chunk.blocks[position // PAGE]] == 1  # a shared block is never written
                cache[chunk.blocks[position // PAGE], position % PAGE] = sequence.tokens[: position + 1]
        for sequence, chunk in step:
            blocks.advance(sequence, len(chunk.tokens))
            for position in range(sequence.computed):
                assert cache[chunk.blocks[position // PAGE], position % PAGE] == sequence.tokens[: position + 1]
            assert chunk.logits == (sequence.computed == len(sequence.tokens))
            if chunk.logits:
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == len(sequences[sequence]["prompt"]) + sequences[sequence]["new"]:
                    scheduler.remove(sequence)
                    alive.remove(sequence)
        assert clock < 20 * 32 + 16
    assert blocks.used == 0
    whole = Sequence([9] * total * PAGE)
    assert blocks.admit(whole) and sorted(whole.blocks) == list(range(total))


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
    scheduler, short = Scheduler(CacheManager(20_000, PAGE), 8, 512, paced=paced), Sequence([9] * length)
    for token in range(3):
        scheduler.add(Sequence([token] * 15_000))
    prefill(scheduler)
    scheduler.add(short)
    assert sum(prefill(scheduler).get(short, 0) for _ in range(steps)) == length


def test_a_flood_of_short_requests_leaves_long_prefills_half_of_each_step():
    scheduler, tokens = Scheduler(CacheManager(20_000, PAGE), 64, 512), itertools.count()
    longs = [Sequence([next(tokens)] * 15_000) for _ in range(2)]
    scheduler.waiting += longs
    for _ in range(2 * 15_000 // 240):
        scheduler.waiting += [Sequence([next(tokens)] * 50) for _ in range(12)]
        prefill(scheduler)
    assert not {*longs} & {*scheduler.running, *scheduler.waiting}


def test_the_answers_to_one_prompt_still_share_its_prefill():
    scheduler, computed = Scheduler(CacheManager(20_000, PAGE), 64, 512), 0
    scheduler.waiting += [Sequence([1] * 5000) for _ in range(32)]
    while scheduler.running or scheduler.waiting:
        computed += sum(prefill(scheduler).values())
    assert computed < 5000 + 2 * 512


def test_a_paced_long_prompt_takes_about_as_many_tokens_as_the_others():
    scheduler, long = Scheduler(CacheManager(20_000, PAGE), 64, 512, paced=True), Sequence([0] * 15_000)
    taken = []
    scheduler.add(long)
    for others in (0, 1, 40, *[0] * 16):
        scheduler.waiting += [Sequence([1, 2]) for _ in range(others)]
        taken.append(prefill(scheduler)[long])
    assert taken == [512, 2, 41, *[2] * 15, 512]
    scheduler.waiting += [Sequence([1, 2]), *(Sequence([token] * 10_000) for token in range(600))]
    assert sum(prefill(scheduler).values()) == 512  # a burst loses no throughput


def test_chunks_shrink_as_attention_grows_costly():
    scheduler = Scheduler(CacheManager(20_000, PAGE), 8, 512, depth=1000)
    scheduler.add(Sequence([1] * 15_000))
    assert [sum(prefill(scheduler).values()) for _ in range(8)] == [512, 512, 256, 256, 256, 256, 171, 171]


@pytest.mark.parametrize(("reused", "kept"), [(False, 10), (True, 20)])
def test_old_prefixes_do_not_spread_over_untouched_memory(reused, kept):
    blocks, touched = CacheManager(1000, PAGE, keep=20), set()
    for token in [0] * reused + list(range(200)):
        sequence = Sequence([token] * 3 * PAGE)
        assert blocks.admit(sequence)
        blocks.advance(sequence, 3 * PAGE - sequence.computed)
        touched.update(sequence.blocks)
        blocks.release(sequence)
    assert len(touched) == kept
