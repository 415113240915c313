"""The host's time per decode step, with the device's kernels stubbed out, beside another commit's.

It imports the engine only in a child process, where that commit's code can take its place.
"""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).parents[1]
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
    import torch

    from serve import LLM, SamplingParams
    from serve.parallel.ranks import Ranks

    llm = LLM(model, backend="reference", max_model_len=2 * context, max_num_batched_tokens=1 << 16)
    engine = llm._engine
    # Where an earlier commit makes them.
    generations = vars(engine)["prompts"].complete if "prompts" in vars(engine) else llm._frontend.generations
    runner, logits = engine.runner, torch.randn(sequences, 256).mul_(3)
    logits[:, 94:] = -100  # the answers are ASCII: each token is a whole piece of text

    def forward(batch: Any, _caches: object, wanted: Any = None, *_: object) -> torch.Tensor:
        return logits[: len(batch.tokens if wanted is None else wanted)]

    vars(runner.decoder)["forward"], vars(engine)["overlap"] = forward, True  # as on a GPU, where a commit has it
    vars(runner.ops)["penalise"] = lambda logits, *_: logits  # one launch, where a commit has it
    params = SamplingParams(max_tokens=None, ignore_eos=True, **settings)
    for _ in range(sequences):
        engine.add(*generations(random.choices(range(128), k=context), params))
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


def measure_in(tree: Path, model: Path) -> list[list[float]]:
    env = os.environ | {"PYTHONPATH": f"{tree}:{tree / 'kernels'}", "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output([sys.executable, "-P", __file__, "--child", model], env=env))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", default="180779b", metavar="COMMIT", help="default: the first release")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps([measure(args.child, *case) for case in CASES.values()]))

    from .harness import copy_of, machine, print_table
    from .random_model import llama, save_random_model

    with tempfile.TemporaryDirectory() as scratch:
        other = copy_of(args.beside, Path(scratch))
        # So small a vocabulary that the sampler's arithmetic, which is the device's work, adds little.
        model = save_random_model(
            Path(scratch) / "model", llama(16, 16, 1, 1, 1, 256) | {"max_position_embeddings": 8192}
        )
        rounds = [[measure_in(tree, model) for tree in (other, ROOT)] for _ in range(args.rounds)]
    rows = []
    for index, name in enumerate(CASES):
        theirs, ours = (
            [statistics.median(trial[side][index][figure] for trial in rounds) for figure in range(3)]
            for side in (0, 1)
        )
        to_ranks = (f"{milliseconds:.2f} ms, {size / 1e3:.1f} kB" for _, milliseconds, size in (theirs, ours))
        rows.append([name, f"{theirs[0]:.2f}", f"{ours[0]:.2f}", f"{theirs[0] / ours[0]:.1f}x", *to_ranks])
    print(f"{machine()}, of which one is used; the median of {args.rounds} interleaved rounds\n")
    header = [
        "Sequences x tokens",
        f"{args.beside}: ms",
        "ms",
        "less by",
        f"{args.beside}: to other ranks",
        "to other ranks",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
