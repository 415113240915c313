"""Every op in plain torch. The other backends inherit these methods, and override those that they have a kernel for."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .interface import Backend
from .operands import (
    FP8_MAX,
    MIN_AMAX,
    PAGE,
    SAMPLING_BLOCK,
    Activations,
    Attention,
    Batch,
    KVCache,
    Norm,
    Quantizer,
    Recurrence,
    Router,
    Routing,
    Weight,
    ceil_div,
    pieces,
)

Position = TypeVar("Position", int, Tensor)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


class Reference(Backend):
    name = "reference"

    def embed(self, ids: Tensor, table: Weight, multiplier: float = 1.0, first: int = 0) -> Tensor:
        local = ids.long() - first
        held = (local >= 0) & (local < table.rows)
        rows = table.data[0, local * held, : table.columns].float() * multiplier
        return (rows * held[:, None]).to(self.dtype)

    def quantize(self, x: Tensor, quantizer: Quantizer | None) -> Activations:
        return self._finish(x, quantizer)

    def scaled_mm(
        self,
        x: Activations,
        weight: Weight,
        routing: Routing | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        values = x.values[:, : weight.columns].float()
        if out is None:
            out = values.new_empty(len(values if routing is None else routing.order), weight.rows)
        else:
            dtype = out.dtype
        if routing is None:
            return out.copy_(_product(values, x.scale, x.group, weight, 0)).to(dtype or self.dtype)
        starts = routing.starts.tolist()
        for expert in range(weight.experts):
            pairs = routing.order[starts[expert] : starts[expert + 1]].long()
            if len(pairs):
                rows = pairs // (len(out) // len(values))
                scale = None if x.scale is None else x.scale[rows]
                out[pairs] = _product(values[rows], scale, x.group, weight, expert)
        return out.to(dtype or self.dtype)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, quantizer: Quantizer | None) -> Activations:
        if delta is not None:
            residual += delta
        return self._finish(_normalise(residual.float(), norm), quantizer)

    def activate(self, x: Tensor, function: str, gated: bool, quantizer: Quantizer | None) -> Activations:
        apply, x = _ACTIVATIONS[function], x.float()
        half = x.shape[1] // 2
        return self._finish(apply(x[:, :half]) * x[:, half:] if gated else apply(x), quantizer)

    def rope_and_cache(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
        q, k, v = _heads(qkv, spec)
        rotary = None if spec.rotary is None else spec.rotary[batch.angles.long(), None]
        q.copy_(_rotate(_normalise(q.float(), spec.q_norm), rotary, spec.interleaved))
        k, v = _rotate(_normalise(k.float(), spec.k_norm), rotary, spec.interleaved), v.float()
        real = batch.slots[spec.group] >= 0
        slots = batch.slots[spec.group, real].long()
        for store, new, scale in ((cache.keys, k, spec.k_scale), (cache.values, v, spec.v_scale)):
            if store.dtype == self.fp8:
                new, store = self._encode(new, new.new_tensor([scale])).view(torch.uint8), store.view(torch.uint8)
            elif store.dtype == torch.float16:  # one infinity would spoil every later token
                new = new.clamp(torch.finfo(store.dtype).min, torch.finfo(store.dtype).max)
            store[slots // PAGE, :, slots % PAGE] = new[real].to(store.dtype)

    def attention(
        self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch, absorbed: Tensor | None = None
    ) -> Tensor:
        queries = _heads(qkv, spec)[0].float()
        if absorbed is not None:
            queries = torch.cat([queries, absorbed.unflatten(1, (spec.heads, -1))], dim=2)
        out = queries.new_zeros(len(qkv), spec.heads, spec.value_width)
        for row, _, run, position in _runs(batch):
            first = max(_oldest_seen(position, spec.window, spec.chunked), 0)
            end = position + run.stop - run.start
            blocks = batch.tables[spec.group, row, first // PAGE : ceil_div(end, PAGE)].long()
            written = slice(first % PAGE, first % PAGE + end - first)
            k = self._read_cache(cache.keys, blocks, spec.k_scale)[:, written]
            v = self._read_cache(cache.values, blocks, spec.v_scale)[:, written]
            if absorbed is not None:
                k = torch.cat([k, v], dim=2)
            seen = torch.arange(first, end, device=qkv.device)
            for piece in pieces(run.start, run.stop, len(seen)):
                own = batch.positions[piece, None]
                visible = (seen <= batch.last_seen[piece, None]) & (
                    seen >= _oldest_seen(own, spec.window, spec.chunked)
                )
                out[piece] = _attend(queries[piece].transpose(0, 1), k, v, visible, spec).transpose(0, 1)
        return out.flatten(1).to(self.dtype)

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool, state: Tensor, batch: Batch) -> Tensor:
        out = taps.new_zeros(x.shape)
        for row, state_row, run, position in _runs(batch):
            count = run.stop - run.start
            inputs = torch.cat([_initial(state, row, position), x[run].float()])
            for offset, tap in enumerate(taps):
                out[run] += inputs[offset : offset + count] * tap
            if state_row >= 0:
                state[state_row] = inputs[count:]
        if bias is not None:
            out += bias
        return (F.silu(out) if silu else out).to(self.dtype)

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        spec: Recurrence,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        tokens, heads, _ = v.shape
        q, k, v = q.float(), k.float(), v.float()
        if spec.normalise:
            q, k = (x * (x.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(heads // x.shape[1], dim=1)[..., None] for x in (q, k))  # [T, H, K, 1]
        decay = log_decay.exp().reshape(tokens, heads, -1, 1)
        out = torch.zeros_like(v, memory_format=torch.contiguous_format)
        for row, state_row, run, position in _runs(batch):
            memory = _initial(state, row, position)
            for token in range(run.start, run.stop):
                memory = memory * decay[token]
                new = v[token] - (memory * k[token]).sum(dim=1) if spec.delta else v[token]
                memory = memory + k[token] * (new * beta[token, :, None])[:, None]
                out[token] = (memory * q[token]).sum(dim=1)
            if state_row >= 0:
                state[state_row] = memory
        return (out * spec.scale).to(self.dtype)

    def route(self, logits: Tensor, router: Router) -> Routing:
        router.check(logits.shape[1])
        logits = logits.float()
        scores = logits.sigmoid() if router.scoring == "sigmoid" else logits.softmax(dim=1)
        biased = scores if router.bias is None else scores + router.bias
        merits = logits if router.bias is None else biased  # logits still differ where scores round to one value
        if router.groups > 1:
            sums = biased.unflatten(1, (router.groups, -1)).topk(router.group_top).values.sum(dim=2)
            kept = torch.zeros_like(sums, dtype=torch.bool).scatter(1, _best(sums, router.top_groups), True)
            merits = merits.masked_fill(~kept.repeat_interleave(logits.shape[1] // router.groups, dim=1), -torch.inf)
        chosen = _best(merits, router.top_k)
        weights = scores.gather(1, chosen)
        if router.renormalise:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)  # every sigmoid may be zero
        return Reference.sort_pairs(self, chosen, weights * router.scale, logits.shape[1])

    def sort_pairs(self, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
        owners, order = chosen.flatten().long().sort(stable=True)
        starts = torch.searchsorted(owners, torch.arange(experts + 1, device=chosen.device))
        return Routing(weights.contiguous(), order.int(), starts.int())

    def combine(self, pairs: Tensor, routing: Routing) -> Tensor:
        rows = pairs.float().unflatten(0, routing.weights.shape)
        return (rows * routing.weights[..., None]).sum(dim=1).to(self.dtype)

    def penalise(self, logits: Tensor, counts: Tensor, count_rows: Tensor, penalties: Tensor) -> Tensor:
        seen = counts[count_rows]
        row, token = seen.nonzero(as_tuple=True)
        repetition, presence, frequency = penalties[row].unbind(1)
        scores, generated = logits[row, token], seen[row, token] >> 1
        scores = torch.where(scores > 0, scores / repetition, scores * repetition)
        return logits.index_put((row, token), scores - (presence * (generated > 0) + frequency * generated))

    def cutoff(self, probabilities: Tensor, filters: Tensor) -> Tensor:
        top_k, top_p, min_p = filters.split(1, dim=1)
        last_k = (top_k.long() - 1).clamp(min=0)
        count = max(int(top_k.max()), 64)  # most nuclei are small, and a full sort costs more than the step
        while True:
            leading = _largest(probabilities, count)
            mass = leading.cumsum(dim=1)
            needed = top_p * torch.where(top_k > 0, mass.gather(1, last_k), 1)
            by_min_p = min_p * leading[:, :1]
            settled = (mass[:, -1:] >= needed) | (top_p == 1) | (leading[:, -1:] < by_min_p)
            if count >= probabilities.shape[1] or settled.all():
                break
            count *= 16
        last_p = torch.searchsorted(mass, needed).clamp(max=leading.shape[1] - 1)
        by_top_p = leading.gather(1, last_p) * (top_p < 1)
        return torch.maximum(torch.maximum(leading.gather(1, last_k) * (top_k > 0), by_top_p), by_min_p)

    def _finish(self, x: Tensor, quantizer: Quantizer | None) -> Activations:
        if quantizer is None:
            return Activations(x.to(self.dtype))
        rows, width = x.shape
        groups, group = quantizer.groups(width), quantizer.group or width
        grouped = F.pad(x.float(), (0, groups * group - width)).view(rows, groups, group)
        if quantizer.scale is None:
            amax = grouped.abs().amax(dim=2).clamp(MIN_AMAX, quantizer.limit)
            scale = amax / amax.new_full((1,), FP8_MAX)  # CUDA turns a scalar divisor into a product
        else:
            scale = quantizer.scale.expand(rows, 1)
        codes = self._encode(grouped, scale[..., None]).flatten(1)[:, :width]
        return Activations(codes.contiguous(), scale * self.fp8_gain, quantizer.group)

    def _encode(self, x: Tensor, scale: Tensor) -> Tensor:
        return ((x / scale).clamp(-FP8_MAX, FP8_MAX) / self.fp8_gain).to(self.fp8)

    def _read_cache(self, store: Tensor, blocks: Tensor, scale: float) -> Tensor:
        """[kv_heads, tokens, width] in float32."""
        if store.dtype == self.fp8:
            pages = store.view(torch.uint8)[blocks].view(self.fp8).float() * (scale * self.fp8_gain)
        else:
            pages = store[blocks].float()
        return pages.transpose(0, 1).flatten(1, 2)


def _product(x: Tensor, x_scale: Tensor | None, x_group: int, weight: Weight, expert: int) -> Tensor:
    group = x_group or weight.group or weight.columns
    matrix = weight.data[expert, :, : weight.columns].float()
    scales = weight.scale[expert, :, None].expand(-1, weight.scale_rows, -1).flatten(0, 1)[: weight.rows]
    if x_scale is None and weight.group:  # one product, not one for each group: the start-up proof comes this way
        matrix = matrix * scales.repeat_interleave(weight.group, dim=1)[:, : weight.columns]
        out = x @ matrix.T
    else:
        out = x.new_zeros(len(x), weight.rows)
        for index, (left, right) in enumerate(zip(x.split(group, 1), matrix.split(group, 1), strict=True)):
            scale = scales[:, index if weight.group else 0]
            if x_scale is not None:
                scale = scale * x_scale[:, index if x_group else 0, None]
            out += (left @ right.T) * scale
    return out if weight.bias is None else out + weight.bias[expert]


def _runs(batch: Batch) -> Iterator[tuple[int, int, slice, int]]:
    """For each that is not empty: its row, the row for its new state, its tokens and their first position."""
    starts = batch.starts.tolist()
    rows = zip(batch.table_rows.tolist(), batch.state_rows.tolist(), starts, starts[1:], strict=False)
    for row, state_row, start, end in rows:
        if start < end:
            yield row, state_row, slice(start, end), int(batch.positions[start])


def _oldest_seen(position: Position, window: int, chunked: bool) -> Position:
    """The first position that a token attends to. Early in a sliding window it is negative."""
    if not window:
        return position * 0
    return position // window * window if chunked else position - window + 1


def _initial(state: Tensor, row: int, position: int) -> Tensor:
    return state[row] if position else torch.zeros_like(state[row])


def _heads(qkv: Tensor, spec: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, keys and values, each [T, heads, width]."""
    q, k, v = qkv.split(list(spec.qkv_widths), dim=1)
    return q.unflatten(1, (spec.heads, -1)), k.unflatten(1, (spec.kv_heads, -1)), v.unflatten(1, (spec.kv_heads, -1))


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, spec: Attention) -> Tensor:
    """One sequence. Operands and result are [heads, tokens, width]."""
    if not spec.softcap and spec.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=spec.scale, enable_gqa=True)
    k, v = (half.repeat_interleave(spec.heads // spec.kv_heads, dim=0) for half in (k, v))
    scores = q @ k.mT * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(visible), 1)], dim=2)
    return scores.softmax(dim=2)[..., : v.shape[1]] @ v


def _best(x: Tensor, count: int) -> Tensor:
    """The places of each row's `count` largest values. Of equals, the first."""
    return x.argsort(dim=1, descending=True, stable=True)[:, :count]


def _largest(x: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in order. They lie in the `count` blocks with the highest peaks."""
    blocks = x.unflatten(1, (-1, SAMPLING_BLOCK))
    best = blocks.amax(dim=2).topk(min(count, blocks.shape[1]), dim=1, sorted=False).indices
    return blocks.gather(1, best[..., None].expand(-1, -1, SAMPLING_BLOCK)).flatten(1).topk(min(count, x.shape[1]))[0]


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


def _rotate(x: Tensor, rotary: Tensor | None, interleaved: bool) -> Tensor:
    if rotary is None:
        return x
    cos, sin = rotary.chunk(2, dim=-1)
    half = cos.shape[-1]
    turning, rest = x[..., : 2 * half], x[..., 2 * half :]
    low, high = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=-1)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], dim=-1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], dim=-1)
