"""No client learns another's prompt from the cache, by the figure that it is told or by the work that is saved."""

import uuid

import httpx
import pytest

from live import KEY, live_server

OTHER_KEY = "another-key"
BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, tokens, heads, head_dim, float32
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def guarded(tiny):
    with live_server(tiny(), keys=(KEY, OTHER_KEY, " ")) as live:
        yield live


@pytest.fixture(scope="module")
def unguarded(tiny):
    with live_server(tiny(), keys=()) as live:
        yield live


def post(live, route, body, headers):
    """With no key of its own. There is no TLS, so no certificates need loading."""
    return httpx.post(f"http://127.0.0.1:{live.port}{route}", json=body, headers=headers, verify=False)


def second_request(live, route, first, second):
    """Two clients send one new prompt. Returns the tokens that the second reused, and those that it was told of."""
    text = uuid.uuid4().hex + "."
    prompt = {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}
    for client in (first, second):
        before = live.engine.scheduler.reused_tokens
        headers = {"Authorization": f"Bearer {client['key']}"} if "key" in client else {}
        fields = {name: value for name, value in client.items() if name != "key"}
        usage = post(live, route, prompt | fields | {"max_tokens": 1}, headers).json()["usage"]
    reused = live.engine.scheduler.reused_tokens - before
    assert reused in (0, (usage["prompt_tokens"] - 1) // 16 * 16)
    return reused, usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"key": OTHER_KEY}),
        ({"user": "a"}, {"user": "a", "key": OTHER_KEY}),
        ({"user": "a"}, {"user": "b"}),
        ({"user": "a"}, {}),
        ({}, {"user": "a"}),
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
        ({"cache_salt": "a"}, {}),
        ({"cache_salt": "a"}, {"user": "a"}),
        ({"user": "ab", "cache_salt": "c"}, {"user": "a", "cache_salt": "bc"}),
    ],
    ids=str,
)
def test_another_key_user_or_salt_reuses_nothing(guarded, route, first, second):
    assert second_request(guarded, route, {"key": KEY} | first, {"key": KEY} | second) == (0, 0)


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize("fields", [{}, {"user": "a"}, {"user": 7}, {"user": "a", "cache_salt": "b"}], ids=str)
def test_one_client_reuses_its_prefix_and_is_told(guarded, route, fields):
    client = {"key": OTHER_KEY} | fields
    reused, told = second_request(guarded, route, client, client)
    assert told == reused >= 32


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, (32, 0)),
        ({}, {"user": "", "cache_salt": ""}, (32, 0)),
        ({"key": "EMPTY"}, {"key": "EMPTY"}, (32, 0)),  # as every stranger's client library sends
        ({"key": "mine"}, {"key": "yours"}, (0, 0)),
        ({"key": "mine"}, {}, (0, 0)),
        ({"user": "a"}, {}, (0, 0)),
        ({}, {"user": "a"}, (0, 0)),
        ({"user": "a"}, {"user": "a"}, (32, 32)),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, (32, 32)),
    ],
    ids=str,
)
def test_a_server_without_keys_tells_only_a_client_with_a_name(unguarded, first, second, expected):
    assert second_request(unguarded, TEXT, first, second) == expected


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer {OTHER_KEY}"}, 200),
        ({"x-api-key": OTHER_KEY}, 200),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": f"Bearer {KEY}{OTHER_KEY}"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({}, 401),
    ],
    ids=str,
)
def test_each_of_several_keys_lets_in_but_a_blank_one_does_not(guarded, headers, status):
    for route in (TEXT, "/tokenize"):
        assert post(guarded, route, {"prompt": "a"}, headers).status_code == status


def test_a_preempted_answer_does_not_count_its_own_blocks_as_cached(tiny):
    cramped = {"kv_cache_memory_bytes": 8 * BLOCK_BYTES, "max_model_len": 96, "dtype": "float32"}
    with live_server(tiny(), **cramped) as live:
        body = {"prompt": [[token] * 20 for token in range(3)], "max_tokens": 70, "ignore_eos": True}
        usage = live.http.post(TEXT, json=body).json()["usage"]
        assert live.engine.scheduler.preemptions and live.engine.scheduler.reused_tokens
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (60, 0)


def test_responses_tells_of_the_same_cached_tokens_after_a_preemption(guarded, monkeypatch):
    scheduler = guarded.engine.scheduler
    schedule, before = scheduler.schedule, scheduler.preemptions

    def preempting():
        if scheduler.preemptions == before and scheduler.running and len(scheduler.running[0].tokens) > 64:
            scheduler.preempt(scheduler.running[0])
        return schedule()

    body = {"input": "A question", "temperature": 0, "max_output_tokens": 80, "user": "preempted"}
    first = guarded.http.post("/v1/responses", json=body).json()["usage"]
    monkeypatch.setattr(scheduler, "schedule", preempting)
    second = guarded.http.post("/v1/responses", json=body).json()["usage"]
    assert scheduler.preemptions == before + 1 and first["input_tokens"] == second["input_tokens"] == 29
    assert [usage["input_tokens_details"]["cached_tokens"] for usage in (first, second)] == [0, 16]


@pytest.mark.parametrize(("client", "counted"), [({}, (0, 0)), ({"key": "EMPTY"}, (0, 0)), ({"user": "a"}, (68, 32))])
def test_the_metrics_confirm_no_guess_at_a_strangers_prompt(unguarded, client, counted):
    names = ("prefix_cache_queries_total", "prefix_cache_hits_total")
    before = [unguarded.metric(name) for name in names]
    assert second_request(unguarded, TEXT, client, client)[0] == 32
    assert tuple(unguarded.metric(name) - old for name, old in zip(names, before, strict=True)) == counted
