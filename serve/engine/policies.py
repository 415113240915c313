"""Sets up the scheduler and speculation from the model's spec and the backend's step costs."""

import logging

from fp8_format.models.inventory import Inventory
from fp8_kernels.operands import PAGE

from ..model.model import ModelSpec
from ..runtime.model_runner import ModelRunner
from ..settings import Settings
from .cache.manager import KEPT_CONVERSATIONS, CacheManager
from .cache.pool import Pool
from .cache.snapshots import Snapshots
from .generation import Generation
from .scheduler import Scheduler
from .speculation import Speculator

logger = logging.getLogger(__name__)


def make_scheduler(
    runner: ModelRunner, inventory: Inventory, settings: Settings, streaming: bool
) -> Scheduler[Generation]:
    spec, costs = runner.model.spec, runner.costs
    cache = _make_cache(runner, settings)
    if not costs.slow_prefill:
        return Scheduler(cache, runner.max_sequences, runner.step_tokens)
    # A whole step's tokens deep in a context would hold the other sequences up for many seconds.
    depth = _attention_depth(inventory, spec)
    paced = streaming and settings.max_num_batched_tokens is None
    return Scheduler(cache, runner.max_sequences, runner.step_tokens, depth, paced)


def _make_cache(runner: ModelRunner, settings: Settings) -> CacheManager:
    spec = runner.model.spec
    kept_blocks = kept_snapshots = None
    if runner.costs.lazy_memory and settings.kv_cache_memory_bytes is None:
        # Old prefixes take little of the memory that would otherwise stay free, until somebody misses one.
        kept_blocks = runner.blocks // 32
        kept_snapshots = 3 * KEPT_CONVERSATIONS  # a turn leaves up to three
    snapshots = None
    if runner.snapshots:
        snapshots = Snapshots(runner.max_sequences, runner.snapshots, kept_snapshots)
    share = settings.enable_prefix_caching and (snapshots is not None or not spec.stateful)
    return CacheManager(
        Pool(runner.blocks, kept_blocks), PAGE, spec.caches.groups, runner.step_tokens, share, snapshots
    )


def make_speculator(
    runner: ModelRunner, inventory: Inventory, settings: Settings, scheduler: Scheduler[Generation]
) -> Speculator | None:
    """By default only where a token's logits are the same bits in any step, so that no answer can change."""
    spec, costs = runner.model.spec, runner.costs
    speculation = settings.speculation()
    if speculation is None:
        return None
    if settings.speculative_config == "auto" and (spec.stateful or not (spec.exact and costs.exact)):
        return None
    if spec.stateful:
        logger.warning("speculation is off: this model keeps a state, which a wrong guess would spoil")
        return None
    has_experts = any(gemm.routed for gemm in inventory.gemms)
    free_rows = costs.free_expert_rows if has_experts else costs.free_rows
    return Speculator(speculation, scheduler, free_rows, spec.short_context or runner.max_length)


def _attention_depth(inventory: Inventory, spec: ModelSpec) -> int:
    """The context at which a token's attention takes as much arithmetic as its projections."""
    weights = 0
    for gemm in inventory.gemms:
        group = gemm.groups[0]
        weights += group.rows * group.columns * (inventory.top_k if gemm.routed else 1)
    per_position = sum(layer.heads * (layer.head_dim + layer.value_width) for layer in spec.caches.attentions)
    return max(weights // max(per_position, 1), 1)
