"""The host's time per decode step, with the device's kernels stubbed out."""

import argparse
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from serve import LLM, SamplingParams
from serve.parallel.ranks import Ranks

from .harness import machine, print_table
from .random_model import llama, save_random_model

STEPS = 48  # three blocks' worth, so that handing out blocks is counted
PENALISED: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.1}
EVERYTHING = PENALISED | {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logprobs": 5}
# (sequences, context, settings)
CASES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "1 x 4,096": (1, 4096, {"temperature": 0}),
    "256 x 256": (256, 256, {"temperature": 0}),
    "256 x 4,096": (256, 4096, {"temperature": 0}),
    "256 x 4,096, repetition penalty": (256, 4096, PENALISED),
    "256 x 4,096, all penalties and logprobs": (256, 4096, EVERYTHING),
}


def measure(model: str, sequences: int, context: int, settings: dict[str, Any]) -> list[float]:
    """Milliseconds per step; then milliseconds and bytes per step to tell the other ranks."""
    llm = LLM(model, backend="reference", enforce_eager=True, max_model_len=2 * context, max_num_batched_tokens=1 << 16)
    engine = llm._engine
    runner, logits = engine.runner, torch.randn(sequences, 256).mul_(3)
    logits[:, 94:] = -100  # the answers are ASCII: each token is a whole piece of text

    def forward(batch: Any, _caches: object, wanted: Any = None, *_: object) -> torch.Tensor:
        return logits[: len(batch.tokens if wanted is None else wanted)]

    vars(runner.model)["forward"] = forward
    engine.overlap = True  # as on a GPU
    vars(runner.ops)["penalise"] = lambda logits, *_: logits  # one launch
    params = SamplingParams(max_tokens=None, ignore_eos=True, **settings)
    for _ in range(sequences):
        engine.add(*llm._frontend.generations(random.choices(range(128), k=context), params))
    while len(engine.step()) < sequences:
        pass

    gc.collect()  # or a case would pay for the one before it
    started = time.perf_counter()
    for _ in range(STEPS):
        assert sum(not update.last for update in engine.step()) == sequences
    step_seconds, sent, seconds = time.perf_counter() - started, list[int](), list[float]()

    def announce(step: Any) -> None:
        started = time.perf_counter()
        Ranks.announce(leader, step)
        seconds.append(time.perf_counter() - started)

    leader = runner.ranks = mock.MagicMock(rank=0, announce=announce, join_columns=lambda part, _: part)
    with mock.patch("torch.distributed.broadcast", lambda tensor, *_: sent.append(tensor.nbytes)):
        for _ in range(STEPS):
            engine.step()
    return [1e3 * step_seconds / STEPS, 1e3 * sum(seconds) / STEPS, sum(sent) / STEPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        # So small a vocabulary that the sampler's arithmetic, which is the device's work, adds little.
        config = llama(16, 16, 1, 1, 1, 256) | {"max_position_embeddings": 8192}
        model = save_random_model(Path(scratch) / "model", config)
        for name, case in CASES.items():
            trials = [measure(str(model), *case) for _ in range(rounds)]
            step, announcing, size = map(statistics.median, zip(*trials, strict=True))
            rows.append([name, f"{step:.2f} ms", f"{announcing:.2f} ms, {size / 1e3:.1f} kB"])
    print(f"{machine()}, of which one is used; the median of {rounds} rounds\n")
    print_table(["Sequences x tokens", "a step", "to other ranks"], rows)


if __name__ == "__main__":
    main()
