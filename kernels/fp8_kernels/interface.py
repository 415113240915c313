"""The op interface: what every backend computes. The abstract methods are the ops."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from .costs import CPU_COSTS, GPU_COSTS, StepCosts
from .drawing import draw_with_torch
from .operands import (
    FP8,
    PAGE,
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
    round_up,
)

_PAGE_ALIGNMENT = 256  # bytes: a layer's keys and values start on whole cache lines


class Backend(ABC):
    """The ops of one decoder step.

    Arithmetic is float32, and results are stored as `dtype`. A result is a tensor of its own, valid for as long
    as it is referenced.
    """

    name: str
    fp8 = FP8  # the FP8 type in memory
    fp8_arithmetic = True  # False where activations must stay unquantized
    graphs = False  # whether `capture` saves any work

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.dtype = dtype

    @property
    def costs(self) -> StepCosts:
        return CPU_COSTS if self.device.type == "cpu" else GPU_COSTS

    @property
    def cache_dtype(self) -> torch.dtype:
        """That suits its KV cache, unless that is to be FP8."""
        return self.dtype

    @property
    def fp8_gain(self) -> float:
        """e4m3fnuz reads each e4m3fn code as half its value, so its scales are doubled."""
        return 1.0 if self.fp8 == FP8 else 2.0

    @property
    def torch_kernels(self) -> Mapping[OpOverload, Callable[..., Tensor]]:
        """Stand-ins for ATen ops, with their signatures, that `capture` replays more cheaply."""
        return {}

    def as_reference(self) -> contextlib.AbstractContextManager[None]:
        """Inside, torch computes every op, if it can read this backend's weights and caches."""
        return contextlib.nullcontext()

    def packing_briefly(self) -> contextlib.AbstractContextManager[None]:
        """The weights that are packed inside are never used afterwards, so their memory may be."""
        return contextlib.nullcontext()

    def pack(
        self, data: Tensor, scale: Tensor, bias: Tensor | None = None, group: int = 0, in_blocks: bool = False
    ) -> Weight:
        """Lay out `data` [E, N, K] (FP8 or float), `scale` [E, N, groups] and `bias` [N] or [E, N].

        `in_blocks` promises that each 128 rows share their scales, which spares a backend a look at them.
        """
        data = data.to(self.device, copy=self.device.type == "cpu").contiguous()  # it may be a view of a mapped file
        scale = scale.to(self.device, torch.float32)
        experts, rows, columns = data.shape
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True).expand(experts, rows).contiguous()
        return Weight(data, scale.contiguous(), bias, experts, rows, columns, group)

    def screened(self, head: Weight, leading: Tensor, ceiling: float) -> Weight:
        """A head of floats with a `Screen`, if that makes it faster here. Its scales must be positive.

        A product with it gives the `leading` logits and any that tie with them as ever. Any other may be -inf.
        """
        return head

    def screen_bytes(self, head: Weight) -> int:
        """The memory that `screened` would add."""
        return 0

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for a cache. It may hold anything."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def block_bytes(self, specs: Sequence[Attention], dtype: torch.dtype | None = None) -> int:
        """A block has a page for each layer of one group, and can serve any group."""
        groups = Counter[int]()
        for spec in specs:
            groups[spec.group] += sum(_page_bytes(shape, dtype or self.dtype) for shape in self._page_shapes(spec))
        return max(groups.values(), default=0)

    def new_caches(self, blocks: int, specs: Sequence[Attention], dtype: torch.dtype | None = None) -> list[KVCache]:
        """Each layer's view of one pool."""
        if not specs:
            return []
        dtype = dtype or self.dtype
        pool = self.reserve((blocks, self.block_bytes(specs, dtype) // dtype.itemsize), dtype)
        filled = Counter[int]()  # elements of a block, by group
        caches = []
        for spec in specs:
            halves = []
            for shape in self._page_shapes(spec):
                halves.append(pool.narrow(1, filled[spec.group], math.prod(shape)).unflatten(1, shape))
                filled[spec.group] += _page_bytes(shape, dtype) // dtype.itemsize
            caches.append(self._as_cache(spec, *halves))
        return caches

    def new_cache(self, blocks: int, spec: Attention, dtype: torch.dtype | None = None) -> KVCache:
        return self.new_caches(blocks, [spec], dtype)[0]

    def _page_shapes(self, spec: Attention) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the keys and of the values, as they lie in memory."""
        return (spec.kv_heads, PAGE, spec.head_dim), (spec.kv_heads, PAGE, spec.value_width)

    def _as_cache(self, spec: Attention, keys: Tensor, values: Tensor) -> KVCache:
        return KVCache(keys, values)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats the ops of `step` on the same addresses.

        `step` may run meanwhile, and must not read a tensor's values on the host. Captures share their memory, so
        what one returns lasts until the next replay of any.
        """
        return step

    @abstractmethod
    def embed(self, ids: Tensor, table: Weight, multiplier: float = 1.0, first: int = 0) -> Tensor:
        """Rows `ids - first` of the table, times `multiplier`; zeros for ids that it lacks."""

    @abstractmethod
    def quantize(self, x: Tensor, quantizer: Quantizer | None) -> Activations:
        """Divide by the scale, clamp and round to nearest even. No quantizer, no change."""

    @abstractmethod
    def scaled_mm(
        self,
        x: Activations,
        weight: Weight,
        routing: Routing | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """(x . W^T) * x_scale * w_scale + bias, with the scales applied per group of columns.

        With `routing`, row p of the result is pair p through its expert; `x` holds one row per
        token or one per pair. A contiguous float32 `out` receives the result.
        """

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, quantizer: Quantizer | None) -> Activations:
        """Add `delta` to `residual` in place, then normalise and quantize the sum."""

    @abstractmethod
    def activate(self, x: Tensor, function: str, gated: bool, quantizer: Quantizer | None) -> Activations:
        """f(x), or f(left half) * right half when gated, then quantize."""

    @abstractmethod
    def rope_and_cache(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
        """Normalise and rotate the queries of `qkv` in place; store its keys, likewise, and values.

        `qkv` is contiguous, with the columns of `spec.qkv_widths`. Its key columns may be overwritten.
        """

    @abstractmethod
    def attention(
        self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch, absorbed: Tensor | None = None
    ) -> Tensor:
        """Causal attention of the queries in `qkv` over the cache: [T, heads * value_width].

        Latent attention gives second queries, `absorbed`, contiguous and shaped as the result. Their products with
        the values are added to those of the first with the keys.
        """

    @abstractmethod
    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool, state: Tensor, batch: Batch) -> Tensor:
        """A causal convolution of each column of `x` [T, C] along each run, then SiLU if asked.

        `taps` [W, C], the oldest first, and `bias` [C] are float32. `state` [rows, W - 1, C] has each sequence's
        last inputs. Here and in `recur`, a state is float32, and a run at position 0 starts from zeros, whatever
        its row holds. The states and the inputs may have any stride along their first axis, and are otherwise dense.
        """

    @abstractmethod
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
        """For each head, token by token: S *= exp(log_decay); S += k (beta (v - delta k^T S)); y = q^T S.

        `v` and the result are [T, H, V]. `q` and `k` are [T, key heads, K], each shared by neighbouring heads.
        `log_decay` is float32 [T, H], or [T, H, K] for each key. `beta` [T, H] is float32 or `dtype`.
        `state` is [rows, H, K, V].
        """

    @abstractmethod
    def route(self, logits: Tensor, router: Router) -> Routing:
        """Each token's best experts, from `logits` [M, experts] in float32 or `dtype`. Ties go to the lower index."""

    @abstractmethod
    def sort_pairs(self, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
        """The routing of choices made elsewhere: `chosen` [M, top_k] int32 below `experts`, with float32 `weights`."""

    @abstractmethod
    def combine(self, pairs: Tensor, routing: Routing) -> Tensor:
        """Each token's weighted sum of its experts' rows."""

    @abstractmethod
    def penalise(self, logits: Tensor, counts: Tensor, count_rows: Tensor, penalties: Tensor) -> Tensor:
        """New logits, after each row's repetition, presence and frequency `penalties` [M, 3].

        Row m reads `counts[count_rows[m]]`: twice the times that a token was generated, plus 1 if the prompt has it.
        """

    @abstractmethod
    def cutoff(self, probabilities: Tensor, filters: Tensor) -> Tensor:
        """[M, 1]: the least probability that survives `filters` [M, 3]: top-k, top-p of what is left, then min-p.

        The values 0, 1 and 0 keep everything. The width is a multiple of SAMPLING_BLOCK.
        """

    def draw(self, logits: Tensor, draws: Tensor, filters: Tensor | None) -> Tensor:
        """[M] int64: a token of each row. `draws` [M, 3] has a temperature and two uniform numbers below 1."""
        return draw_with_torch(logits, draws, filters, self.cutoff)


def _page_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, _PAGE_ALIGNMENT)


OPS = tuple(sorted(Backend.__abstractmethods__))
