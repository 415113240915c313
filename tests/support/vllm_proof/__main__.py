"""Holds `fp8kit check --for vllm` and our defaults to what vLLM does. Exits with 1 on any failure."""

import argparse
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from transformers.utils import logging

from . import cases, planted, tiny_models, trials


def _try_kind(vllm, folder, kind, chosen):
    source = tiny_models.save_model(folder / cases.SOURCE, kind)
    for case in chosen or cases.cases_of(kind):
        for trial in trials.try_case(vllm, source, case):
            print(
                f"{kind:22} {case:16} tp={trial.ranks} {trial.outcome:8} {trial.failure} {trial.evidence}", flush=True
            )
            yield "failures" if trial.failure else trial.outcome


def _try_faults(vllm, folder):
    source = tiny_models.save_model(folder / cases.SOURCE, "llama")
    for fault in planted.FAULTS:
        outcome, evidence = trials.try_fault(vllm, source, fault)
        caught = outcome == "misread"
        print(f"{'planted':22} {fault:21} {'caught' if caught else 'MISSED':8} {evidence}", flush=True)
        yield "planted faults caught" if caught else "failures"


def main():
    parser = argparse.ArgumentParser("vllm_proof", description=__doc__)
    parser.add_argument("--types", nargs="+", default=tiny_models.KINDS, metavar="TYPE[+TAG]")
    parser.add_argument("--cases", nargs="+", choices=[cases.SOURCE, *cases.RECIPES, *cases.CONVERTED])
    parser.add_argument("--keep", type=Path, metavar="NEW_DIR", help="leave the checkpoints here")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable_progress_bar()
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch, trials.started_vllm(Path(scratch)) as vllm:
        root = args.keep or Path(scratch)
        counts.update(_try_faults(vllm, root / "planted"))
        for kind in args.types:
            counts.update(_try_kind(vllm, root / kind, kind, args.cases))
            if not args.keep:
                shutil.rmtree(root / kind)
    print(f"vLLM {vllm.version}: " + ", ".join(f"{count} {what}" for what, count in counts.items()))
    return int(counts["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main())
