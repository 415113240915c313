"""A part of `make vllm-check`: the checkpoints that are hardest to get right, in vLLM's own loaders."""

from functools import cache

import pytest

from quantize.compat.finding import ENGINES
from vllm_proof import cases, planted, tiny_models, trials

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not trials.SITE.exists(), reason="make vllm-check or make test-all installs vLLM"),
    pytest.mark.filterwarnings("ignore"),  # transformers' remarks on the tiny configs
]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with trials.started_vllm(tmp_path_factory.mktemp("vllm")) as started:
        yield started


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda kind: tiny_models.save_model(tmp_path_factory.mktemp("model") / cases.SOURCE, kind))


def test_check_names_the_version_that_runs(vllm):
    assert ENGINES["vllm"] == f"vLLM {vllm.version}"


@pytest.mark.parametrize("fault", planted.FAULTS)
def test_a_planted_fault_is_caught(vllm, source, fault):
    assert trials.try_fault(vllm, source("llama"), fault)[0] == "misread"


@pytest.mark.parametrize(
    ("kind", "case", "alone", "on_two_ranks"),
    [
        ("llama", "dynamic", "right", "right"),
        ("llama", "static-fp8", "right", "right"),
        ("llama", "converted", "right", "right"),
        ("gemma4+k=v", "spare-even", "right", "right"),
        ("granitemoehybrid", "spare-even", "right", "right"),
        ("deepseek_v3", "static", "right", "right"),
        ("gpt2", "static-kv", "right", "right"),
        ("gpt_bigcode", "block", "right", "right"),
        ("gpt_bigcode", "block-fp8", "refused", "refused"),
        ("nemotron_h+nano", "block", "right", "right"),
        ("nemotron_h+nano", "block-fp8", "refused", "refused"),
        ("llama+ragged", "block", "right", "refused"),  # three heads
        ("llama+ragged", "block-fp8", "misread", "refused"),
        ("llama+odd-blocks", "block", "right", "refused"),
        ("mistral3", "block", "right", "refused"),  # two KV heads of 64
        ("mistral3", "converted-block", "right", "refused"),
        ("granitemoehybrid", "static", "right", "refused"),
        ("gpt_oss", "block", "refused", "refused"),
        ("gpt_oss", "block-fp8", "misread", "refused"),  # two KV heads of 64
        ("gpt_oss", "converted-block", "refused", "refused"),
    ],
)
def test_vllm_does_what_check_says(vllm, source, kind, case, alone, on_two_ranks):
    results = trials.try_case(vllm, source(kind), case)
    assert [trial.outcome for trial in results] == [alone, on_two_ranks], results
    assert [trial.predicted for trial in results] == [alone, on_two_ranks]


def test_mistral_4_is_refused_for_want_of_a_class(vllm, tmp_path):
    source = tiny_models.save_wrapped_model(tmp_path / cases.SOURCE, "mistral3", "mistral4")
    for trial in trials.try_case(vllm, source, "dynamic"):
        assert trial.outcome == trial.predicted == "refused"
        assert "No model architectures are specified" in trial.evidence


def test_a_calibrated_input_scale_would_change_latent_attention(vllm, tmp_path, monkeypatch):
    monkeypatch.setattr("fp8_format.checkpoint.plan.exact_for_one", lambda scale: 1 / 100)  # 100 rounds to 96
    source = tiny_models.save_model(tmp_path / cases.SOURCE, "deepseek_v3")
    alone, _ = trials.try_case(vllm, source, "static")
    assert alone.outcome == "misread"
    assert "absorbed with a gain of 0.96" in alone.evidence
