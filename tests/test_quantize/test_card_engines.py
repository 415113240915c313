"""The card, the summary and `check` name an engine only where it is known to work, and say how the others fail."""

import re

import pytest
import yaml

from conftest import ROOT, run
from foreign import dialect
from fp8_format.checkpoint.validation import open_checkpoint
from models import rewrite, tensors_of
from quantize.compat.finding import ENGINES, Finding
from quantize.convert.rewrite import convert, portable_plan
from quantize.report.usage import NOT_SERVED, describe_usage


def card_of(folder):
    _, front, body = (folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front), body


def test_each_engine_that_is_named_has_a_snippet(tiny, quantized):
    metadata, body = card_of(quantized(tiny()))
    assert metadata["library_name"] == "transformers" and metadata["tags"][-2:] == ["transformers", "vllm"]
    assert "```sh\nvllm serve FOLDER_OR_HUB_ID\n```" in body and "```python" in body
    assert not re.search("Do not|SGLang|TGI", body)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3", pytest.param("qwen2_audio", marks=pytest.mark.slow)])
def test_the_transformers_snippet_runs(census, quantized, kind, capsys):
    out = quantized(census(kind))
    code, names = re.search(r"(?s)```python\n(.*?)```", card_of(out)[1])[1], {}
    exec(code.replace("FOLDER_OR_HUB_ID", str(out)), names)
    assert "The capital of France is" in capsys.readouterr().out
    assert type(names["model"]).__name__ == open_checkpoint(out).source.config["architectures"][0]


def test_an_engine_that_refuses_is_warned_of_and_not_recommended(tiny, quantized):
    metadata, body = card_of(quantized(tiny("granitemoe")))
    assert metadata["library_name"] == "vllm" and "transformers" not in metadata["tags"] and "```python" not in body
    assert f"**Do not load it in {ENGINES['transformers']}**: it stops with an error." in body


def test_our_server_is_not_recommended_for_a_type_that_it_refuses(census, tiny, quantized):
    table = (ROOT / "docs/architectures.md").read_text()
    assert [*NOT_SERVED] == re.findall(r"(?m)^\| `(\S+)` \| yes[^|]*\|[^|]*\| refused \|", table)
    body = card_of(quantized(census("openai-gpt")))[1]
    assert "fp8kit serve" not in body and "cannot run this architecture" in body
    assert "fp8kit serve FOLDER_OR_HUB_ID" in card_of(quantized(tiny()))[1]


def test_a_misread_is_called_one_and_a_doubt_gets_no_snippet(tiny, quantized):
    found = [Finding("vllm", "it swaps <b>", silent=True), Finding("transformers", "a doubt", fatal=False)]
    usage = describe_usage(open_checkpoint(quantized(tiny())), found)
    assert "it can give wrong values with no error.\n\n- it swaps &lt;b&gt;" in usage
    assert "vllm serve" not in usage and "transformers" not in usage


def test_kv_scales_get_their_flag(tiny, quantized):
    out = quantized(tiny(), "static", kv_cache=True, format="fp8")
    assert "vllm serve FOLDER_OR_HUB_ID --kv-cache-dtype fp8\n" in card_of(out)[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "gemma4"])
def test_transformers_is_not_offered_a_kv_cache_whose_heads_vary(census, quantized, kind):
    metadata, body = card_of(quantized(census(kind), kv_cache=True))
    assert "transformers" not in metadata["tags"] and "FP8 KV cache fails where head sizes vary by layer" in body


def test_converting_brings_the_card_up_to_date(tiny, quantized, tmp_path):
    out = quantized(tiny("granitemoe"))
    old = rewrite(out, tmp_path / "old", tensors_of(out))
    (old / "README.md").write_text((quantized(tiny()) / "README.md").read_text() + "My own words.\n")
    convert(portable_plan(open_checkpoint(old))[0], tmp_path / "new", False)
    metadata, body = card_of(tmp_path / "new")
    assert "transformers" not in str(metadata) and "vllm" in metadata["tags"]
    assert "```python" not in body and "Do not load it in transformers" in body and "My own words." in body


@pytest.mark.parametrize("rounded_again", [True, False])
def test_converting_leaves_no_stale_dialect_scheme_or_kl(tiny, quantized, tmp_path, rounded_again):
    if rounded_again:  # partial blocks are not portable
        old = quantized(tiny(intermediate_size=160), "block", verify=True)
    else:
        old = quantized(tiny(), "static", format="fp8", verify=True)
    assert "as fp8 |" in card_of(old)[1] and "| Measured | KL" in card_of(old)[1]
    plan, notes = portable_plan(open_checkpoint(old))
    convert(plan, tmp_path / "new", False)
    metadata, body = card_of(tmp_path / "new")
    assert metadata["tags"][:3] == ["fp8", "fp8kit", "compressed-tensors"] and metadata["tags"].count("fp8") == 1
    assert f"| Scheme | {plan.scheme}, as compressed-tensors |" in body
    assert ("rounded again" in str(notes)) == ("not measured since it was converted" in body) == rounded_again
    assert ("| Measured | KL" in body) != rounded_again


def test_check_tells_a_misread_from_a_refusal_and_from_what_was_not_run(tiny, tmp_path):
    report = run("quantize.check", dialect(tiny(), tmp_path, "modelopt channel")[0]).stdout
    assert re.search(r"transformers \S+ +WILL NOT WORK: it can give wrong values with no error\n", report)
    assert re.search(r"SGLang \S+ +WILL NOT WORK: it stops with an error\n", report)
    assert re.search(r"TGI \S+ +not known\n", report)


def test_check_takes_a_tensor_parallel_size(tiny, quantized):
    out = quantized(tiny())
    assert [run("quantize.check", out, "--for", "vllm", "-tp", ranks).returncode for ranks in "23"] == [0, 1]
    assert "must be at least 1" in run("quantize.check", out, "--tensor-parallel-size", "0").stderr
