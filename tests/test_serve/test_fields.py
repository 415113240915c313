"""Fields that clients send: those that count, those that are ignored, and the usage and metrics that come back."""

import json

import pytest

from fp8kit import LLM, Fp8KitError, SamplingParams
from live import live_server
from scripted import recite, speaking
from serve.api.protocols import body as bodies
from serve.chat.answers import Answer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASKS = {CHAT: {"messages": [{"role": "user", "content": "Go on " * 8}]}, TEXT: {"prompt": "a"}}


@pytest.fixture(scope="module")
def live(tiny, tmp_path_factory):
    with live_server(speaking(tiny(), tmp_path_factory.mktemp("fields"), thinking="free")) as live:
        yield live


def say(live, text):
    recite(live.engine, live.frontend.tokenizer.encode(text, special_tokens=False))


def post(live, route, **fields):
    return live.http.post(route, json=ASKS[route] | fields)


def chunks(live, route, **fields):
    lines = post(live, route, stream=True, **fields).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def both_ways(live, route, **fields):
    """The reasoning and the text, which must be the same streamed and whole."""

    def said(choices):
        parts = [choice.get("delta") or choice.get("message") or {"content": choice["text"]} for choice in choices]
        return tuple("".join(part.get(name) or "" for part in parts) for name in ("reasoning", "content"))

    whole = said(post(live, route, **fields).json()["choices"])
    assert said(chunk["choices"][0] for chunk in chunks(live, route, **fields)) == whole
    return whole


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_fields_that_ask_for_nothing_leave_the_answer_as_it_is(live, route):
    say(live, "Nine.")
    fields = {"store": True, "echo": False, "use_beam_search": False, "priority": 0, "length_penalty": 1}
    fields |= {"cache_salt": "a", "keep_alive": "5m", "cache_prompt": True, "prompt_cache_retention": "24h"}
    fields |= {"verbosity": "low", "include_stop_str_in_output": False, "include_reasoning": True, "metadata": {}}
    fields |= {"stream_options": {"include_obfuscation": True}, "spaces_between_special_tokens": False}
    assert both_ways(live, route, **fields) == ("", "Nine.")


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        (CHAT, "use_beam_search", True),
        (CHAT, "echo", True),
        (CHAT, "add_special_tokens", True),
        (CHAT, "functions", [{"name": "f"}]),
        (CHAT, "thinking_token_budget", 0),
        (CHAT, "repetition_detection", {"max_pattern_size": 4}),
        (CHAT, "logprob_token_ids", [1]),
        (CHAT, "guided_json", {}),
        (TEXT, "add_special_tokens", False),
        (TEXT, "suffix", "end"),
        (TEXT, "best_of", 2),
        (TEXT, "prompt_logprobs", 0),
        (TEXT, "bad_words", ["a"]),
        ("/tokenize", "chat_template", "{{ 1 }}"),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(live, route, name, value):
    response = live.http.post(route, json=ASKS.get(route, ASKS[CHAT]) | {name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, name, "unsupported_parameter")


def test_an_unknown_field_is_logged_once_by_its_name_alone(live, caplog, monkeypatch):
    monkeypatch.setattr(bodies, "_logged", set())

    def logged(**fields):
        caplog.clear()
        assert live.http.post(TEXT, content=json.dumps({"prompt": "a", "max_tokens": 1} | fields)).status_code == 200
        return [record.getMessage() for record in caplog.records if record.name == bodies.logger.name]

    assert logged(temprature="secret") == ["the request field 'temprature' is ignored"]
    assert logged(temprature="secret") == []
    (line,) = logged(**{"a\nERROR \x1b[2J\ud800%s" + "x" * 5000: 1})
    assert line.isascii() and line.isprintable() and len(line) < 200
    assert len(logged(**{f"name{index}": 1 for index in range(1000)})) == 254


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_what_stopped_an_answer_can_be_kept(live, route):
    say(live, "one, two; three")
    assert both_ways(live, route, stop="wo") == ("", "one, t")
    assert both_ways(live, route, stop="wo", include_stop_str_in_output=True) == ("", "one, two")
    assert both_ways(live, route, stop_token_ids=[ord(";")]) == ("", "one, two")
    assert both_ways(live, route, stop_token_ids=[ord(";")], include_stop_str_in_output=True) == ("", "one, two;")
    assert both_ways(live, route, include_stop_str_in_output=True) == ("", "one, two; three")


def test_reasoning_can_be_left_out_and_is_still_counted(live):
    say(live, "<think>Hmm</think>Nine.")
    assert both_ways(live, CHAT) == ("Hmm", "Nine.")
    assert both_ways(live, CHAT, include_reasoning=False) == ("", "Nine.")
    usage = post(live, CHAT, include_reasoning=False).json()["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 5  # with its two markers


@pytest.mark.parametrize("stop", [[], ["Hmm!"]])
@pytest.mark.parametrize(
    ("answer", "shown"), [("<think>Hmm</think>Nine.", "Nine."), ("<think>Hmm", ""), (" Nine.", " Nine.")]
)
def test_reasoning_that_is_left_out_has_no_logprobs(live, answer, shown, stop):
    say(live, answer)
    fields = {"include_reasoning": False, "logprobs": True, "stop": stop}
    streamed = [chunk["choices"][0] for chunk in chunks(live, CHAT, **fields)]
    for choices in (post(live, CHAT, **fields).json()["choices"], streamed):
        tokens = "".join(score["token"] for choice in choices for score in choice["logprobs"]["content"])
        assert tokens.removesuffix("</s>") == shown


def test_the_servers_template_variables_yield_to_a_requests(tiny, tmp_path):
    folder, asked = speaking(tiny(), tmp_path), ASKS[CHAT]["messages"]
    llm = LLM(folder, default_chat_template_kwargs='{"greeting": "Hello"}')
    for own, start in (({}, "Hello[user]"), ({"other": 1}, "Hello[user]"), ({"greeting": "Hi"}, "Hi[user]")):
        (result,) = llm.chat(asked, SamplingParams(max_tokens=1), chat_template_kwargs=own)
        assert bytes(result.prompt_token_ids[: len(start)]).decode() == start
    for given, words in (("[1]", "must be a JSON object"), ({"chat_template": "x"}, "cannot set 'chat_template'")):
        with pytest.raises(Fp8KitError, match=f"default_chat_template_kwargs {words}"):
            LLM(folder, default_chat_template_kwargs=given)


def test_chats_usage_gives_cached_and_reasoning_tokens_whole_and_streamed(live):
    say(live, "<think>Hmm</think>Nine.")
    first, second = (post(live, CHAT, n=2, user="counted").json()["usage"] for _ in range(2))
    prompt = live.http.post("/tokenize", json=ASKS[CHAT]).json()["count"]
    assert first["prompt_tokens_details"] == {"cached_tokens": 0}
    assert second == {
        "prompt_tokens": prompt,
        "completion_tokens": 22,
        "total_tokens": prompt + 22,
        "prompt_tokens_details": {"cached_tokens": (prompt - 1) // 16 * 16},
        "completion_tokens_details": {"reasoning_tokens": 10},
    }
    options = {"include_usage": True, "continuous_usage_stats": True}
    streamed = [chunk["usage"] for chunk in chunks(live, CHAT, n=2, user="counted", stream_options=options)]
    assert streamed[-2:] == [second, second] and {usage["prompt_tokens"] for usage in streamed} == {prompt}


def test_running_usage_does_not_count_every_answer_for_every_chunk(live, monkeypatch):
    say(live, "a")
    reads, usage = [], Answer.usage.fget
    monkeypatch.setattr(Answer, "usage", property(lambda answer: reads.append(1) or usage(answer)))
    options = {"include_usage": True, "continuous_usage_stats": True}
    assert chunks(live, TEXT, n=64, max_tokens=1, stream_options=options)[-1]["usage"]["completion_tokens"] == 64
    assert len(reads) <= 4 * 64


def test_answers_are_counted_by_how_they_finished_and_timed(live):
    def read():
        value = live.server.bridge.metrics.registry.get_sample_value
        finished = [value("fp8kit_request_success_total", {"finished_reason": why}) for why in ("stop", "length")]
        return [*finished, *(live.metric(f"e2e_request_latency_seconds_{part}") for part in ("count", "sum"))]

    say(live, "Nine.")
    before, first_tokens = read(), live.metric("time_to_first_token_seconds_sum")
    seconds = sum(post(live, TEXT, max_tokens=most).elapsed.total_seconds() for most in (9, 2, 3, -1))
    *counts, timed = (now - then for now, then in zip(read(), before, strict=True))
    assert counts == [1, 2, 3]
    assert live.metric("time_to_first_token_seconds_sum") - first_tokens < timed < seconds
