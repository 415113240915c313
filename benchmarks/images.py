"""The time to the first token of an answer about a picture, beside transformers, and that of a second turn on it."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from quantize import quantize
from serve import LLM, SamplingParams

from .harness import machine, print_table

MOST_RATIO, MOST_SECOND_TURN = 1.0, 0.2


def conversation(number: int, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Each has a picture of its own."""
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).text((20, 20), f"Ticket {number}", fill="black", font_size=size[1] // 4)
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What does it say?"}]
    return [{"role": "user", "content": parts}]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_transformers(processor: Any, model: Any, messages: list[dict[str, Any]]) -> None:
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options).to(model.dtype)
    model.generate(**inputs, max_new_tokens=1, do_sample=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 512], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--dtype", default="bfloat16", help="transformers'; float32 is faster on AVX2")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    processor = AutoProcessor.from_pretrained(args.model)
    peer = AutoModelForImageTextToText.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    params = SamplingParams(temperature=0, max_tokens=1)
    rounds = []
    with tempfile.TemporaryDirectory() as scratch:
        llm = LLM(quantize(args.model, Path(scratch, "fp8"), verify=False))
        for number in range(args.rounds):
            first = conversation(number, tuple(args.size))
            second = [*first, {"role": "assistant", "content": "A ticket."}, {"role": "user", "content": "Which one?"}]
            theirs = seconds(partial(in_transformers, processor, peer, first))
            ours = [seconds(partial(llm.chat, turn, params, use_tqdm=False)) for turn in (first, second)]
            rounds.append((theirs, *ours))
    theirs, first_turn, second_turn = map(statistics.median, zip(*rounds, strict=True))
    print(f"{machine()}\n")
    print_table(
        ["", "seconds", "ratio"],
        [
            [f"transformers, {args.dtype}", f"{theirs:.2f}", ""],
            ["fp8kit", f"{first_turn:.2f}", f"{first_turn / theirs:.2f}x"],
            ["fp8kit, second turn", f"{second_turn:.2f}", f"{second_turn / first_turn:.3f} of the first"],
        ],
    )
    return int(first_turn > MOST_RATIO * theirs or second_turn >= MOST_SECOND_TURN * first_turn)


if __name__ == "__main__":
    sys.exit(main())
