"""Attention steps as a graph replays them, and their results in float64."""

from dataclasses import replace
from unittest import mock

import torch

from fp8_kernels.operands import FP8, PAGE, Attention, Batch, ceil_div
from models import DEVICE, assert_tight

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
NO_BLOCK = 2**24
NAN_BYTE = 0xFF  # repeated, it is NaN in every type of cache


def graph_batch(runs, empty_runs=0, padding=0, device=DEVICE):
    """`runs` are (new tokens, context). Table rows are shuffled and strided, and unused entries are no block."""
    pages = [ceil_div(context, PAGE) for _, context in runs]
    rows = torch.randperm(len(runs) + empty_runs + 2)[:-2]
    tables = torch.full((1, len(rows) + 2, max(pages) + 3), NO_BLOCK, dtype=torch.int32)
    for row, blocks in zip(rows, torch.randperm(sum(pages)).split(pages), strict=False):
        tables[0, row, : len(blocks)] = blocks
    positions = [position for tokens, context in runs for position in range(context - tokens, context)] + [0] * padding
    starts = torch.tensor([0, *(tokens for tokens, _ in runs)] + [0] * empty_runs).cumsum(0)
    positions, starts, rows = (torch.as_tensor(values).int().to(device) for values in (positions, starts, rows))
    longest = 1 if all(tokens == 1 for tokens, _ in runs) else len(positions)
    return Batch(*[positions] * 3, positions[None], starts, rows, rows, tables.to(device)[..., :-3], longest)


def first_seen(position, spec):
    if spec.chunked:
        return position - position % spec.window
    return max(position + 1 - spec.window, 0) if spec.window else 0


def in_float64(q, absorbed, k, v, spec, position):
    """One token's queries [heads, width] over the keys and values [tokens, kv_heads, width] up to the last it sees."""
    k, v = (half[first_seen(position, spec) :].repeat_interleave(spec.heads // spec.kv_heads, 1) for half in (k, v))
    scores = spec.scale * ((q * k).sum(2) + (absorbed * v).sum(2))
    weights = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores).exp()
    total = weights.sum(0) + (0 if spec.sinks is None else spec.sinks.cpu().double().exp())
    return ((weights / total)[..., None] * v).sum(0).flatten()


def pool_of_nan(ops, blocks, spec, dtype):
    """The cache of `spec`, in group 1 of a pool with other layers, and the bytes of the whole pool."""
    specs = [Attention(3, 3, 48, 1.0), Attention(1, 1, 8, 1.0, group=1), spec, Attention(1, 1, 16, 1.0, group=1)]
    raw = torch.full((blocks, ops.block_bytes(specs, dtype)), NAN_BYTE, dtype=torch.uint8, device=ops.device)
    with mock.patch.object(ops, "reserve", lambda _shape, dtype: raw.view(dtype)):
        return ops.new_caches(blocks, specs, dtype)[2], raw


def assert_as_float64(ops, spec, runs, dtype=None, latent=False, two_way=range(0)):
    """The step's own keys and values reach the cache through `rope_and_cache`, and the older ones by a copy.

    All that the step must not read is NaN. Table cells behind a window name a spare block, or another run's.
    The tokens of each run at the offsets `two_way` all see each other.
    """
    sinks = None if spec.sinks is None else spec.sinks.to(ops.device)
    spec = replace(spec, sinks=sinks, k_scale=2**-4, v_scale=2**-5, group=1)
    fp8, spare = dtype == FP8, sum(ceil_div(context, PAGE) for _, context in runs)
    batch = graph_batch(runs, empty_runs=2, padding=2, device="cpu")
    cache, pool = pool_of_nan(ops, spare + 1, spec, ops.fp8 if fp8 else dtype)
    assert cache.values.shape[3] == spec.value_width and cache.values.stride(2) < spec.value_width + 16

    rows, second_rows, slots, horizons, expected = [], [], [], [], []
    for (tokens, context), row in zip(runs, batch.table_rows.tolist(), strict=False):
        widths = spec.head_dim, spec.value_width
        q, absorbed = (torch.randn(tokens, spec.heads, width).to(ops.dtype).double() for width in widths)
        absorbed = absorbed if latent else torch.zeros_like(absorbed)
        k, v = (torch.randn(context, spec.kv_heads, width).to(FP8).double() for width in widths)  # exact in any type
        old, position, table = context - tokens, torch.arange(context), batch.tables[0, row]
        blocks, offsets, kept = table[position // PAGE], position % PAGE, slice(first_seen(old, spec), old)
        for half, values, scale in zip(cache, (k, v), (spec.k_scale, spec.v_scale), strict=True):
            stored = (values / (scale * ops.fp8_gain) if fp8 else values).to(half.dtype).to(ops.device)
            bits = torch.uint8 if fp8 else half.dtype
            half.view(bits)[blocks[kept], :, offsets[kept]] = stored.view(bits)[kept]
        table[: kept.start // PAGE] = torch.randint(spare, (kept.start // PAGE,))
        table[: kept.start // PAGE : 2] = spare
        rows.append(torch.cat([part.flatten(1) for part in (q, k[old:], v[old:])], 1))
        second_rows.append(absorbed.flatten(1))
        slots += (blocks * PAGE + offsets)[old:].tolist()
        ends = [old + (two_way.stop if offset in two_way else offset + 1) for offset in range(tokens)]
        horizons += [end - 1 for end in ends]
        expected.append([in_float64(q[i], absorbed[i], k[:end], v[:end], spec, old + i) for i, end in enumerate(ends)])

    qkv, absorbed = (
        torch.cat([*parts, torch.randn(2, parts[0].shape[1])]).to(ops.device, ops.dtype)
        for parts in (rows, second_rows)
    )
    slots = torch.tensor([[-1] * len(qkv), [*slots, -1, -1]], dtype=torch.int32)
    tables = torch.stack([torch.full_like(batch.tables[0], spare), batch.tables[0]], 1).transpose(0, 1)
    batch = replace(batch, slots=slots, tables=tables)
    if two_way:
        batch = replace(batch, horizons=torch.tensor([*horizons, 0, 0], dtype=torch.int32))
    batch = replace(batch, **{name: part.to(ops.device) for name, part in vars(batch).items() if torch.is_tensor(part)})
    before = pool.clone()
    ops.rope_and_cache(qkv, spec, cache, batch)
    written = (len(qkv) - 2) * sum(spec.qkv_widths[1:]) * cache.keys.itemsize
    assert int((pool != before).sum()) <= written  # so no other layer's page has changed

    step = qkv, spec, cache, batch, absorbed if latent else None
    actual = ops.attention(*step)[:-2].split([tokens for tokens, _ in runs])
    for run, wanted in zip(actual, expected, strict=True):
        assert_tight(run, torch.stack(wanted), TOLERANCES[ops.dtype])
    return step
