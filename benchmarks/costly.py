"""Requests that choose a high cost: in memory, tokenizing, validation, serialising, detokenizing or prefill."""

import json
import random
from collections.abc import Callable
from typing import Any

Requests = Callable[[], list[tuple[str, bytes]]]  # routes and bodies, to be sent at once


def costly_requests(context: int) -> dict[str, tuple[Requests, Requests, int]]:
    """By name: the requests, the load that they are compared with, and the status that they must get."""

    def fixed(route: str, copies: int = 1, **fields: Any) -> Requests:
        requests = [(f"/v1/{route}", json.dumps(fields).encode())] * copies
        return lambda: requests

    def long_prefill() -> list[tuple[str, bytes]]:
        prompt = random.choices(range(3, 250), k=min(15_000, context - 1))  # never a cached prefix
        return fixed("completions", prompt=prompt, max_tokens=1)()

    many: dict[str, Any] = {"messages": [{"role": "user", "content": "Hi"}], "n": 128, "ignore_eos": True}
    scored = many | {"logprobs": True, "top_logprobs": 20}
    words, nothing = " ".join(f"word{index}" for index in range(200_000)), fixed("", 0)
    return {
        "128 answers of 8,000 tokens, 20 logprobs": (
            fixed("chat/completions", max_tokens=8000, **scored),
            nothing,
            400,
        ),
        # 128 sequences slow every step, whoever sent them. The logprobs are the cost in question.
        "128 answers of 150 tokens, 20 logprobs": (
            fixed("chat/completions", max_tokens=150, **scored),
            fixed("chat/completions", max_tokens=150, **many),
            200,
        ),
        "four 2 MB prompts": (fixed("completions", 4, prompt=words), nothing, 400),
        "four 2 MB messages": (
            fixed("chat/completions", 4, messages=[{"role": "user", "content": words}]),
            nothing,
            400,
        ),
        "500,000 words in logit_bias": (
            fixed("completions", prompt="a", logit_bias={f"w{index}": 1 for index in range(500_000)}),
            nothing,
            400,
        ),
        "two million arrays": (fixed("completions", prompt=[[]] * 2_000_000), nothing, 400),
        "2,500 U+FFFD, echoed with logprobs": (
            fixed("completions", prompt="\ufffd" * 2500, echo=True, logprobs=1, max_tokens=1),
            nothing,
            200,
        ),
        "a prefill of up to 15,000 tokens": (long_prefill, nothing, 200),
    }
