"""With fla, causal-conv1d and mamba-ssm installed, host tensors and float32 still go through torch."""

import os
import subprocess
import sys
from types import ModuleType

import pytest
import torch

from conftest import ROOT
from fp8_format.discovery.optional_kernels import guard_optional_kernels
from simulated_cuda import simulated_cuda

KERNELS = {
    "causal_conv1d": ["causal_conv1d_fn", "causal_conv1d_update"],
    "fla.ops.gated_delta_rule": ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"],
    "fla.ops.kda": ["chunk_kda", "fused_recurrent_kda"],
    "mamba_ssm.ops.selective_scan_interface": ["mamba_inner_fn", "selective_scan_fn"],
    "mamba_ssm.ops.triton.selective_state_update": ["selective_state_update"],
    "mamba_ssm.ops.triton.ssd_combined": ["mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"],
}
KERNEL = "def {}(*args, **kwargs):\n    raise ValueError('the kernel was given a host tensor')\n"
# Later versions of transformers look at the device themselves. Without that table they do as 5.17 does.
JOB = """
import sys, torch
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels
getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
from fp8_format.files.source import open_source
from quantize import quantize
from serve import LLM, SamplingParams
from quantize.quality.evaluate import Reference

def job(source):
    out = quantize(source, source + "-fp8", "static", samples=2, max_length=32, verify=True, device="cpu")
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    return LLM(out, backend="cpu").generate("Why?", params)[0].outputs[0].token_ids

for step, source in zip(sys.argv[1::2], sys.argv[2::2]):
    ids = torch.arange(4)[None]
    try:
        AutoModelForCausalLM.from_pretrained(source)(input_ids=ids)
        sys.exit(f"transformers did not call the stand-ins for {source}")
    except ValueError as error:
        assert "host tensor" in str(error), error
    if step == "job":
        print(len(job(source)))
    else:
        print(len(Reference(open_source(source)).logits(ids[0].tolist())))
"""


@pytest.mark.slow
def test_quantizing_a_verdict_serving_and_evaluating_work_beside_the_packages(census, tmp_path):
    for module, functions in KERNELS.items():
        folder = tmp_path / "site"
        for part in module.split("."):
            folder /= part
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "__init__.py").touch()
        (folder / "__init__.py").write_text("".join(map(KERNEL.format, functions)))
    steps = {"qwen3_5_text": "job", "mamba2": "job", "mamba": "job", "qwen3_next": "reference"}
    arguments = []
    for kind, step in steps.items():
        (tmp_path / kind).symlink_to(census(kind))
        arguments += [step, tmp_path / kind]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "site", *sys.path]))}
    result = subprocess.run([sys.executable, "-c", JOB, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.stdout.split() == ["3", "3", "3", "4"], result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="it simulates a GPU")
@pytest.mark.parametrize("with_hub_kernels", [False, True])
def test_only_16_bits_on_a_gpu_reach_the_kernel(monkeypatch, with_hub_kernels):
    from transformers.integrations import hub_kernels
    from transformers.models.mamba import modeling_mamba

    package = ModuleType("stand_in")
    package.mix = lambda x, tile=None: "kernel"
    monkeypatch.setitem(sys.modules, "stand_in", package)
    if not with_hub_kernels:  # the package `kernels` makes a module of the function
        monkeypatch.setattr(hub_kernels, "use_kernel_forward_from_hub", lambda _: lambda function: function)
    bound = hub_kernels.use_kernel_func_from_hub_with_fallback("mix", "stand_in")(lambda x: "torch")
    monkeypatch.setattr(modeling_mamba, "mix", bound, raising=False)
    guard_optional_kernels(modeling_mamba.MambaRMSNorm(4))
    assert modeling_mamba.mix(torch.ones(1, dtype=torch.bfloat16), tile=8) == "torch"
    with simulated_cuda():
        on_card = torch.ones(1, device="cuda")
        assert modeling_mamba.mix(on_card, tile=8) == "torch"
        assert modeling_mamba.mix(on_card.bfloat16(), tile=8) == "kernel"
