"""Finds `quantize` and `serve` beside this package: a user's own quantize.py or serve.py comes first on the path."""

import importlib.util
import sys
import threading
from pathlib import Path
from types import ModuleType

_lock = threading.RLock()


def load(module: str) -> ModuleType:
    package, dot, rest = module.partition(".")
    init = Path(__file__).resolve().parents[1] / package / "__init__.py"
    with _lock:
        if package in sys.modules and Path(getattr(sys.modules[package], "__file__", None) or "").resolve() != init:
            package = f"fp8kit._{package}"  # the user's is in use under that name, as in `uvicorn serve:app`
        if package not in sys.modules:
            spec = importlib.util.spec_from_file_location(package, init)
            assert spec and spec.loader
            sys.modules[package] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[package])
            except BaseException:
                del sys.modules[package]
                raise
    return importlib.import_module(package + dot + rest)
