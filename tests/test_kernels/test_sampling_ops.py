"""The sampler's ops on every backend, against plain sorting and arithmetic in float64."""

import pytest
import torch

from bounds import checked_bounds
from fp8_kernels.backends import create_backend
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from models import DEVICE, assert_tight


@pytest.fixture(params=["reference", "triton", *usable_isas()])
def ops(request):
    if request.param in usable_isas():
        yield CpuBackend(request.param)
        return
    with checked_bounds():
        yield create_backend(request.param, DEVICE)


def test_penalise(ops):
    logits, counts, rows = torch.randn(3, 2100), torch.randint(0, 7, (5, 2100)).int(), torch.tensor([4, 0, 2]).int()
    penalties = torch.tensor([[1.5, 0.25, -0.5], [1, 0, 0], [0.5, 2, 0]])
    actual = ops.penalise(*(each.to(ops.device) for each in (logits, counts, rows, penalties))).cpu()
    repetition, presence, frequency = penalties.double().split(1, dim=1)
    seen, generated = counts[rows] > 0, counts[rows] // 2
    expected = logits * repetition ** (-logits.sign() * seen) - presence * (generated > 0) - frequency * generated
    assert_tight(actual, expected)
    assert torch.equal(actual[1], logits[1])  # whatever an earlier sequence left in that row of counts


def survivors(probabilities, top_k, top_p, min_p):
    leading = probabilities.double().sort(descending=True).values[: int(top_k) or None]
    leading = leading[: 1 + int((leading.cumsum(0) < top_p * leading.sum()).sum()) if top_p < 1 else None]
    return probabilities >= max(leading[-1], min_p * leading[0])


FILTERS = [(0, 1, 0), (1, 1, 0), (700, 1, 0), (0, 0.3, 0), (0, 0.95, 0), (0, 0, 0), (0, 1, 0.1), (90, 0.6, 0.02)]


@pytest.mark.parametrize("ties", [False, True])
def test_cutoff(ops, ties):
    logits = torch.randn(len(FILTERS), 2112) * 2
    probabilities = (logits.round() if ties else logits).softmax(dim=1)
    floor = ops.cutoff(probabilities.to(ops.device), torch.tensor(FILTERS, device=ops.device)).cpu()
    for row, least, settings in zip(probabilities, floor, FILTERS, strict=True):
        assert torch.equal(row >= least, survivors(row, *settings)), settings


def drawn_by_sorting(logits, temperature, outer, inner, filters):
    probabilities = (logits.double() / temperature).softmax(dim=0)
    kept = probabilities * survivors(probabilities, *filters)
    blocks = torch.nn.functional.pad(kept, (0, -len(kept) % 64)).view(-1, 64)
    block = int((blocks.sum(dim=1).cumsum(0) <= outer * kept.sum()).sum())
    return 64 * block + int((blocks[block].cumsum(0) <= inner * blocks[block].sum()).sum())


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("filtered", [False, True])
def test_draw(ops, ties, filtered):
    filters = FILTERS * (1 if ops.name == "triton" else 12)  # its interpreter is slow
    logits, draws = torch.randn(len(filters), 1003) * 2, torch.rand(len(filters), 3) + torch.tensor([0.5, 0, 0])
    logits[:, 100:300] = -torch.inf
    logits = logits.round() if ties else logits
    given = torch.tensor(filters, device=ops.device) if filtered else None
    tokens = ops.draw(logits.to(ops.device), draws.to(ops.device), given)
    rows = zip(logits, draws.tolist(), filters, strict=True)
    assert tokens.tolist() == [
        drawn_by_sorting(row, *draw, each if filtered else FILTERS[0]) for row, draw, each in rows
    ]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_draw_within_the_vocabulary(ops, value):
    logits, draws = torch.full((len(FILTERS), 1003), value), torch.full((len(FILTERS), 3), 0.9)
    tokens = ops.draw(logits.to(ops.device), draws.to(ops.device), torch.tensor(FILTERS, device=ops.device))
    assert all(0 <= token < 1003 for token in tokens.tolist())
