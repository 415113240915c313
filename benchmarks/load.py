"""A bounded load test of a real server on loopback: concurrent streams, disconnects, bad and costly requests."""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from quantize import quantize

from .costly import Requests, costly_requests
from .harness import machine, print_table, server
from .random_model import TINY, save_random_model

_BAD: list[dict[str, Any]] = [
    {"prompt": []},
    {"prompt": [10**9]},
    {"prompt": "a", "n": 0},
    {"prompt": "a", "tools": [1]},
]
_WAVE_SECONDS = 600
_COSTLY_SECONDS, _COSTLY_PAUSE = 2, 0.2  # each kind is sent again and again for so long, with such pauses
_SHORT = json.dumps({"prompt": [5, 6], "max_tokens": 16, "temperature": 0, "ignore_eos": True}).encode()

Reply = tuple[int, asyncio.StreamReader, asyncio.StreamWriter]


class Client:
    """Plain asyncio streams: an HTTP library would take more of the processor than the server does."""

    def __init__(self, port: int, tokens: int) -> None:
        self.port, self.tokens = port, tokens
        self.random = random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.slowest_health = 0.0

    async def request(self, path: str, body: object = None) -> Reply:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        writer.write(
            f"{'POST' if data else 'GET'} {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        try:
            return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer
        except asyncio.CancelledError:
            writer.close()
            raise

    async def get(self, path: str) -> tuple[int, str]:
        status, reader, writer = await self.request(path)
        text = (await reader.read()).decode()
        writer.close()
        return status, text

    async def held(self) -> tuple[float, float]:
        """By the server's own count: sequences running or queued, and the share of the cache in use."""
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        value = {sample.name.removeprefix("fp8kit_"): sample.value for family in families for sample in family.samples}
        return value["num_requests_running"] + value["num_requests_waiting"], value["kv_cache_usage_perc"]

    async def watch_health(self) -> None:
        while True:
            started = time.monotonic()
            status, _ = await self.get("/health")
            self.slowest_health = max(self.slowest_health, time.monotonic() - started)
            self.outcomes["FAILED health"] += status != 200
            await asyncio.sleep(0.1)

    async def bad(self) -> None:
        status, _, writer = await self.request("/v1/completions", self.random.choice(_BAD))
        writer.close()
        self.outcomes[{400: "refused as bad", 429: "429"}.get(status, f"FAILED {status}")] += 1

    async def open_stream(self, index: int) -> Reply:
        lengths = random.Random(index)  # every wave is the same load, with other tokens
        prompt = self.random.choices(range(3, 250), k=lengths.choice([4, 20, 60, 120]))
        body = {
            "prompt": prompt,
            "max_tokens": lengths.randint(self.tokens // 2, self.tokens),
            "stream": True,
            "ignore_eos": True,
        }
        return await self.request("/v1/completions", body)

    async def read_stream(self, status: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if status != 200:
            outcome = "429" if status == 429 else f"FAILED {status}"
        elif self.random.random() < 0.1:
            for _ in range(self.random.randrange(3)):
                await reader.readuntil(b"\n\n")
            outcome = "disconnected"
        else:
            events = (await reader.read()).split(b"\n\n")
            whole = events[-2:] == [b"data: [DONE]", b""] and b'"finish_reason": "length"' in events[-3]
            outcome = "finished" if whole else "FAILED cut short"
        writer.close()
        self.outcomes[outcome] += 1

    async def wave(self, streams: int) -> float:
        """Opens every stream before it reads or drops any. Returns how many the server then held."""
        replies = await asyncio.gather(*map(self.open_stream, range(streams)))
        await asyncio.sleep(0.05)
        held = 0.0
        for _ in range(25):  # the engine takes new sequences between steps, which can last seconds
            if (held := max(held, (await self.held())[0])) >= sum(status == 200 for status, *_ in replies):
                break
            await asyncio.sleep(0.2)
        await asyncio.gather(
            *(self.read_stream(*reply) for reply in replies), *(self.bad() for _ in range(streams // 16))
        )
        return held


async def short_requests(client: Client, requests: Requests) -> tuple[float, set[int]]:
    """The mean seconds of short requests, sent one after another while these run; and these ones' statuses."""

    async def send(path: str, body: bytes) -> int:
        status, reader, writer = await client.request(path, body)
        while await reader.read(1 << 20):
            pass
        writer.close()
        return status

    async def repeat() -> set[int]:
        statuses: set[int] = set()
        while time.monotonic() < started + _COSTLY_SECONDS:
            statuses.update(await asyncio.gather(*(send(*request) for request in requests())))
            await asyncio.sleep(_COSTLY_PAUSE)
        return statuses

    started, count = time.monotonic(), 0
    costly = asyncio.create_task(repeat())
    while not costly.done() and time.monotonic() < started + 4 * _COSTLY_SECONDS:
        client.outcomes["FAILED short request"] += await send("/v1/completions", _SHORT) != 200
        count += 1
    mean = (time.monotonic() - started) / count
    if not costly.done():  # its answer is still being computed, which counts as accepted
        costly.cancel()
        return mean, {200}
    return mean, costly.result()


async def measure_costly(client: Client) -> list[str]:
    context = json.loads((await client.get("/v1/models"))[1])["data"][0]["max_model_len"]
    rows, faults = [], []
    for name, (requests, usual, status) in costly_requests(context).items():
        before, _ = await short_requests(client, usual)
        client.slowest_health = 0
        during, statuses = await short_requests(client, requests)
        times = f"{1e3 * before:.1f} ms", f"{1e3 * during:.1f} ms", f"{during / before:.1f}x"
        rows.append([name, ", ".join(map(str, statuses)), *times, f"{client.slowest_health:.2f} s"])
        faults += [f"{name}: got {statuses}, not {status}"] * (statuses != {status})
        faults += [f"{name}: short requests took over 3x their usual time"] * (during > 3 * before)
        faults += [f"{name}: /health took over a second"] * (client.slowest_health > 1)
        while any(await client.held()):
            await asyncio.sleep(0.1)
    print_table(["Beside short requests", "status", "their usual time", "now", "ratio", "slowest /health"], rows)
    return faults


async def measure(client: Client, process: psutil.Process, streams: int, waves: int, overload: bool) -> list[str]:
    resident, held = [], []
    health = asyncio.create_task(client.watch_health())
    for _ in range(waves):
        held.append(await asyncio.wait_for(client.wave(streams), _WAVE_SECONDS))
        await asyncio.sleep(0.5)  # an idle server hands freed memory back
        resident.append(process.memory_info().rss / 1e6)
    await asyncio.sleep(1)
    left = await client.held()
    rows = [
        *sorted((+client.outcomes).items()),
        ("sequences held at once, in the first wave", f"{held[0]:.0f}"),
        ("slowest /health", f"{client.slowest_health:.2f} s"),
        ("sequences and cache share left", f"{left[0]:.0f}, {left[1]:.0%}"),
        ("resident MB after each wave", " ".join(f"{each:.0f}" for each in resident)),
    ]
    print_table([f"{waves} x {streams} streams", ""], rows)
    faults = {
        "429s came only without overload, or not with it": bool(client.outcomes["429"]) != overload,
        "the streams were not all open at once: raise --tokens": held[0] < streams and not overload,
        "/health took over a second": client.slowest_health > 1,
        "the cache did not end empty": any(left),
        "memory grew by over 3% after the first wave": resident[-1] > 1.03 * resident[0],
    }
    costly_faults = [] if overload else await measure_costly(client)
    faults |= {name: True for name in +client.outcomes if name.startswith("FAILED")}
    faults["/health stopped answering"] = health.done()
    health.cancel()
    return [fault for fault, happened in faults.items() if happened] + costly_faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", help="default: a tiny random Llama")
    parser.add_argument("--streams", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=384, help="the longest answer; the shortest is half of it")
    parser.add_argument("--waves", type=int, default=11, help="the first sets the mark for memory")
    parser.add_argument("--overload", action="store_true", help="allow only a quarter of the streams, and expect 429s")
    args, flags = parser.parse_known_args()
    if args.overload:
        flags += ["--max-num-seqs", str(args.streams // 8), "--max-queued", str(args.streams // 8)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{args.model or 'A tiny Llama'} on {machine()}\n")
    with contextlib.ExitStack() as stack:
        if args.model is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags += ["--chat-template", "{% for message in messages %}{{ message.content }}{% endfor %}"]
            args.model = quantize(
                save_random_model(scratch / "source", TINY | {"max_position_embeddings": 1 << 17}),
                scratch / "out",
                verify=False,
            )
        process, port = stack.enter_context(server(args.model, *flags))
        faults = asyncio.run(
            measure(Client(port, args.tokens), psutil.Process(process.pid), args.streams, args.waves, args.overload)
        )
    print("\n".join(faults) or "Every promise held.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
