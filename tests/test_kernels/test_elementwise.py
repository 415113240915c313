"""The CPU's stand-ins for ATen's elementwise ops, against ATen."""

import random

import pytest
import torch

from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.reference import Reference

aten = torch.ops.aten
UNARY = [
    *((getattr(aten, name).default, (), {}) for name in ("neg", "clone", "relu", "sigmoid", "tanh", "silu", "gelu")),
    *((getattr(aten, name).default, (), {}) for name in ("exp", "softplus", "rsqrt")),
    *((aten.pow.Tensor_Scalar, (exponent,), {}) for exponent in (2, 3.0, 0.5, -0.5, -1, 1.75, 0)),
    *((op, (0.3,), {}) for op in (aten.add.Scalar, aten.sub.Tensor, aten.mul.Tensor, aten.div.Scalar)),
    (aten.gelu.default, (), {"approximate": "tanh"}),
    (aten.softplus.default, (2, 5.0), {}),
    (aten.rsub.Scalar, (1, 2), {}),
    (aten.sub.Scalar, (3, 2), {}),
    (aten.clamp.default, (-1, 0.5), {}),
    (aten.clamp.default, (None, 7.0), {}),
    (aten.clamp.default, (), {"min": 0.1}),
]
BINARY = [aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor]


@pytest.fixture(params=usable_isas())
def ops(request):
    return CpuBackend(request.param)


@pytest.fixture
def covered(ops, monkeypatch):
    """Runs a stand-in, and fails if that leaves the work to ATen."""
    calls, call = [], ops._call
    monkeypatch.setattr(ops, "_call", lambda op, **arguments: (calls.append(op), call(op, **arguments)))
    kernels = ops.torch_kernels

    def run(op, *args, **kwargs):
        calls.clear()
        result = kernels[op](*args, **kwargs)
        assert calls
        return result

    return run


def scattered(rng, shape):
    """Random values in a random memory order, with gaps."""
    order, steps = rng.sample(range(len(shape)), len(shape)), [rng.choice([1, 1, 2]) for _ in shape]
    whole = torch.empty_permuted([size * step for size, step in zip(shape, steps, strict=True)], order).normal_()
    return whole[tuple(slice(None, None, step) for step in steps)]


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    strides = zip(actual.shape, actual.stride(), expected.stride(), strict=True)
    assert not actual.numel() or all(size == 1 or ours == theirs for size, ours, theirs in strides)


def test_only_the_cpu_backend_has_stand_ins():
    assert Reference(torch.device("cpu")).torch_kernels == {}


def test_each_function_over_the_whole_range(covered):
    sizes = torch.cat([torch.logspace(-30, 30, 301), torch.linspace(0, 10, 1001), torch.tensor([88.5, 89, 100, 200])])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    for op, args, kwargs in UNARY:
        cancels = op in (aten.gelu.default, aten.sub.Tensor, aten.add.Scalar)
        expected = op(x.double(), *args, **kwargs).float()
        actual = covered(op, x, *args, **kwargs)
        torch.testing.assert_close(actual, expected, rtol=5e-7, atol=5e-7 if cancels else 1e-36, equal_nan=True)


def test_infinities(covered):
    x = torch.tensor([torch.inf, -torch.inf])
    for name in ("exp", "tanh", "sigmoid", "softplus", "relu"):
        op = getattr(aten, name).default
        assert torch.equal(covered(op, x), op(x))


def test_broadcasts_and_strides_give_the_bits_and_memory_order_of_aten(covered):
    rng = random.Random(0)
    for _ in range(150):
        shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 6))]
        if shape:
            shape[rng.randrange(len(shape))] = rng.choice([0, 7, 16, 37])
        part = [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]]
        a, b = scattered(rng, shape), scattered(rng, part)
        op, operands = (
            rng.choice(BINARY),
            rng.choice([(a, b), (b, a), (b.expand(shape), a), (a, scattered(rng, shape))]),
        )
        assert_same(covered(op, *operands), op(*operands))
        assert_same(covered(aten.clone.default, a), a.clone())
        contiguous = {"memory_format": torch.contiguous_format}
        assert_same(covered(aten.clone.default, b.expand(shape), **contiguous), b.expand(shape).clone(**contiguous))
        if 0 < len(shape) < 6:
            dim, other = rng.randrange(-len(shape), len(shape)), scattered(rng, shape)
            assert_same(covered(aten.stack.default, [a, other], dim), torch.stack([a, other], dim).contiguous())
            pieces = [a, other.narrow(dim, 0, shape[dim] // 2), other]
            assert_same(covered(aten.cat.default, pieces, dim), torch.cat(pieces, dim).contiguous())
    a, b = torch.randn(2, 50)
    torch.testing.assert_close(covered(aten.sub.Tensor, a, b, alpha=0.3), a - 0.3 * b)


def test_an_element_has_the_same_bits_in_any_place_and_on_any_thread_count(covered):
    x = torch.randn(7, 41, 53).mul(3).abs_().transpose(0, 1)[..., 1:]
    for op, args, kwargs in UNARY:
        torch.set_num_threads(1)
        whole = covered(op, x, *args, **kwargs)
        for part in ((3, 2, 5), (slice(None), 1, 51), (slice(5, 9), slice(None), slice(3, None, 2))):
            assert torch.equal(covered(op, x[part], *args, **kwargs), whole[part])
        torch.set_num_threads(3)
        assert torch.equal(covered(op, x, *args, **kwargs), whole)


def test_other_arguments_go_to_aten(ops):
    x, whole = torch.randn(2, 3), torch.arange(3)
    for op, *args in [
        (aten.add.Tensor, whole, 1),
        (aten.mul.Tensor, x, whole),
        (aten.mul.Tensor, x, True),
        (aten.mul.Tensor, x, 1j),
        (aten.div.Tensor, x.double(), x),
        (aten.neg.default, torch.randn([2] * 7)),
        (aten.clone.default, x.bfloat16()),
        (aten.cat.default, [x, torch.empty(0)]),
        (aten.stack.default, [whole, whole]),
    ]:
        assert_same(ops.torch_kernels[op](*args), op(*args))
    for op, *args in [(aten.add.Tensor, x, x.T), (aten.cat.default, [x, x.T]), (aten.stack.default, [x, x[:1]], 1)]:
        with pytest.raises(RuntimeError, match="size"):
            ops.torch_kernels[op](*args)
