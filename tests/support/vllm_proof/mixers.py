"""vLLM's attention and recurrent kernels in plain torch, for one prompt."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder

from .products import rounded

_keys_and_values = {}  # by layer, for those that read another's cache


class _Settings:
    """Keeps what vLLM tells an attention kernel."""

    supports_quant_query_input = is_sparse = False
    dcp_world_size = 1

    def __init__(self, *args, **kwargs):
        self.args = args
        self.sinks = kwargs.get("sinks")

    def process_weights_after_loading(self, dtype):
        pass


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: _Settings)
    get_builder_cls = staticmethod(lambda: AttentionMetadataBuilder)


def _attend(q, k, v, scale, window=None, cap=None, sinks=None):
    """All are [tokens, heads, width]."""
    k, v = (part.float().repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(q))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).flatten(1).to(q.dtype)


def _attention(layer, query, key, value, **unused):
    if not layer.kv_sharing_target_layer_name:
        key, value = (part.reshape(len(query), layer.num_kv_heads, -1) for part in (key, value))
        if layer.kv_cache_dtype.startswith("fp8"):
            key = rounded(key, layer._k_scale)
            value = rounded(value, layer._v_scale)
        _keys_and_values[layer.layer_name] = key, value
    key, value = _keys_and_values[layer.kv_sharing_target_layer_name or layer.layer_name]
    query = query.reshape(len(query), layer.num_heads, -1)
    scale, cap = layer.impl.args[2], layer.impl.args[7]
    return _attend(query, key, value, scale, layer.sliding_window, cap, layer.impl.sinks)


def _latent_attention(layer, q, latent, k_pe, *args, **unused):
    """Through W_UK and W_UV, which vLLM decodes from kv_b_proj after loading."""
    k = torch.einsum("tl,hdl->thd", latent.float(), layer.W_UK_T.float())
    v = torch.einsum("tl,hld->thd", latent.float(), layer.W_UV.float())
    return _attend(q, torch.cat([k, k_pe.expand(-1, layer.num_heads, -1)], -1), v, layer.scale)


def _convolved(conv, x):
    weight = conv.weight.float()
    bias = None if conv.bias is None else conv.bias.float()
    return F.silu(F.conv1d(F.pad(x.float().T, (weight.shape[-1] - 1, 0)), weight, bias, groups=len(weight)).T)


def _delta_net(layer, hidden_states, **unused):
    steps = len(hidden_states)
    qkvz = layer.in_proj_qkvz(hidden_states)[0]
    ba = layer.in_proj_ba(hidden_states)[0]
    if layer.gqa_interleaved_layout:
        *parts, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
        qkv = torch.cat([part.reshape(steps, -1) for part in parts], -1)
    else:
        qkv, z = qkvz.split([layer.conv_dim, layer.value_dim], -1)
        b, a = ba.chunk(2, -1)
    q, k, v = _convolved(layer.conv1d, qkv).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    q, k = (F.normalize(part.view(steps, layer.num_k_heads, -1), dim=-1) for part in (q, k))
    q, k = (part.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1) for part in (q, k))
    v = v.view(steps, layer.num_v_heads, -1)
    decay = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    state = torch.zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    out = []
    for t in range(steps):
        state = state * decay[t, :, None, None]
        change = (v[t] - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].float().sigmoid()
        state = state + k[t, :, :, None] * change[:, None]
        out.append(torch.einsum("hk,hkv->hv", q[t], state) * layer.head_k_dim**-0.5)
    y = layer.norm.forward_native(torch.stack(out).flatten(0, 1).to(z.dtype), z.reshape(-1, layer.head_v_dim))
    return layer.out_proj(y.view(steps, -1))[0]


def _mamba(layer, hidden_states, *args, **unused):
    steps, heads = len(hidden_states), len(layer.A)
    inner = heads * layer.head_dim
    states = layer.n_groups * layer.ssm_state_size
    gate, mixed, dt = layer.in_proj(hidden_states)[0].split([inner, inner + 2 * states, heads], -1)
    x, b, c = _convolved(layer.conv1d, mixed).split([inner, states, states], -1)
    b, c = (part.view(steps, layer.n_groups, -1).repeat_interleave(heads // layer.n_groups, 1) for part in (b, c))
    x = x.view(steps, heads, -1)
    dt = F.softplus(dt.float() + layer.dt_bias)
    state = 0
    out = []
    for t in range(steps):
        state = state * (dt[t] * layer.A).exp()[:, None, None] + (dt[t, :, None] * x[t])[..., None] * b[t, :, None]
        out.append(torch.einsum("hds,hs->hd", state, c[t]) + layer.D[:, None] * x[t])
    return layer.out_proj(layer.norm.forward_native(torch.stack(out).flatten(1).to(gate.dtype), gate))[0]


def install():
    Attention.forward = _attention
    MLAAttention.forward = _latent_attention
    QwenGatedDeltaNetAttention.forward = _delta_net
    MambaMixer2.forward = _mamba
