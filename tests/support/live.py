"""A real server on loopback, inside the test's process so that faults can be planted in it."""

import contextlib
import json
import threading
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from serve.api.server import Server
from serve.chat.frontend import open_model
from serve.cli import reserve_port
from serve.settings import Settings

KEY = "a-test-key"


class Live:
    def __init__(self, port, engine=None, frontend=None):
        self.port, self.engine, self.frontend = port, engine, frontend
        url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120)
        self.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == f"fp8kit_{name}")

    def wait_for(self, **values):
        eventually(lambda: all(self.metric(name) == value for name, value in values.items()))

    def wait_until_idle(self):
        self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)

    def events(self, **body):
        """A streamed completion's events, or the response if it was refused."""
        response = self.http.post("/v1/completions", json={"prompt": "a", "stream": True, "ignore_eos": True} | body)
        if response.status_code != 200:
            return response
        *events, done = (line.removeprefix("data: ") for line in response.text.splitlines() if line)
        assert done == "[DONE]"
        return [json.loads(event) for event in events]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


@contextlib.contextmanager
def live_server(folder, max_queued=64, keys=(f"{KEY}\n",), **settings):
    frontend, engine = open_model(Settings(model=str(folder), **settings), streaming=True)
    listener = reserve_port("127.0.0.1", 0)
    server = Server(frontend, engine, listener, ["tiny"], max_queued, keys)
    live = Live(listener.getsockname()[1], engine, frontend)
    listener.listen()
    live.server, live.status = server, []
    thread = threading.Thread(target=lambda: live.status.append(server.run()))
    thread.start()
    try:
        yield live
    finally:
        server.stop()
        server.stop()
        thread.join()
