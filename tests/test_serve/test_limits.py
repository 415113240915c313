"""Limits come before work. These count the work; the load benchmark times it."""

import json
import signal
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness import server
from live import KEY, live_server
from serve import SamplingParams
from serve.api import limits
from serve.api import server as server_module
from serve.api.protocols.chat import ChatBody
from serve.chat import frontend

CONTEXT = 1 << 17
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def live(tiny):
    with live_server(tiny(max_position_embeddings=CONTEXT), max_queued=1024) as served:
        yield served


def refusal(response, status=400):
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 32000}, "max_tokens to 780"),
        ({"prompt": ["a"] * 8, "n": 128, "max_tokens": 20000}, "max_tokens to 16384"),
        ({"prompt": [1] * 100_000, "n": 128}, "split it"),
    ],
)
def test_a_request_that_would_hold_too_much_is_refused_before_any_sequence_is_made(live, monkeypatch, fields, words):
    monkeypatch.setattr(frontend, "Generation", None)
    assert words in refusal(live.http.post(f"/v1/{'chat/' * ('messages' in fields)}completions", json=fields))


def test_a_default_length_is_cut_to_the_limit_and_not_refused(live, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANSWER_LOGPROBS", 2 * 3 * 5)
    body = {"messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    choices = live.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in choices] == [(5, "length")] * 2


def test_logprobs_are_held_as_their_text_and_no_more(live):
    body = {"messages": HI, "n": 16, "logprobs": True, "top_logprobs": 20, "max_tokens": 60, "ignore_eos": True}
    tracemalloc.start()
    try:
        with live.http.stream("POST", "/v1/chat/completions", json=body) as response:
            size, peak = int(response.headers["content-length"]), tracemalloc.get_traced_memory()[1]
            assert len(json.loads(response.read())["choices"][15]["logprobs"]["content"][59]["top_logprobs"]) == 20
    finally:
        tracemalloc.stop()
    assert size > 1 << 20 and peak < 4 * size


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_an_overlong_prompt_is_not_tokenized_whole(live, monkeypatch, route):
    tokenizer, text, lengths = live.frontend.tokenizer, "EN" * 65_000 * 3, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how))
    body = {"prompt": text} if route == "completions" else {"messages": [{"role": "user", "content": text}]}
    assert f"maximum context length is {CONTEXT}" in refusal(live.http.post(f"/v1/{route}", json=body))
    assert CONTEXT < sum(lengths) < 1.2 * CONTEXT


def test_a_prompt_that_just_fits_is_tokenized_whole(live):
    assert len(live.frontend.encoder.encode("é" * (CONTEXT // 2 - 2) + "a", SamplingParams())) == CONTEXT - 2


@pytest.mark.parametrize("name", ["logit_bias", "stream_options", "chat_template_kwargs", "stop"])
def test_a_long_field_is_refused_before_it_is_validated(live, monkeypatch, name):
    monkeypatch.setattr(ChatBody, "model_validate", None)
    body = {"messages": HI, name: {f"word{index}": 1 for index in range(2000)}}
    assert f"{name} takes up to 1024" in refusal(live.http.post("/v1/chat/completions", json=body))


def test_a_body_of_many_values_is_refused_unparsed_but_brackets_in_text_are_text(live):
    for value in (b"[]", b'"word"'):
        assert "objects and strings" in refusal(live.http.post("/v1/completions", content=value * 200_000))
    body = {"prompt": "a", "max_tokens": 1, "user": '\\"[{' * 200_000}
    assert live.http.post("/v1/completions", json=body).status_code == 200


def test_a_short_request_does_not_wait_for_large_ones_to_be_prepared(live, monkeypatch):
    encode, release = live.frontend.encoder.encode, threading.Event()
    monkeypatch.setattr(
        live.frontend.encoder, "encode", lambda text, params: (text == "a" or release.wait()) and encode("a", params)
    )
    with ThreadPoolExecutor(8) as pool:
        large = [pool.submit(live.events, prompt="b" * size, max_tokens=1) for size in [100_000, 2_000_000] * 4]
        time.sleep(0.5)
        try:
            assert live.http.post("/v1/completions", json={"prompt": "a"}, timeout=30).status_code == 200
            assert not any(each.done() for each in large)
        finally:
            release.set()


def test_unfinished_bodies_hold_bounded_memory_for_a_bounded_time(live, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 150_000)
    monkeypatch.setattr(limits, "BODY_SECONDS", 3)
    large = {"prompt": "a", "max_tokens": 1, "user": "u" * 100_000}
    with socket.create_connection(("127.0.0.1", live.port)) as stalled:
        head = f"POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 200000\r\n\r\n"
        stalled.sendall(head.encode() + b" " * 100_000)
        time.sleep(0.3)
        assert "too many large" in refusal(live.http.post("/v1/completions", json=large), 429)
        assert live.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert b" 408 " in stalled.recv(100)
    assert live.http.post("/v1/completions", json=large).status_code == 200


def test_offsets_count_the_special_tokens_that_an_echoed_prompt_spells(live):
    body = {"prompt": "a</s>b", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = live.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a</s>b", [0, 0, 1, 5])


def test_offsets_advance_through_a_run_of_replacement_characters(live):
    body = {"prompt": "\ufffd" * 300, "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = live.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["text_offset"] == [0, *(at // 3 for at in range(900))]


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(3))
def test_an_idle_server_that_was_suspended_still_stops(tiny, attempt):
    with server(tiny()) as (process, _):
        time.sleep(1 + 0.03 * attempt)
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)  # past the end of the engine's timed wait for work
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGCONT)
        assert process.wait(20) == 0


def test_a_server_whose_step_never_ends_still_stops_and_tells_its_clients(tiny, monkeypatch, caplog):
    monkeypatch.setattr(server_module, "_GRACE_SECONDS", 0.1)
    exited = threading.Event()
    monkeypatch.setattr(server_module.os, "_exit", lambda _status: exited.set())
    with live_server(tiny()) as stuck, ThreadPoolExecutor(1) as pool:
        stuck.engine.step = lambda: (stuck.engine.busy and exited.wait(30) and []) or []
        streamed = pool.submit(stuck.events)
        stuck.wait_for(num_requests_waiting=1)
        stuck.server.stop()
        stuck.server.stop()
        assert "shutting down" in streamed.result()[-1]["error"]["message"]
        assert exited.wait(10) and "exits without it" in caplog.text
