"""The op interface: what every backend computes. The abstract methods are the ops."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch._ops import OpOverload

from .costs import CPU_COSTS, GPU_COSTS, StepCosts
from .operands import FP8, PAGE, Activations, Attention, Batch, KVCache, Norm, Quantizer, Router, Routing, Weight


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

    def new_cache(self, blocks: int, spec: Attention, fp8: bool = False) -> KVCache:
        shapes = ((blocks, spec.kv_heads, PAGE, width) for width in (spec.head_dim, spec.value_width))
        dtype = self.fp8 if fp8 else self.dtype
        return KVCache(*(torch.empty(shape, dtype=dtype, device=self.device) for shape in shapes))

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
    def attention(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Tensor:
        """Causal attention of the queries in `qkv` over the cache: [T, heads * value_width]."""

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


OPS = tuple(sorted(Backend.__abstractmethods__))
