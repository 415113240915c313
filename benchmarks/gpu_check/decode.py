"""Makes a random model, quantizes and serves it, and times its decoding beside bfloat16: ours and transformers'."""

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from fp8_kernels.gpu.target import Target
from fp8_kernels.interface import OPS
from fp8_kernels.operands import PAGE, ceil_div
from quantize import quantize
from serve import LLM, SamplingParams

from ..random_model import save_random_model
from . import matching
from .idle import idleness
from .isolation import Failure
from .sizes import Model
from .tables import DECODING, judged, print_header, print_row

Rates = dict[int, float]  # tokens a second, by the count of streams


def time_decoding(model: Model, step_tokens: int) -> None:
    depth = model.config["num_hidden_layers"]
    layers = f"all {depth} layers" if model.layers == depth else f"its depth CUT to {model.layers} of {depth} layers"
    print(f"A random {model.name}, with {layers}. Each stream decodes {model.tokens} tokens from a prompt of one.")
    with tempfile.TemporaryDirectory() as scratch:  # 26 GB for Llama 3 8B
        source = save_random_model(Path(scratch) / "bf16", model.config | {"num_hidden_layers": model.layers})
        expected, theirs = time_transformers(source, model)
        bases = {"transformers": theirs}
        bases["our bfloat16"] = time_ours("Ours in bfloat16", source, model, step_tokens, expected, {})
        release_memory()
        out = quantize(source, Path(scratch) / "fp8", device="cuda", verify=False)
        time_ours("Ours in FP8", out, model, step_tokens, expected, bases)


def time_transformers(folder: Path, model: Model) -> tuple[Tensor, Rates]:
    """Also returns the logits that ours must match."""
    loaded, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    if info["missing_keys"]:
        raise Failure(f"transformers finds no {min(info['missing_keys'])} in the random model")
    loaded.to("cuda")

    def generate(streams: int, tokens: int) -> None:
        ids = torch.arange(streams, device="cuda")[:, None]
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        loaded.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)

    rates = time_streams("transformers' generate in bfloat16.", generate, model, {})
    return matching.exact_logits(loaded, model), rates


def time_ours(
    title: str, folder: Path, model: Model, step_tokens: int, expected: Tensor, bases: dict[str, Rates]
) -> Rates:
    length = max(model.prompt + model.compared, model.tokens) + PAGE
    limits: dict[str, Any] = {"max_num_batched_tokens": step_tokens, "max_model_len": length}
    release_memory()
    reference = matching.reference_logits(folder, model, weight_only=not has_fp8_arithmetic(), **limits)
    release_memory()
    # A random model repeats itself, so guessed tokens would flatter us.
    llm = LLM(folder, max_num_seqs=model.streams[-1], speculative_config=None, **limits)
    runner = llm._engine.runner
    if retired := [name for name in OPS if name in vars(runner.ops)]:
        raise Failure(f"the reference stands in for {', '.join(retired)}: see the error above")
    if runner.model.spec.mode.startswith("per-sequence"):
        raise Failure(f"our attention is not used: it runs {runner.model.spec.mode}")
    distances = matching.match(matching.served_logits(runner, model), reference, expected)

    def generate(streams: int, tokens: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        llm.generate([[token] for token in range(streams)], params, use_tqdm=False)

    graphs = "with" if runner.graphs.buckets else "without"
    rates = time_streams(f"{title}, {graphs} graphs. It matches: its {distances}.", generate, model, bases)
    if runner.model.spec.replayable and not runner.graphs.buckets:
        raise Failure("graphs were turned off: see the warning above")
    if bases:  # in FP8 alone, which comes last: the profiler may stay attached, and slow every later launch
        idle = idleness(partial(generate, model.streams[-1], ceil_div(model.tokens, 4)))
        print(f"\nThe card's idle share of a step at {model.streams[-1]} streams: {idle}")
    llm.close()
    return rates


def time_streams(title: str, generate: Callable[[int, int], None], model: Model, bases: dict[str, Rates]) -> Rates:
    print_header(title, "Streams", "tokens/s", *(f"to {name}" for name in bases))
    rates = {}
    for streams in model.streams:
        # Kernels load, a graph's first replay is checked, and cuDNN's attention builds a plan for every length.
        generate(streams, model.tokens)
        torch.cuda.synchronize()
        started = time.perf_counter()
        generate(streams, model.tokens)
        torch.cuda.synchronize()
        rates[streams] = rate = streams * model.tokens / (time.perf_counter() - started)
        print_row(streams, f"{rate:.0f}", *(judged(rate / base[streams], DECODING) for base in bases.values()))
    return rates


def has_fp8_arithmetic() -> bool:
    return Target.of(torch.device("cuda", torch.cuda.current_device())).fp8_arithmetic


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
