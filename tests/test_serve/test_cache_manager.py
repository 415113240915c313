"""The cache manager under its scheduler, against a device that remembers which prefix each slot and row came from."""

import random
from collections import Counter

import pytest

from serve.engine.cache.manager import KEPT_CONVERSATIONS, CacheManager
from serve.engine.cache.pool import Pool
from serve.engine.cache.snapshots import Snapshots
from serve.engine.scheduler import Scheduler
from serve.model.groups import CacheGroup, peak_blocks
from serve.runtime.sequence import PENDING, Sequence

PAGE = 4
FULL, SLIDING, CHUNKED = CacheGroup(), CacheGroup(6), CacheGroup(10, chunked=True)
LAYOUTS = [
    [FULL],
    [SLIDING],
    [CHUNKED, FULL],
    [FULL, SLIDING, SLIDING],
    [CacheGroup(1), CacheGroup(9), CacheGroup(8, True)],
]
LONGEST = 64


def seen(group, position):
    if not group.window:
        return range(position + 1)
    if group.chunked:
        return range(position - position % group.window, position + 1)
    return range(max(position + 1 - group.window, 0), position + 1)


class Device:
    """It knows only what it is sent: a row's table, new blocks, copies and drawn tokens."""

    def __init__(self, groups, stateful):
        self.groups, self.stateful = groups, stateful
        self.slots, self.states, self.tables, self.drawn = {}, {}, {}, {}

    def slot(self, row, index, position):
        return self.tables[row][position // PAGE * len(self.groups) + index], position % PAGE

    def run(self, chunks, copies, pool):
        """Each chunk comes with its scope and the tokens before it. All write before any reads."""
        for source, target in copies:
            self.states[target] = self.states[source]
        reads = []
        for scope, before, chunk in chunks:
            row = chunk.row
            self.tables[row] = self.tables.get(row, [])[: chunk.sent] + chunk.blocks[chunk.sent :]
            assert all(0 <= block < pool.total for block in self.tables[row])
            text = [*before, *(self.drawn[row] if token == PENDING else token for token in chunk.tokens)]
            if self.stateful:
                assert not chunk.start or self.states[row] == (scope, before)
                self.states[row] = scope, text
            for index, group in enumerate(self.groups):
                for position in range(chunk.start, len(text)):
                    slot = self.slot(row, index, position)
                    assert pool._users[slot[0]] == 1 and slot[0] not in pool._key_of  # nothing shared is written
                    self.slots[slot] = scope, index, text[: position + 1]
                for position in range(seen(group, chunk.start).start, len(text)):
                    reads.append((self.slot(row, index, position), (scope, index, text[: position + 1])))
        for slot, expected in reads:
            assert self.slots[slot] == expected


def next_token(text):
    return sum(text) % 2


def assert_none_lost(pool, users):
    assert pool._users == users
    assert sorted([*users, *pool._blank, *pool._idle, *pool._doubtful]) == list(range(pool.touched))
    assert pool.touched <= pool.total
    assert {place: key for key, place in pool._by_key.items()} == pool._key_of


def assert_accounts(cache, running, step_tokens):
    users, width = Counter(), len(cache.groups)
    for sequence in running:
        cells = enumerate(sequence.blocks)
        held = [block for cell, block in cells if cell // width >= sequence.first_pages[cell % width]]
        assert len(held) + sequence.reserved <= peak_blocks(cache.groups, LONGEST, step_tokens, PAGE)
        users.update(held)
    assert_none_lost(cache.pool, users)
    assert cache._reserved == sum(sequence.reserved for sequence in running)
    if cache.snapshots:
        assert cache.snapshots._following.keys() <= set(running)
        assert_none_lost(cache.snapshots.pool, Counter(cache.snapshots._following.values()))


def new_request(rng, texts):
    """It mostly branches off an earlier text, and now and then in another scope."""
    base = rng.choice(texts)
    prompt = base[: rng.choice([len(base), rng.randint(0, len(base))])] + rng.choices((0, 1), k=rng.randint(1, 30))
    sequence = Sequence(prompt[: LONGEST - 4], scope=rng.choice([b"a", b"a", b"a", b"b"]))
    texts.append(sequence.tokens)
    return sequence, min(len(sequence.tokens) + rng.randint(1, 40), LONGEST)


def simulate(seed):
    """Returns what happened in it."""
    rng, events = random.Random(seed), Counter()
    groups, stateful, overlap = rng.choice(LAYOUTS), rng.random() < 0.5, rng.random() < 0.5
    rows, step_tokens = rng.randint(1, 5), rng.randint(1, 24)
    least = peak_blocks(groups, LONGEST, step_tokens, PAGE)
    pool = Pool(least + rng.choice([0, 3, least // 2, least, 4 * least]), rng.choice([None, 0, 5]))
    snapshots = Snapshots(rows, rng.randint(1, 8), rng.choice([None, 1])) if stateful else None
    cache = CacheManager(pool, PAGE, groups, step_tokens, snapshots=snapshots)
    scheduler, device = Scheduler(cache, rows, step_tokens, depth=rng.randint(8, 80)), Device(groups, stateful)
    ends, texts, in_flight = {}, [[]], []
    for clock in range(5000):
        if clock < 60 and rng.random() < 0.3:
            sequence, ends[sequence] = new_request(rng, texts)
            scheduler.add(sequence)
        if ends and rng.random() < 0.02:
            scheduler.remove(leaver := rng.choice(list(ends)))
            del ends[leaver]
            events["aborts"] += 1
        if clock >= 60 and not ends:
            break
        oldest = scheduler.running[:1]
        step = scheduler.schedule()
        assert [sequence for sequence, _ in step[: len(oldest)]] == oldest  # it always advances
        assert step or not scheduler.waiting or scheduler.waiting[0].pending
        assert len({chunk.row for _, chunk in step} & set(range(rows))) == len(step)
        spare = step_tokens - sum(len(chunk.tokens) for _, chunk in step)
        assert spare >= 0

        chunks, guesses = [], {}
        for sequence, chunk in step:
            guessed = []
            if not (stateful or overlap) and chunk.start == len(sequence.tokens) - 1:
                guessed = rng.choices(
                    (0, 1), k=min(rng.randint(0, 9), spare, ends[sequence] - 1 - len(sequence.tokens))
                )
                if not cache.grow(sequence, len(sequence.tokens) + len(guessed)):
                    guessed = []
            spare -= len(guessed)
            guesses[sequence] = guessed
            chunks.append(
                (sequence.scope, sequence.tokens[: chunk.start], chunk._replace(tokens=chunk.tokens + guessed))
            )
        assert_accounts(cache, scheduler.running, step_tokens)
        device.run(chunks, snapshots.take_copies() if snapshots else [], pool)

        if stateful and rng.random() < 0.02:  # the step failed, after it had moved the states on
            for sequence, _ in reversed(step):
                scheduler.preempt(sequence)
                events["restarts"] += 1
            step = []
        drawn = []
        for sequence, chunk in step:
            cache.advance(sequence, len(chunk.tokens))
            text = sequence.tokens + [device.drawn.get(chunk.row)] * sequence.pending
            assert chunk.logits == (sequence.computed == len(text))
            if not chunk.logits:
                continue
            for guess in guesses[sequence]:
                if guess != next_token(text):
                    events["wrong guesses"] += 1
                    break
                text.append(guess)
                sequence.tokens.append(guess)
                cache.advance(sequence, 1)
            device.drawn[chunk.row] = next_token(text)
            sequence.pending += 1
            drawn.append((sequence, next_token(text)))
            if len(text) + 1 == ends[sequence]:
                scheduler.remove(sequence)
        if overlap:
            drawn, in_flight = in_flight, drawn
        for sequence, token in drawn:
            sequence.pending -= 1
            sequence.tokens.append(token)
            if len(sequence.tokens) == ends.get(sequence):
                del ends[sequence]
    assert not ends
    assert_accounts(cache, [], step_tokens)
    kind = "states" if stateful else "windows" if groups != [FULL] else "full"
    events[f"reused, {kind}"] += scheduler.reused_tokens
    events[f"preempted, {kind}"] += scheduler.preemptions - events["restarts"]
    return events


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)], ids=str)
def test_no_block_or_row_is_lost_or_shared_wrongly(seeds):
    events = sum(map(simulate, seeds), Counter())
    assert len(events) == 9 and min(events.values()) > 5, events


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (CacheManager, "_first_page", lambda _self, group, page: max(page - 1, 0) if group.window else 0),
        (CacheManager, "_reusable_pages", lambda _self, _sequence, known: known),
        (Snapshots, "restore", lambda *_: None),
        (Snapshots, "release", lambda *_: None),
    ],
)
def test_the_simulation_finds_planted_faults(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, KeyError, ValueError)):
        for seed in range(60):
            simulate(seed)


def scheduler_for(groups=(FULL,), total=10_000, keep=None, snapshots=0, step_tokens=32):
    saved = Snapshots(8, snapshots) if snapshots else None
    return Scheduler(CacheManager(Pool(total, keep), PAGE, list(groups), step_tokens, snapshots=saved), 8, step_tokens)


def serve(scheduler, *prompts, answer=0):
    """Each is answered with so many sevens. Returns the tokens that the last one reused."""
    ends = {Sequence(list(prompt)): len(prompt) + answer for prompt in prompts}
    scheduler.waiting += ends
    while step := scheduler.schedule():
        for sequence, chunk in step:
            scheduler.cache.advance(sequence, len(chunk.tokens))
            sequence.tokens += [7] * chunk.logits
            if len(sequence.tokens) > ends[sequence]:
                scheduler.remove(sequence)
    assert not scheduler.waiting
    return list(ends)[-1].cached_tokens


KINDS = {
    "windows": {"groups": [FULL, SLIDING, CHUNKED]},
    "windows alone": {"groups": [SLIDING]},
    "states": {"snapshots": 8},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_reuses_the_answer_or_if_that_was_rewritten_the_prompt(kind):
    scheduler = scheduler_for(**KINDS[kind], keep=0)  # so that whatever may be evicted is
    serve(scheduler, [1] * 200, answer=50)
    assert serve(scheduler, [1] * 200 + [7] * 50 + [2] * 10) == 248
    assert serve(scheduler, [1] * 197 + [3] * 60) == 192


@pytest.mark.parametrize("kind", KINDS)
def test_a_system_prompt_is_kept_once_a_second_request_has_shared_it(kind):
    scheduler = scheduler_for(**KINDS[kind], keep=0)
    reused = [serve(scheduler, [1] * 100 + [question] * 100, answer=9) for question in range(2, 22)]
    assert reused[2:] == [100] * 18


def test_answers_to_one_prompt_share_its_prefill_through_a_snapshot():
    scheduler = scheduler_for(snapshots=8)
    serve(scheduler, *[[1] * 1001] * 8, answer=3)
    assert scheduler.admitted_tokens - scheduler.reused_tokens < 1001 + 7 * 32


def test_a_full_batch_of_answers_does_not_evict_a_system_prompts_snapshot():
    scheduler = scheduler_for(snapshots=6)
    serve(scheduler, [1] * 108)
    serve(scheduler, *([user] for user in range(2, 10)), answer=100)
    assert serve(scheduler, [1] * 100 + [2] * 50) == 100


def test_a_long_prompt_takes_a_window_and_a_chunk_and_evicts_no_other_prefix():
    scheduler = scheduler_for([SLIDING], total=20)
    serve(scheduler, [1] * 41)
    serve(scheduler, [2] * 5000)
    assert serve(scheduler, [1] * 50) == 40


def test_users_who_take_turns_keep_their_prefixes_however_little_is_kept_at_first():
    def turns(users):
        scheduler = scheduler_for(keep=1)
        return [[serve(scheduler, [user] * (201 + 20 * turn)) for user in range(users)] for turn in range(4)]

    assert turns(KEPT_CONVERSATIONS)[1:] == [[length] * KEPT_CONVERSATIONS for length in (200, 220, 240)]
    assert turns(20)[2:] == [[220] * 20, [240] * 20]  # once they have been missed


@pytest.mark.parametrize("kind", ["windows", "states"])
def test_prefixes_that_nobody_comes_back_for_do_not_spread_over_untouched_memory(kind):
    scheduler = scheduler_for(**KINDS[kind], keep=5)
    for token in range(100):
        serve(scheduler, [token] * 200)
    assert (
        scheduler.cache.pool.touched
        <= (KEPT_CONVERSATIONS + 1) * peak_blocks(scheduler.cache.groups, 200, 32, PAGE) + 6
    )
