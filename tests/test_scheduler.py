"""Seeded property tests. A dict stands in for the cache, and remembers which prefix each slot was computed from."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from serve.blocks import BlockManager
from serve.scheduler import Scheduler
from serve.sequence import Sequence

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
@given(REQUESTS, st.integers(8, 30), st.integers(1, 6), st.integers(1, 24), st.integers(0, 30))
def test_no_leak_double_use_or_starvation(requests, total, max_sequences, max_tokens, keep):
    blocks = BlockManager(total, PAGE, keep)
    scheduler = Scheduler(blocks, max_sequences, max_tokens)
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
        assert [sequence for sequence, _ in step] == alive[: len(step)]  # in order of arrival
        assert bool(step) == bool(alive)  # the oldest always advances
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


def test_old_prefixes_do_not_spread_over_untouched_memory():
    blocks, touched = BlockManager(1000, PAGE, keep=10), set()
    for token in range(200):
        sequence = Sequence([token] * 3 * PAGE)
        assert blocks.admit(sequence)
        blocks.advance(sequence, 3 * PAGE)
        touched.update(sequence.blocks)
        blocks.release(sequence)
    assert len(touched) == 10
