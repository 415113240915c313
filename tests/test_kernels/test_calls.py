"""Calls into the C core are checked against the structs in calls.h."""

import pytest
import torch

from fp8_kernels.cpu import calls, library
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.operands import Routing

pytestmark = pytest.mark.skipif(not library.usable_isas(), reason="the C core is not built")


def combine_with_header(monkeypatch, tmp_path, old="", new=""):
    text = library.HEADER.read_text()
    assert old in text
    (tmp_path / "calls.h").write_text(text.replace(old, new))
    monkeypatch.setattr(library, "HEADER", tmp_path / "calls.h")
    monkeypatch.setattr(library, "_encoders", library._encoders.__wrapped__)
    ops = CpuBackend()
    return lambda: ops.combine(torch.ones(2, 3), Routing(torch.tensor([[1.0, 2.0]]), None, None)).tolist()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("i64 rows, top_k, width;", "i64 top_k, rows, width;", "combine takes .*top_k, rows"),
        ("i64 rows, top_k, width;", "i64 rows, top_k, columns;", "combine takes .*columns"),
        ("i64 rows, top_k, width;", "i64 rows, top_k, width, extra;", "combine takes .*extra"),
        ("i64 rows, top_k, width;", "i64 rows, top_k;", "combine takes .*top_k. in"),
        ("i64 rows, top_k, width;", "i64 rows, top_k; double width;", "double width, not 3"),
        ("i64 rows, top_k, width;", "i64 rows, top_k; float *width;", "float .width, not 3"),
        ("i64 rows, top_k, width;", "i64 rows, top_k; int width;", "cannot hold int width"),
        ("const float *pairs, *weights;", "const int32_t *pairs, *weights;", "int32_t .pairs, not .*float32"),
        ("const float *pairs, *weights;", "i64 pairs, weights;", "i64 pairs, not a tensor"),
    ],
)
def test_a_planted_mismatch_is_refused_by_name(monkeypatch, tmp_path, old, new, words):
    with pytest.raises(TypeError, match=words):
        combine_with_header(monkeypatch, tmp_path, old, new)()


def test_only_the_first_call_pays_for_the_check(monkeypatch, tmp_path):
    combine = combine_with_header(monkeypatch, tmp_path)
    assert combine() == [[3.0] * 3]
    monkeypatch.setattr(calls.Field, "accepts", None)
    assert combine() == [[3.0] * 3]
