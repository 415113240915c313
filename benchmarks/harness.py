"""What the benchmarks share: a server process on loopback, and Markdown tables."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from fp8_kernels.cpu.library import usable_isas

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def server(model: object, *flags: object, tree: Path = ROOT) -> Iterator[tuple["subprocess.Popen[str]", int]]:
    """A real server on a free port of 127.0.0.1, from the code in `tree`. Yields its process and that port."""
    command = [sys.executable, "-m", "serve", "--model", str(model), "--port", "0", *map(str, flags)]
    env = None if tree == ROOT else os.environ | {"PYTHONPATH": f"{tree}:{tree / 'kernels'}"}
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tree, env=env)
    try:
        yield process, wait_for_port(process)
    finally:
        process.terminate()
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()


def wait_for_port(process: "subprocess.Popen[str]") -> int:
    """Reads the log up to the server's address, then passes the rest on."""
    log, lines = process.stderr, []
    assert log is not None
    for line in log:
        if found := re.search(r"at http://127\.0\.0\.1:(\d+)", line):
            threading.Thread(target=lambda: sys.stderr.writelines(log), daemon=True).start()
            return int(found[1])
        lines.append(line)
    raise RuntimeError("the server did not start:\n" + "".join(lines))


def copy_of(commit: str, scratch: Path) -> Path:
    """Its files, in a new folder under `scratch`."""
    tree, archive = scratch / "other", scratch / "other.tar"
    subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(tree, filter="data")
    return tree


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else []
    kernels = os.environ.get("FP8KIT_CPU_ISA") or (usable_isas() or ["reference"])[-1]
    processor = next(iter(names), platform.machine())
    return f"{processor}, {kernels} kernels, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
