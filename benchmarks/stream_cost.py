"""The host's time per token of a chat stream with no tools, beside another commit's.

It is the CPU time of a real server on one thread. Its model is so small that the rest shows.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from tokenizers import Tokenizer

from .harness import ROOT, copy_of, machine, print_table, server
from .random_model import llama, save_random_model

STREAMS = 64
TOKENS = 256  # in each
NOISE = 0.03  # a ratio so far above 1 still passes

_PLAIN = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"
_THINKING = _PLAIN + "{# </think> #}{% if opened %}<think>{{ '\\n' }}{% endif %}"
# (template, whether the prompt opens a thought)
CASES = {
    "no thinking in the template": (_PLAIN, False),
    "a thinking template: the answer": (_THINKING, False),
    "a thinking template: the thought": (_THINKING, True),
}

Served = tuple[psutil.Process, int]  # and its port


def save_model(folder: Path) -> dict[int, int]:
    """Returns a bias under which it writes words."""
    save_random_model(folder, llama(16, 16, 1, 1, 1, 258))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return dict.fromkeys(tokenizer.encode("the quick brown fox").ids, 100)


def stream(port: int, body: dict[str, Any], seed: int) -> None:
    url, data = f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body | {"seed": seed}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data) as response:
        events = response.read()
    assert b'"finish_reason": "length"' in events, events[-300:]
    assert (b'"reasoning"' in events) == body["chat_template_kwargs"]["opened"], events[:300]


def microseconds(served: Served, body: dict[str, Any]) -> float:
    process, port = served
    before = sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(partial(stream, port, body), range(STREAMS)))
    return float(1e6 * (sum(process.cpu_times()[:2]) - before) / (STREAMS * TOKENS))


def compare(servers: list[Served], body: dict[str, Any], rounds: int) -> tuple[float, float, float]:
    """The medians of the first's time, of the second's, and of each round's ratio."""
    times = []
    for turn in range(rounds + 1):
        order = (turn % 2, 1 - turn % 2)
        taken = {side: microseconds(servers[side], body) for side in order}
        times.append((taken[0], taken[1], taken[1] / taken[0]))
    theirs, ours, ratio = map(statistics.median, zip(*times[1:], strict=True))  # the first round records the steps
    return theirs, ours, ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", default="6f51aff", metavar="COMMIT", help="or a folder with its files")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    results = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        other = Path(args.beside).resolve() if Path(args.beside).is_dir() else copy_of(args.beside, scratch)
        body = {"messages": [{"role": "user", "content": "Go"}], "stream": True, "max_tokens": TOKENS}
        body |= {"logit_bias": save_model(scratch / "model"), "ignore_eos": True}
        servers: dict[str, list[Served]] = {_PLAIN: [], _THINKING: []}
        for template, pair in servers.items():
            flags = "--chat-template", template, "--speculative-config", "null", "--disable-log-requests"
            for tree in (other, ROOT):
                process, port = stack.enter_context(server(scratch / "model", *flags, tree=tree))
                pair.append((psutil.Process(process.pid), port))
        for name, (template, opened) in CASES.items():
            results[name] = compare(servers[template], body | {"chat_template_kwargs": {"opened": opened}}, args.rounds)
    print(f"{machine()}, of which one is used; {STREAMS} streams; the median of {args.rounds} interleaved rounds\n")
    rows = [[name, f"{theirs:.1f}", f"{ours:.1f}", f"{ratio:.2f}"] for name, (theirs, ours, ratio) in results.items()]
    print_table(["Microseconds a token", args.beside, "now", "ratio"], rows)
    return int(any(ratio > 1 + NOISE for *_, ratio in results.values()))


if __name__ == "__main__":
    sys.exit(main())
