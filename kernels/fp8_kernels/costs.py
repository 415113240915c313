"""What a step costs on a backend. An engine shapes its steps from this, and need not know the device."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepCosts:
    step_tokens: int  # that a step takes by default
    free_rows: float  # that take as long to multiply as the weights take to read,
    free_expert_rows: float  # and the same with experts, where each row reads its own
    decode_sizes: tuple[int, ...]  # tokens of the steps that are worth recording: with one for each sequence,
    mixed_sizes: tuple[int, ...]  # and with longer runs
    replays_runs: bool  # a step that was recorded with a token for each sequence also replays longer runs
    overlaps: bool  # the host goes on while a step is computed
    slow_prefill: bool  # a full step of prompts takes as long as dozens of decoding
    lazy_memory: bool  # a cache costs memory only where it has been written
    exact: bool = False  # the ops give a row the same bits in any batch


# A row of padding costs a CPU as much as a real one, and a GPU little.
CPU_COSTS = StepCosts(
    step_tokens=512,
    free_rows=3.0,
    free_expert_rows=1.2,
    decode_sizes=tuple(range(1, 33)),
    mixed_sizes=(),
    replays_runs=True,
    overlaps=False,
    slow_prefill=True,
    lazy_memory=True,
)
GPU_COSTS = StepCosts(
    step_tokens=4096,
    free_rows=64.0,
    free_expert_rows=4.0,
    decode_sizes=(1, 2, 4, 8, *range(16, 513, 16)),
    mixed_sizes=(16, 32, *range(64, 1024, 64), *range(1024, 8193, 256)),
    replays_runs=False,
    overlaps=True,
    slow_prefill=False,
    lazy_memory=False,
)
