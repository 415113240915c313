"""The quantizer's time and peak memory as a Llama 1,024 wide grows deeper."""

import argparse
import sys
import tempfile
from pathlib import Path

from .processes import measured

_SAVE = """
import pathlib, sys
from benchmarks.random_model import llama, save_random_model
save_random_model(pathlib.Path(sys.argv[1]), llama(1024, 4096, int(sys.argv[2]), 16, 4, 32000))
"""
RUNS: dict[str, list[object]] = {
    "dynamic, with no verdict": ["--no-verify"],
    "dynamic": [],
    "static": ["--config", "static", "--samples", 2, "--max-length", 64],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=[4, 40])
    depths = parser.parse_args().layers
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for layers in depths:
            source = Path(scratch) / str(layers)
            measured(sys.executable, "-c", _SAVE, source, layers)
            for name, flags in RUNS.items():
                arguments = ["--model", source, "--out", f"{source}-out", *flags]
                costs[name, layers] = measured(sys.executable, "-m", "quantize", *arguments)

    from .harness import print_table

    growth = {name: costs[name, depths[1]][1] / costs[name, depths[0]][1] - 1 for name in RUNS}
    rows = [
        [name, *("{:.1f} s, {:.2f} GB".format(*costs[name, depth]) for depth in depths), f"{growth[name]:+.0%}"]
        for name in RUNS
    ]
    print_table(["", *(f"{depth} layers" for depth in depths), "memory"], rows)
    return int(max(growth.values()) >= 0.2)


if __name__ == "__main__":
    sys.exit(main())
