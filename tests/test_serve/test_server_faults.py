"""Every request ends in a whole answer or an explicit error, and none harms another."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from benchmarks.harness import server
from live import KEY, Live, eventually, live_server
from serve.engine.generation import Generation


def long_context(tiny):
    return tiny(max_position_embeddings=32768)


def send(live, **fields):
    body = json.dumps({"prompt": "a", "max_tokens": 2000, "ignore_eos": True} | fields)
    connection = socket.create_connection(("127.0.0.1", live.port))
    head = f"POST /v1/completions HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


class Gate:
    """Lets the engine take only as many steps as the test allows."""

    def __init__(self, engine):
        self.permits, step = threading.Semaphore(0), engine.step
        engine.step = lambda: step() if self.permits.acquire(timeout=0.01) else []

    def open(self):
        self.permits.release(1_000_000)


def test_a_failure_in_one_of_32_streams_ends_only_that_one(tiny, monkeypatch, caplog):
    append = Generation.append

    def failing(self, *arguments):
        if self.params.seed == 13 and len(self.tokens) - len(self.prompt) == 2:
            raise RuntimeError("planted")
        return append(self, *arguments)

    monkeypatch.setattr(Generation, "append", failing)
    with live_server(tiny()) as live, ThreadPoolExecutor(32) as pool:
        gate = Gate(live.engine)
        streams = pool.map(lambda seed: live.events(seed=seed), range(32))
        live.wait_for(num_requests_waiting=32)
        gate.open()
        endings = [events[-1] for events in streams]
        assert "planted" in endings.pop(13)["error"]["message"] and "planted" in caplog.text
        assert [ending["choices"][0]["finish_reason"] for ending in endings] == ["length"] * 31
        with pytest.raises(openai.InternalServerError, match="planted"):
            live.openai.completions.create(model="tiny", prompt="a", seed=13, extra_body={"ignore_eos": True})
        live.wait_until_idle()


def test_under_overload_every_request_is_answered(tiny):
    with live_server(tiny(), max_num_seqs=2, max_queued=2) as live, ThreadPoolExecutor(20) as pool:
        gate = Gate(live.engine)
        pending = pool.map(lambda _: live.events(), range(20))
        live.wait_for(requests_rejected_total=16)
        assert live.http.get("/health").status_code == 200
        gate.open()
        results = list(pending)
        refused = [result for result in results if isinstance(result, httpx.Response)]
        assert [(each.status_code, each.headers["retry-after"]) for each in refused] == [(429, "1")] * 16
        assert [result[-1]["choices"][0]["finish_reason"] for result in results if isinstance(result, list)] == [
            "length"
        ] * 4
        live.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_the_client_leaves(tiny, stream):
    with live_server(long_context(tiny), max_num_seqs=1) as live:
        gate, running = Gate(live.engine), send(live, stream=stream)
        live.wait_for(num_requests_waiting=1)
        gate.permits.release(3)
        queued = send(live, stream=stream)
        live.wait_for(generation_tokens_total=3, num_requests_waiting=1)
        queued.close()
        live.wait_for(num_requests_running=1, num_requests_waiting=0)
        running.close()
        live.wait_until_idle()  # without another step
        assert live.metric("sequences_ended_total") == 2


def test_when_the_engine_dies_streams_are_told_and_health_fails(tiny):
    with live_server(tiny()) as live, ThreadPoolExecutor(2) as pool:
        Gate(live.engine)
        streamed, whole = pool.submit(live.events), pool.submit(live.events, stream=False)
        live.wait_for(num_requests_waiting=2)
        live.engine.step = lambda: 1 / 0
        assert "engine has died" in streamed.result()[-1]["error"]["message"]
        assert whole.result().status_code == live.http.get("/health").status_code == live.events().status_code == 503
        eventually(lambda: live.status == [1])


def test_requests_that_outlast_the_drain_are_told(tiny):
    with live_server(tiny()) as live, ThreadPoolExecutor(1) as pool:
        Gate(live.engine)
        streamed = pool.submit(live.events)
        live.wait_for(num_requests_waiting=1)
        live.server.stop()
        live.server.stop()
        assert "shutting down" in streamed.result()[-1]["error"]["message"]


def test_sigterm_drains_a_real_process_whose_key_comes_from_the_environment(tiny, monkeypatch):
    monkeypatch.setitem(os.environ, "FP8KIT_API_KEY", KEY)
    with server(long_context(tiny), "--served-model-name", "tiny") as (process, port):
        assert httpx.get(f"http://127.0.0.1:{port}/v1/models").status_code == 401
        request = {"model": "tiny", "prompt": "a", "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
        stream = Live(port).openai.completions.create(stream=True, stream_options={"include_usage": True}, **request)
        next(stream)
        process.send_signal(signal.SIGTERM)
        *_, last, usage = stream
        assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("length", 3000)
        assert process.wait(30) == 0
