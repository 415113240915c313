"""Lets a command run in a checkout that is not installed, or whose .venv is not activated."""

import importlib.util
import os
import sys
from pathlib import Path

from ..errors import printable


def use_checkout() -> None:
    """If this Python lacks the libraries, start the same command line again with the .venv that make built."""
    root = Path(__file__).resolve().parents[2]
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "safetensors"))):
        venv = root / ".venv"
        python = str(venv / "bin/python")
        if not os.path.exists(python) or Path(sys.prefix).resolve() == venv.resolve():
            sys.exit("error: fp8kit is not installed for this Python: run `make setup`, or `pip install .`")
        print(f"using {printable(venv)}", file=sys.stderr, flush=True)
        os.execv(python, [python, *sys.orig_argv[1:]])
    if (root / "kernels/fp8_kernels").is_dir():
        sys.path.append(str(root / "kernels"))
