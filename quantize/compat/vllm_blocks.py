"""Where vLLM cannot use block scales: it cuts them by whole blocks when it fuses matrices or splits them over ranks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.models.config import text_config
from fp8_format.models.inventory import Gemm, Group, Inventory, Layer, Matrix
from fp8_format.numerics.scheme import BLOCK

from .finding import CONVERT
from .quirks import VLLM_REPLICATES, quirks_of

KEEP_EXPERTS = "serve it with fp8kit, or quantize with --ignore experts"
_FINEST_EXPERT_BLOCK = 32  # in the fp8 dialect, vLLM cuts experts' blocks finer to fit a rank


class Obstacle(NamedTuple):
    what: str  # completes "vLLM cannot use"
    silent: bool = False  # it loads, with wrong values
    remedy: str = "quantize the 16-bit model with the dynamic recipe"


def dialect_for_blocks(checkpoint: Checkpoint, blocked: Callable[[Matrix], bool]) -> str:
    """fp8, unless vLLM misreads that, or loads only the other. It checks blocks only in compressed-tensors."""
    obstacles = [*block_obstacles(checkpoint, blocked, FP8_DIALECT)]
    if any(obstacle.silent for obstacle in obstacles):
        return COMPRESSED_TENSORS
    if obstacles and not any(block_obstacles(checkpoint, blocked, COMPRESSED_TENSORS)):
        return COMPRESSED_TENSORS
    return FP8_DIALECT


def block_obstacles(
    checkpoint: Checkpoint, blocked: Callable[[Matrix], bool], dialect: str, ranks: int = 1
) -> Iterator[Obstacle]:
    inventory = checkpoint.inventory
    quirks = quirks_of(inventory.model_type)
    renames_scales = quirks_of(checkpoint.source.config["model_type"]).vllm_reads_scale_inv
    if dialect == FP8_DIALECT and renames_scales and any(map(blocked, inventory.projections)):
        yield Obstacle(
            "this model's block scales in the fp8 dialect, which it takes for per-tensor ones", False, CONVERT
        )
    for layer in inventory.layers:
        for gemm in layer.gemms:
            first = gemm.matrices[0]
            if not blocked(first):
                continue
            if dialect == COMPRESSED_TENSORS and quirks.vllm_permutes_scales and first.name.endswith(".q_proj"):
                yield Obstacle(f"block scales in compressed-tensors for {first.name}, whose scales it permutes by row")
            elif gemm.routed and quirks.vllm_loads_no_fp8_experts:
                yield Obstacle(f"the FP8 experts of {gemm.unit}", dialect == FP8_DIALECT, KEEP_EXPERTS)
            elif gemm.routed:
                yield from _expert_obstacles(layer, gemm, dialect, ranks)
            else:
                yield from _dense_obstacles(inventory, layer, gemm.groups[0], dialect, ranks)


def _expert_obstacles(layer: Layer, gemm: Gemm, dialect: str, ranks: int) -> Iterator[Obstacle]:
    down = [other for other in layer.gemms if other.unit == gemm.unit][-1]
    width = down.matrices[0].columns
    finest = _FINEST_EXPERT_BLOCK if dialect == FP8_DIALECT else BLOCK
    if width % BLOCK or width % (ranks * finest):
        yield Obstacle(f"the partial blocks of {gemm.unit}, which are {width // ranks:,} wide{_on(ranks)}")


def _dense_obstacles(inventory: Inventory, layer: Layer, group: Group, dialect: str, ranks: int) -> Iterator[Obstacle]:
    name = group.members[0].name
    members = group.members
    if name.endswith(VLLM_REPLICATES):
        ranks = 1
    else:  # one that is whole on every rank is not fused with one that is split
        members = tuple(member for member in members if not member.name.endswith(VLLM_REPLICATES))
    parts = [rows for member in members for rows in _parts(inventory, member)]
    shares = [ranks] * len(parts)
    for attention in layer.attentions:
        if name.startswith(f"{attention.name}."):  # keys and values are cut no finer than by head
            shares[1:] = [min(ranks, attention.kv_heads)] * (len(parts) - 1)
    if len(parts) == 1 and len(group.members) == 1 and group.rows == inventory.embedding.columns:
        # It writes the hidden state, and is split by column.
        parts = [group.columns]
    local = [size // share for size, share in zip(parts, shares, strict=True)]
    aligned = local[:-1] if ranks == 1 else local  # the last part's last block may be partial
    if all(size % BLOCK == 0 for size in aligned):
        return
    # Only the fp8 dialect leaves fused parts unchecked. Their scales then overlap, or run past the end.
    fits = _blocks(sum(local[:-1])) + _blocks(local[-1]) <= _blocks(sum(local))
    silent = dialect == FP8_DIALECT and ranks == 1 and fits
    sizes = ", ".join(f"{size:,}" for size in local)
    yield Obstacle(f"the partial blocks of {name}, which it cuts into {sizes}{_on(ranks)}", silent)


def _parts(inventory: Inventory, matrix: Matrix) -> tuple[int, ...]:
    """The rows of each part of a matrix that was fused before saving."""
    config = text_config(dict(inventory.config))
    if matrix.name.endswith("gate_up_proj"):
        return (matrix.rows // 2,) * 2
    heads = config.get("mamba_num_heads") or config.get("mamba_n_heads")
    if heads and matrix.name.endswith(".in_proj"):  # Mamba-2: gate, x, B, C and the time steps
        states = mamba_groups(inventory) * (config.get("ssm_state_size") or config.get("mamba_d_state") or BLOCK)
        inner = (matrix.rows - heads) // 2 - states
        return inner, inner, states, states, heads
    if matrix.sections and matrix.name.endswith(("qkv_proj", "c_attn")):
        return matrix.sections
    return (matrix.rows,)


def mamba_groups(inventory: Inventory) -> int:
    """How many sets of B and C its Mamba-2 layers have, or 0 if it has no such layers."""
    config = text_config(dict(inventory.config))
    if not (config.get("mamba_num_heads") or config.get("mamba_n_heads")):
        return 0
    return int(config.get("n_groups") or config.get("mamba_n_groups") or 1)


def _blocks(size: int) -> int:
    return math.ceil(size / BLOCK)


def _on(ranks: int) -> str:
    return f" on each of {ranks} ranks" if ranks > 1 else ""
