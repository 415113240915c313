"""The sampler's two ops, on the reference and in Triton, against plain sorting and arithmetic in float64."""

import pytest
import torch

from bounds import checked_bounds
from fp8_kernels.backends import create_backend
from models import DEVICE, assert_tight


@pytest.fixture(params=["reference", "triton"])
def ops(request):
    with checked_bounds():
        yield create_backend(request.param, DEVICE)


def test_penalise(ops):
    logits, counts, rows = torch.randn(3, 2100), torch.randint(0, 7, (5, 2100)).int(), torch.tensor([4, 0, 2]).int()
    penalties = torch.tensor([[1.5, 0.25, -0.5], [1, 0, 0], [0.5, 2, 0]])
    actual = ops.penalise(*(each.to(DEVICE) for each in (logits, counts, rows, penalties))).cpu()
    repetition, presence, frequency = penalties.double().split(1, dim=1)
    seen, generated = counts[rows] > 0, counts[rows] // 2
    expected = logits * repetition ** (-logits.sign() * seen) - presence * (generated > 0) - frequency * generated
    assert_tight(actual, expected)
    assert torch.equal(actual[1], logits[1])  # whatever an earlier sequence left in that row of counts


def survivors(probabilities, top_k, top_p, min_p):
    leading = probabilities.double().sort(descending=True).values[: int(top_k) or None]
    leading = leading[: 1 + int((leading.cumsum(0) < top_p * leading.sum()).sum()) if top_p < 1 else None]
    return probabilities >= max(leading[-1], min_p * leading[0])


@pytest.mark.parametrize("ties", [False, True])
def test_cutoff(ops, ties):
    filters = [(0, 1, 0), (1, 1, 0), (700, 1, 0), (0, 0.3, 0), (0, 0.95, 0), (0, 0, 0), (0, 1, 0.1), (90, 0.6, 0.02)]
    logits = torch.randn(len(filters), 2112) * 2
    probabilities = (logits.round() if ties else logits).softmax(dim=1)
    floor = ops.cutoff(probabilities.to(DEVICE), torch.tensor(filters, device=DEVICE)).cpu()
    for row, least, settings in zip(probabilities, floor, filters, strict=True):
        assert torch.equal(row >= least, survivors(row, *settings)), settings
