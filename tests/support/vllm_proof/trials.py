"""Puts a checkpoint to vLLM and to `check`, and says where the two differ."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from fp8_format.checkpoint.validation import open_checkpoint
from quantize.compat import finding
from quantize.compat.engines import findings

from . import cases, planted

SUPPORT = Path(__file__).parents[1]
SITE = SUPPORT.parents[1] / "build/vllm"  # where `make vllm-check` installs vLLM


class Vllm:
    """One worker process for many checkpoints, since importing vLLM takes longer than fifty loads."""

    def __init__(self, process):
        self._process = process
        self.version = self._answer()

    def _answer(self):
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"the vLLM worker ended with status {self._process.wait()}")
        return json.loads(line)

    def outcomes(self, folder, meaning, sizes=(1, 2)):
        """By tensor-parallel size: what vLLM makes of the folder, and the evidence."""
        path = Path(f"{folder}.meaning")
        torch.save(meaning, path)
        answers = {}
        for ranks in sizes:
            print(json.dumps([str(folder), ranks]), file=self._process.stdin, flush=True)
            answers[ranks] = self._answer()
        path.unlink()
        return answers


@contextlib.contextmanager
def started_vllm(scratch):
    environment = os.environ | {"PYTHONPATH": f"{SITE}{os.pathsep}{SUPPORT}", "HF_HUB_OFFLINE": "1"}
    environment |= {"VLLM_CACHE_ROOT": str(scratch / "vllm"), "VLLM_CONFIG_ROOT": str(scratch / "vllm")}
    command = [sys.executable, "-W", "ignore", "-m", f"{__package__}.worker"]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Vllm(process)
        finally:
            process.kill()


def prediction(checkpoint, ranks):
    """What `check --for vllm` says, in the harness's words."""
    said = finding.verdict("vllm", findings(checkpoint, ranks))
    return {finding.MISREADS: "misread", finding.REFUSES: "refused", finding.NOT_KNOWN: "not known"}.get(said, "right")


class Trial(NamedTuple):
    case: str
    ranks: int
    outcome: str
    evidence: str
    predicted: str

    @property
    def failure(self):
        if self.outcome == "misread" and not cases.chooses_format(self.case):
            return "A DEFAULT IS MISREAD"
        if self.outcome != self.predicted:
            return f"CHECK SAYS {self.predicted.upper()}"
        return ""


def try_case(vllm, source, case):
    folder = cases.make(source, case)
    checkpoint = open_checkpoint(folder)
    sizes = (1,) if case == cases.SOURCE else (1, 2)
    outcomes = vllm.outcomes(folder, cases.meaning_of(folder), sizes)
    return [Trial(case, ranks, *outcomes[ranks], prediction(checkpoint, ranks)) for ranks in sizes]


def try_fault(vllm, source, fault):
    """The outcome and the evidence, against what the checkpoint meant before the fault."""
    good = cases.make(source, planted.FAULTS[fault][0])
    return vllm.outcomes(planted.plant(good, fault), cases.meaning_of(good), (1,))[1]
