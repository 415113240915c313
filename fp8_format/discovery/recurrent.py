"""Turns the functions that transformers' recurrent mixers share into two ops: a convolution and a recurrence.

Without a cache, a mixer calls nothing else that looks along the tokens. The names are a convention of transformers
and no promise, so whoever relies on this must prove it on the model.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN


class MixerOps(Protocol):
    """As the backends' ops of these names, on one row of tokens. Each call has a state of its own."""

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool) -> Tensor: ...

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, delta: bool, normalise: bool = False
    ) -> Tensor:
        """The delta rule scales its result by the keys' width, as attention does."""


_ops: ContextVar[MixerOps | None] = ContextVar("mixer_ops", default=None)


@contextlib.contextmanager
def recurring(model: nn.Module, mixers: tuple[str, ...], ops: MixerOps) -> Iterator[None]:
    """For a while, and in this thread alone, these modules compute with `ops`."""
    for kind in {type(model.get_submodule(path)) for path in mixers}:
        namespace = vars(sys.modules[kind.__module__])
        for name, adapter in _ADAPTERS.items():
            if name in namespace and not isinstance(namespace[name], _Either):
                namespace[name] = _Either(namespace[name], adapter)
    token = _ops.set(ops)
    try:
        yield
    finally:
        _ops.reset(token)


class _Either:
    def __init__(self, theirs: Callable[..., Any], adapter: Callable[..., Any]) -> None:
        self._theirs = theirs
        self._adapter = adapter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ops = _ops.get()
        if ops is None:
            return self._theirs(*args, **kwargs)
        return self._adapter(ops, *args, **kwargs)


# The adapters take transformers' arguments, under its names. Their tensors have a batch axis of one.


def _convolution(
    ops: MixerOps,
    x: Tensor,  # [1, C, T]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation != 1:
        raise NotImplementedError("its convolution is dilated")
    silu = activation in ("silu", "swish")
    taps = weight.T.float().contiguous()
    y = ops.convolve(x.transpose(1, 2)[0], taps, None if bias is None else bias.float(), silu)
    if activation and not silu:
        y = ACT2FN[activation](y)
    return y[None].transpose(1, 2)


def _delta_rule(
    ops: MixerOps,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Gated DeltaNet, with a decay for each head, and KDA, with one for each key."""
    y = ops.recur(q[0], k[0], v[0], g[0].float(), beta[0], delta=True, normalise=use_qk_l2norm_in_kernel)
    return y[None], None


def _mamba2(
    ops: MixerOps,
    x: Tensor,  # [1, T, H, V]
    dt: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    **options: Any,
) -> Tensor:
    step = _step(dt[0], options.get("dt_bias"), options.get("dt_softplus", False))
    limits = tuple(options.get("dt_limit", (0.0, math.inf)))
    if limits != (0.0, math.inf) or not options.get("dt_softplus"):
        step = step.clamp(*limits)
    y = ops.recur(queries[0], keys[0], x[0], step * rates.float(), step, delta=False)
    if (skip := options.get("D")) is not None:
        y = y + x[0] * skip.to(y.dtype)[:, None]
    return y[None]


def _mamba1(
    ops: MixerOps,
    x: Tensor,  # [1, C, T]
    dt: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    **options: Any,
) -> Tensor:
    """Each channel is a head."""
    x, dt, keys, queries = (tensor.transpose(1, 2)[0] for tensor in (x, dt, keys, queries))
    step = _step(dt, options.get("delta_bias"), options.get("delta_softplus", False))
    log_decay = step[..., None] * rates.float()
    y = ops.recur(queries[:, None], keys[:, None], x[..., None], log_decay, step, delta=False)[..., 0]
    if (skip := options.get("D")) is not None:
        y = y + x * skip.to(y.dtype)
    if (gate := options.get("z")) is not None:
        y = y * F.silu(gate.transpose(1, 2)[0])
    return y[None].transpose(1, 2)


def _step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.to(torch.float32)
    if bias is not None:
        dt = dt + bias.float()
    return F.softplus(dt) if softplus else dt


_ADAPTERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
}
