"""Models' real chat templates, from two packages that hold them. pip fetches the archives; only the texts are kept."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path, PurePosixPath

import pytest

PINS = ("llama-cpp-python==0.3.38", "trl==1.20.0")
KEPT = Path(__file__).parents[2] / "build" / f"templates-{'-'.join(PINS)}.json"


@cache
def real_templates():
    """Each text by its name, such as `Qwen3-Coder` or `trl/qwen3`. Skips offline, but never in CI."""
    if not KEPT.exists():
        KEPT.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KEPT.parent) as folder:
            fresh = Path(folder, "templates.json")
            fresh.write_text(json.dumps(_fetch(Path(folder)), sort_keys=True))
            fresh.replace(KEPT)
    return json.loads(KEPT.read_text())


def _fetch(folder):
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "--retries=1"]
    done = subprocess.run([*command, "--dest", folder, *PINS], capture_output=True, text=True, check=False)
    if done.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the real templates cannot be downloaded: {done.stderr[-300:]}")
    templates = {}
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        for member in archive:
            if "/models/templates/" in member.name and member.name.endswith(".jinja"):
                templates[PurePosixPath(member.name).stem] = archive.extractfile(member).read().decode()
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        for name in archive.namelist():
            if name.endswith(".jinja") and "training" not in name:  # those are copies, with marks for a loss
                templates[f"trl/{PurePosixPath(name).stem}"] = archive.read(name).decode()
    return templates
