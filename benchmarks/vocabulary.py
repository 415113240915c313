"""The time and peak memory of --max-kl on a 34 MB Llama with a vocabulary of 262,144, where logits are all the cost."""

import argparse
import sys
import tempfile
from pathlib import Path

from .processes import measured

_SAVE = """
import pathlib, sys
from benchmarks.random_model import llama, save_random_model
save_random_model(pathlib.Path(sys.argv[1]), llama(64, 128, 2, 4, 2, 262144) | {"tie_word_embeddings": True})
"""
_MOST_GIGABYTES = 1.6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-kl", default="0.002")
    limit = parser.parse_args().max_kl
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        measured(sys.executable, "-c", _SAVE, source)
        seconds, peak = measured(sys.executable, "-m", "quantize", source, "--out", f"{source}-out", "--max-kl", limit)
    print(f"{seconds:.0f} s, {peak:.2f} GB")
    return int(peak >= _MOST_GIGABYTES)


if __name__ == "__main__":
    sys.exit(main())
