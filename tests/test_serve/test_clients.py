"""Other programs against a real server process."""

import json

import pytest

from benchmarks.harness import server
from conftest import download, run
from models import SMOLLM2


@pytest.mark.slow
def test_lm_evaluation_harness_scores_a_server(quantized, tmp_path):
    pytest.importorskip("lm_eval", reason="`make test-all` installs lm-evaluation-harness")
    out = quantized(download(SMOLLM2))
    with server(out) as (_, port):
        model = f"model={out},base_url=http://127.0.0.1:{port}/v1/completions,tokenizer={out}"
        tasks = ["--include_path", "tests/lm_eval_task", "--tasks", "capitals,capitals_generated"]
        result = run(
            "lm_eval",
            "--model",
            "local-completions",
            "--model_args",
            model,
            *tasks,
            "--batch_size",
            4,
            "--output_path",
            tmp_path,
        )
    assert result.returncode == 0, result.stderr
    scores = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"]
    assert scores["capitals"]["acc,none"] == 1
    assert scores["capitals_generated"]["exact_match,none"] >= 0.5
