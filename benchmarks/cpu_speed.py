"""Tokens per second on a CPU: fp8kit beside transformers and llama.cpp, interleaved, with the machine's limits."""

import argparse
import http.client
import json
import multiprocessing
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

from fp8_format.checkpoint.validation import Checkpoint, open_checkpoint
from fp8_format.files.source import open_source
from fp8_kernels.cpu.memory import lazy_zeros
from quantize import quantize
from serve import LLM, SamplingParams

from .harness import machine, print_table, server

DECODE, SAMPLED, PREFILL, STREAMS = "decode", "decode, top-p 0.9", "prefill of 512", "16 streams"
DEEP, HTTP = "decode at 2,048", "decode over HTTP"
CASES = (DECODE, HTTP, SAMPLED, DEEP, PREFILL, STREAMS)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def prompt(length: int) -> list[int]:
    """Random, so that no prefix is cached."""
    return random.choices(range(1000, 20000), k=length)


def ours(llm: LLM, case: str) -> float:
    def generate(prompts: list[list[int]], tokens: int) -> float:
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0.8 * (case == SAMPLED), top_p=0.9)
        return seconds(lambda: llm.generate(prompts, params))

    if case == PREFILL:
        return 512 / generate([prompt(512)], 1)
    if case in (DECODE, SAMPLED):
        return 128 / generate([prompt(1)], 128)
    prompts = [prompt(129) for _ in range(16)] if case == STREAMS else [prompt(2049)]
    generate(prompts, 1)  # caches all but the last token of each prompt
    return len(prompts) * 64 / generate(prompts, 64)


def over_http(port: int) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = {"prompt": prompt(1), "max_tokens": 128, "ignore_eos": True, "temperature": 0, "stream": True}
    started = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body))
    events = [line for line in connection.getresponse() if line.strip()]
    assert b'"length"' in events[-2], events[-2:]
    return 128 / (time.perf_counter() - started)


def llama_cpp(bench: Path, gguf: Path, case: str) -> float:
    if case == STREAMS:
        bench, flags = (
            bench.with_name("llama-batched-bench"),
            "-npp 128 -ntg 64 -npl 16 -c 4096 -fa on --output-format jsonl",
        )
    else:
        flags = {DECODE: "-p 0 -n 128", PREFILL: "-p 512 -n 0", DEEP: "-p 0 -n 64 -d 2048"}[
            case
        ] + " -fa 1 -r 1 -o jsonl"
    command = [str(bench), "-m", str(gguf), "-t", str(torch.get_num_threads()), *flags.split()]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return float(result["speed_tg" if case == STREAMS else "avg_ts"])


@torch.no_grad()
def transformers(model: torch.nn.Module, case: str) -> float:
    length, new = (512, 1) if case == PREFILL else (1, 32)
    ids = torch.tensor([prompt(length)])
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    return max(length, new) / seconds(lambda: model.generate(ids, **options))  # type: ignore[operator]


def limit(checkpoint: Checkpoint, case: str) -> float:
    """The rate if the weights alone were read at torch's best bandwidth, or multiplied at its best FLOP rate."""
    inventory, head = checkpoint.inventory, checkpoint.inventory.head
    groups = [group for gemm in inventory.gemms for group in gemm.groups[: inventory.top_k]]
    active = sum(group.rows * group.columns for group in groups)
    if case == DECODE:
        matrix = lazy_zeros((1 << 16, 2048), torch.float32, huge_pages=True).fill_(1)
        readers = (matrix.sum, partial(torch.mv, matrix, torch.ones(2048)))
        return matrix.nbytes / min(seconds(read) for read in readers * 3) / (active + 2 * head.rows * head.columns)
    squares = [torch.ones(1024, 1024, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    return 1024**3 / min(seconds(partial(torch.mm, square, square)) for square in squares * 4) / active


def loaded_bytes(folder: Path) -> int:
    """Resident memory that loading adds, beyond the imports and the tokenizer. The cache is still untouched."""
    from fp8_format.process.heap import release_heap
    from serve.chat.frontend import read_conventions
    from serve.runtime.runner import start_runner
    from serve.settings import Settings

    checkpoint = open_checkpoint(folder)
    kept: list[object] = [read_conventions(checkpoint, Settings(model=str(folder)))]
    release_heap()
    before = psutil.Process().memory_info().rss
    kept.append(start_runner(checkpoint, Settings(model=str(folder), backend="cpu")))
    return int(psutil.Process().memory_info().rss - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="the 16-bit model")
    parser.add_argument("--llama-bench", type=Path, help="a native build, with llama-batched-bench beside it")
    parser.add_argument("--gguf", type=Path, help="the same model in Q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only decode and prefill")
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=f"of {', '.join(map(repr, CASES))}")
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")

    with tempfile.TemporaryDirectory() as scratch:
        out = quantize(args.model, Path(scratch) / "out", verify=False)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            resident = pool.apply(loaded_bytes, (out,))
        size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
        original = AutoModelForCausalLM.from_pretrained(open_source(args.model).folder, dtype=torch.bfloat16)
        cases = args.only or ([DECODE, PREFILL] if args.quick else [*CASES])
        offline = [case for case in cases if case != HTTP]
        load = partial(LLM, backend="cpu", speculative_config=None)
        engines: dict[str, tuple[Callable[[str], float], list[str]]] = {
            "FP8": (partial(ours, load(out)), offline),
            "llama.cpp Q8_0": (
                partial(llama_cpp, args.llama_bench, args.gguf),
                [DECODE, DEEP, PREFILL, STREAMS] if args.gguf else [],
            ),
            "--weight-only": (partial(ours, load(out, weight_only=True)), [DECODE, PREFILL, STREAMS]),
            "transformers bf16": (partial(transformers, original), [DECODE, PREFILL]),
            "limit": (partial(limit, open_checkpoint(out)), [DECODE, PREFILL]),
        }
        rates: dict[tuple[str, str], list[float]] = defaultdict(list)
        with server(out, "--backend", "cpu", "--speculative-config", "null") as (_, port):
            for name in ("FP8", "--weight-only", "transformers bf16"):  # warm up
                engines[name][0](DECODE)
            over_http(port)
            for case in cases * args.rounds:
                if case == HTTP:
                    rates[case, "FP8"].append(over_http(port))
                for name, (measure, able) in engines.items():
                    rates[case, name] += [measure(case)] if case in able else []

    median = {key: statistics.median(values) for key, values in rates.items() if values}
    peers = ("llama.cpp Q8_0", "transformers bf16")
    rows = [
        [
            case,
            *(f"{median[case, name]:.1f}" if (case, name) in median else "" for name in engines),
            *(f"{median[case, 'FP8'] / median[case, peer]:.2f}x" if (case, peer) in median else "" for peer in peers),
        ]
        for case in cases
    ]
    print(f"\n{args.model} on {machine()}; tokens per second, the median of {args.rounds} rounds\n")
    print_table(["", *engines, "FP8 / llama.cpp", "FP8 / transformers"], rows)
    print(f"Loading adds {resident / 1e6:.0f} MB of resident memory: {resident / size:.2f}x the checkpoint.")


if __name__ == "__main__":
    main()
