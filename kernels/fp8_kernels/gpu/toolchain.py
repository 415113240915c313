"""Triton builds a small C extension before its first launch on a GPU, so it needs a compiler and Python's headers."""

import os
import shutil
import subprocess
import sys
import sysconfig

import triton


def require_toolchain() -> None:
    """Raises ValueError, with the packages to install. Otherwise each kernel would fail in turn, and obscurely."""
    if triton.knobs.build.impl:  # the user builds it some other way
        return
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton looks on Debian
    include, named = sysconfig.get_paths(scheme)["include"], os.environ.get("CC")
    compiler = shutil.which(named) if named else shutil.which("gcc") or shutil.which("clang")
    missing = {}
    if compiler and _finds(compiler, include, "stdlib.h"):
        has_python = _finds(compiler, include, "Python.h")  # it may be on the compiler's own path
    else:
        has_python = os.path.exists(os.path.join(include, "Python.h"))
        missing["a working C compiler" + (f" (CC is {named})" if named else "")] = "build-essential"
    if not has_python:
        missing[f"Python.h (not in {include})"] = f"python3.{sys.version_info.minor}-dev"
    if missing:
        raise ValueError(
            f"Triton needs {' and '.join(missing)} to launch kernels: install {' '.join(missing.values())} "
            "(on Debian or Ubuntu), or use the slow --backend reference"
        )


def _finds(compiler: str, include: str, header: str) -> bool:
    command = [compiler, "-E", f"-I{include}", "-x", "c", "-"]
    return subprocess.run(command, input=f"#include <{header}>\n", capture_output=True, text=True).returncode == 0
