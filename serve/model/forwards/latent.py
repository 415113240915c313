"""Latent attention without its expansion, so that the cache holds one latent for all heads.

A head's key is K c and its value V c, for a latent c. So q . K c = (K^T q) . c, and V can be applied after mixing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_format.discovery.mixing import AttentionCall
from fp8_kernels.operands import FP8, Quantizer, Weight

from ..calls import Calls
from ..layers import Absorbed, Linear


def absorb(module: Any, call: AttentionCall, heads: range, calls: Calls) -> Absorbed:
    """Its matrices can be loaded only after the module's own."""
    assert call.expansion
    read = partial(_read, module, call, heads, calls)
    return Absorbed(
        rounding=Linear(call.value_dim, call.value_dim, partial(_read_rounding, module, call, calls), derived=True),
        to_latent=Linear(call.value_dim, call.expansion.key_dim, partial(read, True), derived=True),
        from_latent=Linear(call.expansion.value_dim, call.value_dim, partial(read, False), derived=True),
    )


def _read(module: Any, call: AttentionCall, heads: range, calls: Calls, for_keys: bool, *_: Any) -> tuple[Weight, None]:
    """The expansion is linear, so that of the identity shows its matrices, however they are stored."""
    assert call.expansion
    ops = calls.ops
    identity = torch.eye(call.value_dim, dtype=ops.dtype, device=ops.device)[None, None]
    with calls.switched(unrounded=True):
        keys, values = module.expand_kv(identity, identity.new_zeros(1, 1, call.value_dim, call.head_dim))
    matrices: Tensor = keys[0, ..., : call.expansion.key_dim] if for_keys else values[0].mT
    own = matrices[heads.start : heads.stop].contiguous()
    return ops.pack(own, torch.ones(*own.shape[:2], 1)), None


def _read_rounding(module: Any, call: AttentionCall, calls: Calls, *_: Any) -> tuple[Weight, Quantizer | None]:
    ops, width, finder = calls.ops, call.value_dim, _QuantizerFinder()
    latent = torch.zeros(1, 1, 1, width, dtype=ops.dtype, device=ops.device)
    with calls.switched(tracer=finder, unrounded=True):
        module.expand_kv(latent, latent.new_zeros(1, 1, 1, call.head_dim))
    shape = finder.quantizer or Quantizer()
    scales = torch.ones(1, width, shape.groups(width))
    return ops.pack(torch.eye(width).to(FP8)[None], scales, None, shape.group), finder.quantizer


class _QuantizerFinder:
    """Stands for a tracer."""

    quantizer: Quantizer | None = None

    def record(self, function: Callable[..., Any], run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is Calls.linear:
            self.quantizer = args[2].quantizer
        return run(*args, **kwargs)
