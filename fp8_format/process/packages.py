"""Finds `quantize` and `serve` beside `fp8kit`: a user's own quantize.py or serve.py comes first on the path."""

import importlib.util
from pathlib import Path
from types import ModuleType

HOME = Path(__file__).resolve().parents[2]


def load(module: str) -> ModuleType:
    package = module.partition(".")[0]
    found = importlib.util.find_spec(package)
    ours = found and found.origin and Path(found.origin).resolve().parent == HOME / package
    return importlib.import_module(module if ours else f"fp8kit._{module}")
