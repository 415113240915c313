"""vLLM's FP8 matrix and expert kernels in plain torch. They read the layout that vLLM prepares for the real ones."""

from unittest import mock

import torch
import torch.nn.functional as F
from vllm import _custom_ops, platforms
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_moe,
)

E4M3, FP8_MAX, BLOCK = torch.float8_e4m3fn, 448, 128
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
}
# Of activations and the KV cache. Without it, logits can be held to a tight bound.
ROUNDING = True


def _codes(x, scale):
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(E4M3)


def rounded(x, scale=None, group=None):
    if not ROUNDING:
        return x.float()
    grouped = x.float().unflatten(-1, (-1, group or x.shape[-1]))
    if scale is None:
        scale = grouped.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (_codes(grouped, scale).float() * scale).flatten(-2)


def _spread(scale, shape, block=BLOCK):
    """A scale per tensor, row or block, made to broadcast over the matrix."""
    scale = scale.float()
    if scale.numel() == 1 or scale.ndim < 2 or scale.shape == (shape[0], 1):
        return scale.reshape(-1, 1)
    return scale.repeat_interleave(block, 0).repeat_interleave(block, 1)[: shape[0], : shape[1]]


def _scale(layer, weight):
    scale = getattr(layer, f"{weight}_scale_inv", None)
    return getattr(layer, f"{weight}_scale") if scale is None else scale


def linear_weight(layer):
    """[out, in] in float32."""
    codes = layer.weight.float() if layer.weight_block_size else layer.weight.float().T
    return codes * _spread(_scale(layer, "weight"), codes.shape)


def expert_weight(layer, which, expert):
    codes = getattr(layer, f"{which}_weight")[expert]
    if codes.dtype != E4M3:
        return codes.float()
    block = getattr(layer.quant_method, "scale_block_size", None) or [BLOCK]  # vLLM may cut blocks finer for a rank
    return codes.float() * _spread(_scale(layer, f"{which}_weight")[expert], codes.shape, block[0])


class _Kernel:
    rounds = True
    is_supported = classmethod(lambda cls, *args: (True, None))
    can_implement = classmethod(lambda cls, config: (True, None))

    def apply_weights(self, layer, x, bias=None):
        if ROUNDING and self.rounds:
            return super().apply_weights(layer, x, bias)
        return F.linear(x.float(), linear_weight(layer), None if bias is None else bias.float()).to(x.dtype)


class _Scaled(_Kernel, Fp8LinearKernel):
    def apply_scaled_mm(self, *, A, B, out_dtype, As, Bs, bias, output_shape):
        y = (A.float() * As.reshape(-1, 1)) @ B.float() * Bs.reshape(1, -1)
        if bias is not None:
            y = y + bias
        return y.to(out_dtype).view(output_shape)


class _WeightOnly(_Scaled):
    rounds = False


class _Blocked(_Kernel, Fp8BlockLinearKernel):
    def apply_block_scaled_mm(self, A, B, As, Bs):
        inputs = A.float() * As.repeat_interleave(BLOCK, 1)[:, : A.shape[1]]
        return inputs @ (B.float() * _spread(Bs, B.shape)).T


def _activate(kind, x):
    if kind == "swigluoai":
        gate = x[:, ::2].clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (x[:, 1::2].clamp(-7, 7) + 1)
    if kind.endswith("_no_mul"):
        return ACTIVATIONS[kind.removesuffix("_no_mul")](x)
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[kind](gate) * up


def _expert_product(layer, which, expert, x):
    if layer.w13_weight.dtype == E4M3:
        x = rounded(x, getattr(layer, f"{which}_input_scale"), BLOCK if layer.weight_block_size else None)
    bias = getattr(layer, f"{which}_bias", None)
    return F.linear(x, expert_weight(layer, which, expert), None if bias is None else bias[expert].float())


def _experts(layer, x, topk_weights, topk_ids, **shared):
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        share = topk_weights[tokens, slots, None].float()
        before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
        inner = _activate(layer.activation.value, _expert_product(layer, "w13", expert, x[tokens].float() * before))
        out.index_add_(0, tokens, _expert_product(layer, "w2", expert, inner) * after)
    return out.to(x.dtype)


class _ExpertsClass:
    is_monolithic = staticmethod(lambda: False)


def install():
    _custom_ops.scaled_fp8_quant = lambda x, scale: (_codes(x, scale), scale)
    linear._POSSIBLE_FP8_KERNELS[platforms.PlatformEnum.OOT] = [_Scaled]
    linear._POSSIBLE_FP8_BLOCK_KERNELS[platforms.PlatformEnum.OOT] = [_Blocked]
    linear._POSSIBLE_WFP8A16_KERNELS[platforms.PlatformEnum.OOT] = [_WeightOnly]

    as_cpu = mock.Mock(wraps=platforms.current_platform, is_cpu=lambda: True)
    router_factory.current_platform = as_cpu  # routers in torch
    moe_config.current_platform = as_cpu  # experts with no gate
    kernel = mock.MagicMock(is_monolithic=False, can_overlap_shared_experts=False, output_is_reduced=lambda: False)
    kernel.prepare_finalize.topk_indices_dtype = lambda: None
    RoutedExperts.forward_modular = _experts
    UnquantizedFusedMoEMethod.is_monolithic = False
    for module in (fp8, compressed_moe):
        module.select_fp8_moe_backend = lambda *args, **kwargs: (Fp8MoeBackend.TRITON, _ExpertsClass)
        module.make_fp8_moe_kernel = lambda **kwargs: kernel
