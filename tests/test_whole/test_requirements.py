"""fp8kit and vLLM can be installed into one environment."""

import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from conftest import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {canonicalize_name(line.name): line.specifier for line in map(Requirement, PROJECT["dependencies"])}

# What vLLM 0.36.0's metadata asks of each package that we also need, and a version that should satisfy both.
VLLM = {
    "torch": ("==2.14.0", "2.14.0"),
    "transformers": (">=5.18.0,<5.28.0", "5.27.1"),
    "huggingface-hub": (">=2.6.0", "2.6.0"),
    "safetensors": (">=0.6.2", "0.8.0"),
    "protobuf": (
        ">=5.29.6,!=6.30.*,!=6.31.*,!=6.32.*,!=6.33.0.*,!=6.33.1.*,!=6.33.2.*,!=6.33.3.*,!=6.33.4.*",
        "5.29.6",
    ),
    "fastapi": (">=0.133.0,<0.137.0", "0.136.0"),
    "pydantic": (">=2.12.0", "2.12.0"),
    "prometheus-client": (">=0.18.0", "0.20.0"),
    "llguidance": (">=1.7.0,<1.8.0", "1.7.6"),
    "pillow": (">=13.0.0", "13.0.0"),
    "numpy": (">=1.22,<2.5", "2.2.0"),  # through numba 0.65.0
    "triton": ("~=3.8.0", "3.8.0"),  # through torch 2.14.0
}
ANY_VERSION = {"sentencepiece", "psutil", "pyyaml", "regex"}
NOT_NAMED = {"accelerate", "datasets", "pyarrow", "uvicorn", "rich", "jinja2"}


def test_every_requirement_has_been_compared():
    assert OURS.keys() == VLLM.keys() | ANY_VERSION | NOT_NAMED


@pytest.mark.parametrize("name", VLLM)
def test_one_version_satisfies_both(name):
    theirs, version = VLLM[name]
    assert version in OURS[name] & theirs


@pytest.mark.parametrize("name", ["transformers", "triton"])
def test_a_package_whose_private_parts_we_use_is_bounded(name):
    assert metadata.version(name) in OURS[name]
    assert "99" not in OURS[name]
