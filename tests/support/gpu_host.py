"""A Python that has only a usual GPU host's packages, no `make` and no network, beside an unbuilt copy of the source.

It is a real virtual environment of links, so child processes, `find_spec` and `importlib.metadata` all see the same.
"""

import os
import shutil
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]

# Those of the host's distributions that fp8kit or its tests import, or that torch and transformers look for.
ON_THE_HOST = {
    *("torch", "torchaudio", "torchvision", "triton", "numpy", "scipy", "scikit-learn", "einops", "timm", "pillow"),
    *("transformers", "accelerate", "peft", "huggingface-hub", "hf-xet", "safetensors"),
    *("tokenizers", "sentencepiece", "tiktoken", "protobuf", "jinja2", "pyyaml", "pandas", "pyarrow", "regex"),
    *("psutil", "rich", "prometheus-client", "httpx", "requests", "aiohttp", "packaging", "setuptools"),
    *("pytest", "pytest-xdist", "hypothesis"),
}
# Every other package of pyproject.toml.
NOT_ON_THE_HOST = {
    *("datasets", "fastapi", "starlette", "uvicorn", "pydantic", "llguidance"),
    *("compressed-tensors", "openai", "anthropic", "jsonschema", "ruff", "mypy", "types-pyyaml"),
}

_NO_NETWORK = """
import sys

def refuse(event, args):
    address = {"socket.connect": args[1:], "socket.getaddrinfo": [args]}.get(event)
    if address and isinstance(address[0], tuple) and address[0][0] not in (None, "127.0.0.1", "::1", "localhost"):
        raise OSError("this host has no network")

sys.addaudithook(refuse)
"""


def allowed_distributions():
    """Those that are installed here, and what they require: a newer version may need more than the host's does."""
    found, wanted = {}, [*ON_THE_HOST]
    while wanted:
        name = canonicalize_name(wanted.pop())
        distribution = next(iter(metadata.distributions(name=name)), None)
        if name in found or name in NOT_ON_THE_HOST or distribution is None:
            continue
        found[name] = distribution
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                wanted.append(requirement.name)
    return found


class GpuHost:
    def __init__(self, folder):
        self.checkout, self._environment = folder / "checkout", folder / "python"
        venv.create(self._environment, symlinks=True)
        self._link_packages()
        self._link_programs()
        built = shutil.ignore_patterns("*.so", "*.egg-info")
        for name in ("benchmarks", "configs", "fp8_format", "fp8kit", "kernels", "quantize", "serve", "tests"):
            shutil.copytree(ROOT / name, self.checkout / name, ignore=built)
        shutil.copy(ROOT / "pyproject.toml", self.checkout)

    def python(self, *arguments, typed="", timeout=900):
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env = kept | {"PYTHONPATH": ".:kernels", "PATH": str(self._environment / "bin")}
        command = [self._environment / "bin/python", *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.checkout, env=env, input=typed, capture_output=True, text=True, timeout=timeout
        )

    def _link_packages(self):
        site = Path(sysconfig.get_path("purelib", "venv", {"base": self._environment}))
        tops = {
            file.parts[0]: distribution
            for distribution in allowed_distributions().values()
            for file in distribution.files or ()
        }
        for top in tops.keys() - {"..", "__pycache__"}:
            (site / top).symlink_to(tops[top].locate_file(top))
        # Debian's own sitecustomize would come before one of ours.
        (site / "no_network.py").write_text(_NO_NETWORK)
        (site / "no_network.pth").write_text("import no_network\n")

    def _link_programs(self):
        """The system's, since Triton needs a C compiler and its tools."""
        for program in (path for folder in os.defpath.split(os.pathsep) for path in Path(folder).glob("*")):
            link = self._environment / "bin" / program.name
            if program.name not in ("make", "gmake") and not os.path.lexists(link):
                link.symlink_to(program)
