"""A CUDA device made of host memory, so that the GPU branches run unchanged where there is no GPU.

A storage is tagged as on the device, and CUDA's rules are applied to the tags. Work is done at once, but the host
learns of it as late as CUDA allows: a download arrives, and a pinned source may be rewritten, only after a wait.
There is one device and one stream. Nothing here shows speed, or a race inside a kernel.
"""

import contextlib
import copy
import threading
import time
import weakref
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # it probes CUDA when first imported, which a dispatch mode would cause inside the simulation
import triton
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_GARBAGE = 0xFF  # NaN in every float type, and -1 in every signed integer
_MOST_GARBAGE = 64 << 20  # bytes: larger allocations stay untouched, and so cost the host nothing
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DeviceError(RuntimeError):
    """What a GPU would refuse, or would get wrong in silence."""


def on_device(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers makes some masks with vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return hasattr(tensor.untyped_storage(), "simulated")


def _pinned(tensor):
    return hasattr(tensor.untyped_storage(), "page_locked")


def _pin(tensor):
    tensor.untyped_storage().page_locked = True
    return tensor


def _tensors(tree):
    leaves = (leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in tree_leaves(tree))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


@contextlib.contextmanager
def _unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Gpu:
    def __init__(self, memory):
        self.memory = memory
        self.compute = True  # if false, a Triton launch only zeroes the uninitialised tensors that it is given
        self.allocated = self.peak = 0  # bytes of live tensors
        self.pools = weakref.WeakSet()
        self.capturing = None
        self.broken_captures = 0  # after one, torch's allocator goes on capturing
        self.stream, self.sync_debug_mode = "default", 0
        self.issued, self.in_flight = 0, []  # asynchronous copies: (number, what happens when it is awaited)
        self.reset()

    def reset(self):
        self.launches = self.replays = self.uploads = self.synchronisations = 0

    @property
    def reserved(self):
        """A graph's pool keeps the most that it ever held."""
        return self.allocated + sum(pool.peak - pool.allocated for pool in self.pools)

    def adopt(self, tensor, blank=False):
        storage = tensor.untyped_storage()
        if not on_device(tensor):
            size, accounts = storage.nbytes(), [self, self.capturing.memory] if self.capturing else [self]
            if self.reserved + size - sum(pool.peak - pool.allocated for pool in accounts[1:]) > self.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            for account in accounts:
                _count(account, size)
                weakref.finalize(storage, _count, account, -size)
            storage.simulated = True
            if blank:
                _spoil(storage)
        return tensor

    def synchronize(self, what="a synchronisation", until=None):
        self.refuse_in_capture(what)
        if self.sync_debug_mode == "error":
            raise DeviceError("called a synchronizing CUDA operation")
        self.synchronisations += 1
        self.finish(self.issued if until is None else until)

    def finish(self, until):
        with _unobserved(), torch.inference_mode():
            while self.in_flight and self.in_flight[0][0] <= until:
                self.in_flight.pop(0)[1]()

    def refuse_in_capture(self, what):
        if self.capturing:
            self.broken_captures += 1
            raise DeviceError(f"{what} is not permitted while a graph is captured")

    def upload(self, source, non_blocking=False):
        self.refuse_in_capture("an upload")
        self.uploads += 1
        if not non_blocking:
            self.synchronize()
        elif _pinned(source):  # pageable memory is staged before the call returns
            self._later(partial(_assert_unchanged, source, _bits(source)))

    def download(self, target, source, non_blocking):
        self.refuse_in_capture("a host read")
        if not (non_blocking and _pinned(target)):
            self.synchronize()
            return target.copy_(source)
        self._later(partial(target.copy_, source.clone()))
        return target.copy_(_bits(target).fill_(_GARBAGE).view(target.dtype).view(target.shape))

    def launch(self, kernel, *args, grid, warmup, **options):
        with _unobserved():
            if not all(map(on_device, _tensors((args, options)))):
                raise DeviceError(f"a pointer argument of {kernel.__name__} cannot be accessed: it is a host tensor")
            self.launches += 1
            if self.capturing:
                return self.capturing.record(partial(self._run, kernel, grid), args, options)
            return self._run(kernel, grid, *args, **options)

    def _run(self, kernel, grid, *args, **options):
        if self.compute:
            import quick_interpreter  # not at the top: tests on a real card import this module too

            return quick_interpreter.launch(kernel, grid, *args, **options)
        for tensor in _tensors((args, options)):
            if vars(tensor.untyped_storage()).pop("blank", False):
                tensor.untyped_storage().fill_(0)

    def _later(self, action):
        self.issued += 1
        self.in_flight.append((self.issued, action))


def _count(account, size):
    account.allocated += size
    account.peak = max(account.peak, account.allocated)


def _spoil(storage):
    if storage.nbytes() <= _MOST_GARBAGE:
        storage.fill_(_GARBAGE)
        storage.blank = True


def _assert_unchanged(source, bits):
    if not torch.equal(_bits(source), bits):
        raise DeviceError("pinned memory was rewritten while its upload was in flight")


class _Pool:
    def __init__(self):
        self.allocated = self.peak = 0
        self.storages = []  # weakly, in order of allocation


class _Address:
    """A graph's view of an argument. It keeps its pool's memory alive, and no other."""

    def __init__(self, argument):
        self.descriptor = copy.copy(argument) if isinstance(argument, TensorDescriptor) else None
        tensor = argument.base if self.descriptor else argument
        if self.descriptor:
            self.descriptor.base = None
        storage = tensor.untyped_storage()
        # A host scalar is passed by value.
        self.kept = getattr(storage, "pooled", None) if on_device(tensor) else storage.clone()
        self.storage = weakref.ref(storage if self.kept is None else self.kept)
        self.dtype, self.layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def resolve(self):
        if self.storage() is None:
            raise DeviceError("a graph was replayed after one of its tensors was freed")
        tensor = torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)
        if self.descriptor is None:
            return tensor
        descriptor = copy.copy(self.descriptor)
        descriptor.base = tensor
        return descriptor


class _Graph:
    gpu = None  # set by each simulation's own subclass

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.gpu.refuse_in_capture("a second capture")
        self.memory, self.steps, self.gpu.capturing = pool or _Pool(), [], self
        self.gpu.pools.add(self.memory)

    def capture_end(self):
        self.gpu.capturing, self.known = None, len(self.memory.storages)

    def pool(self):
        return self.memory

    def reset(self):
        self.steps = self.memory = None

    def record(self, function, args, kwargs):
        self.steps.append((function, tree_map_only((Tensor, TensorDescriptor), _Address, (args, kwargs))))

    def allocate(self, like):
        """Two storages over the same bytes: the caller's can be freed, while the graph's lives on."""
        memory = torch.empty(like.untyped_storage().nbytes(), dtype=torch.uint8)
        storage = torch.from_numpy(memory.numpy()).untyped_storage()
        storage.pooled = memory.untyped_storage()
        self.memory.storages.append(weakref.ref(storage))
        tensor = torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())
        return self.gpu.adopt(tensor, blank=True)

    def replay(self):
        self.gpu.refuse_in_capture("a replay")
        self.gpu.replays += 1
        with _unobserved():
            for later in self.memory.storages[self.known :]:  # they may lie where this graph's temporaries were
                if later() is not None:
                    _spoil(later())
            for function, arguments in self.steps:
                args, kwargs = tree_map_only(_Address, _Address.resolve, arguments)
                function(*args, **kwargs)


@contextlib.contextmanager
def _capture(graph, pool=None, stream=None, capture_error_mode="global"):
    graph.gpu.synchronize()
    before, graph.gpu.stream = graph.gpu.stream, "capture"
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()
    graph.gpu.stream = before  # as in torch 2.11, not after a failure


class _Event:
    gpu = None  # likewise

    def __init__(self, **_options):
        self.after = 0

    def record(self, stream=None):
        self.after, self.seconds = self.gpu.issued, time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)

    def synchronize(self):
        self.gpu.synchronize(until=self.after)


class _Functions(TorchFunctionMode):
    """Turns requests for the device into host allocations, which `_Operators` then tags."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.placing = gpu, False  # whether a new tensor belongs on the device; None: beside its inputs

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "") == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name in ("device", "is_cuda", "is_cpu") and on_device(args[0]):
                return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
            return function(*args)
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as):
            return self._to(function, *args, **kwargs)
        if function in (Tensor.pin_memory, Tensor.is_pinned):
            return _pin(args[0].clone()) if function is Tensor.pin_memory else _pinned(args[0])
        if function in (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__repr__):
            if on_device(args[0]) and function in (Tensor.numpy, Tensor.__array__):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            if on_device(args[0]):
                self.gpu.synchronize("a host read")
            with _unobserved():
                return function(*args, **kwargs)
        if function is Tensor.backward:
            return self._backward(args[0])
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pin(function(*args, **kwargs))
        there = any(map(on_device, _tensors((args, kwargs))))
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if there else kwargs["device"]
        if function in _FROM_DATA and there:
            return self._move(self._placed(any(map(on_device, _tensors(args[-1]))), function, *args, **kwargs), True)
        return self._placed(there, function, *args, **kwargs)

    def _backward(self, loss):
        """Of a scalar. A mode is off inside the calls that it handles, but hooks and recomputed layers need it."""
        with self:
            arguments = (loss,), (torch.ones_like(loss),), False, False, ()
            self._placed(None, _engine_run_backward, *arguments, allow_unreachable=True, accumulate_grad=True)

    def _placed(self, there, function, *args, **kwargs):
        before, self.placing = self.placing, there
        try:
            return function(*args, **kwargs)
        finally:
            self.placing = before

    def _to(self, function, tensor, *args, copy=False, **kwargs):
        if function in (Tensor.cuda, Tensor.cpu):
            args = (CUDA if function is Tensor.cuda else CPU,)
        elif args and isinstance(args[0], Tensor):
            args = (CUDA if on_device(args[0]) else CPU, args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = on_device(tensor) if device is None else device.type == "cuda"
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        if device is not None and device.type == "meta":
            return tensor.to(device, **options)
        if there == on_device(tensor):
            return self._placed(there, tensor.to, copy=copy, **options)
        return self._move(tensor, there, non_blocking, **options)

    def _move(self, tensor, there, non_blocking=False, **options):
        if there == on_device(tensor):
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():  # autograd sees no move, so it would not undo this one
            tensor = tensor.view_as(tensor)
            tensor.register_hook(lambda gradient: gradient.to(CPU if there else CUDA))
        target = self._placed(there, torch.empty_like, tensor, **options)
        return (_pin(target) if non_blocking and not there else target).copy_(tensor, non_blocking)


@cache
def _written(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def _reads_values(operator, args, kwargs):
    """Whether the host needs a tensor's values: as the result, or for the result's shape."""
    if operator.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool and on_device(index) for index in _tensors(args[1]))
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(operator.tags)) and kwargs.get("output_size") is None


def _into(operator, outputs, *args, **kwargs):
    if operator.overloadpacket in _EMPTY:
        return _spoil(outputs[0].untyped_storage())
    results = _tensors(operator(*args, **kwargs))
    for output, result in zip(outputs, results, strict=False):
        output.copy_(result)


class _Operators(TorchDispatchMode):
    """Applies CUDA's rules to each ATen operator, and records it instead while a graph is captured."""

    def __init__(self, gpu, functions):
        super().__init__()
        self.gpu, self.functions = gpu, functions

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.has_kernel_for_dispatch_key(_COMPOSITE):  # inference mode leaves these whole
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._apply(operator, args, kwargs)

    def _apply(self, operator, args, kwargs):
        gpu, inputs = self.gpu, _tensors((args, kwargs))
        makes = not inputs or "device" in kwargs or operator.overloadpacket in _EMPTY
        placing = self.functions.placing if makes else None
        if not (any(map(on_device, inputs)) if placing is None else placing):
            return operator(*args, **kwargs)
        written = _tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in _written(operator)])
        for tensor in written:
            vars(tensor.untyped_storage()).pop("blank", None)
        if operator is aten.copy_.default and on_device(args[0]) != on_device(args[1]):
            if on_device(args[1]):
                return gpu.download(args[0], args[1], any(args[2:]))
            gpu.upload(args[1], any(args[2:]))
            return operator(*args)
        for host in (tensor for tensor in inputs if not on_device(tensor) and not makes):
            indexing = operator.overloadpacket in _INDEXING
            if indexing and on_device(args[0]) and (host.dim() == 0 or any(host is each for each in args[1])):
                gpu.upload(host)
            elif host.dim() or any(host is each for each in written):
                raise DeviceError(f"{operator} expected all tensors to be on the same device, but found cuda:0 and cpu")
        if _reads_values(operator, args, kwargs):
            gpu.synchronize(f"a host read ({operator})")
        if gpu.capturing:
            return self._record(operator, args, kwargs, written)
        blank = operator.overloadpacket in _EMPTY
        return tree_map_only(Tensor, partial(gpu.adopt, blank=blank), operator(*args, **kwargs))

    def _record(self, operator, args, kwargs, written):
        graph = self.gpu.capturing
        if written:
            graph.record(operator, args, kwargs)
            return written[0] if len(written) == 1 else tuple(written)
        shapes, options = tree_map(_as_meta, (args, kwargs))
        outputs = tree_map_only(Tensor, graph.allocate, operator(*shapes, **options))
        graph.record(partial(_into, operator), (_tensors(outputs), *args), kwargs)
        return outputs


def _as_meta(argument):
    if isinstance(argument, Tensor) and on_device(argument):
        return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device="meta")
    return torch.device("meta") if isinstance(argument, torch.device) else argument


@contextlib.contextmanager
def _observed(gpu):
    with _Functions(gpu) as functions, _Operators(gpu, functions):
        yield


@contextlib.contextmanager
def simulated_cuda(capability=(9, 0), memory=80 << 30):
    """Yields the `Gpu`. Threads that start inside see it too."""
    gpu, start = Gpu(memory), threading.Thread.start
    card = SimpleNamespace(name="Simulated GPU", total_memory=memory, multi_processor_count=132)
    card.major, card.minor = capability

    def start_observed(thread):
        thread.run = _observed(gpu)(thread.run)
        start(thread)

    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: capability >= (8, 0),
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "device": contextlib.nullcontext,
        "get_device_capability": lambda _=None: capability,
        "get_device_name": lambda _=None: card.name,
        "get_device_properties": lambda _=None: card,
        "mem_get_info": lambda _=None: (memory - gpu.reserved, memory),
        "memory_allocated": lambda _=None: gpu.allocated,
        "memory_reserved": lambda _=None: gpu.reserved,
        "max_memory_allocated": lambda _=None: gpu.peak,
        "reset_peak_memory_stats": lambda _=None: setattr(gpu, "peak", gpu.allocated),
        "empty_cache": lambda: None,
        "synchronize": lambda _=None: gpu.synchronize(),
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
        "current_stream": lambda _=None: gpu.stream,
        "set_stream": partial(setattr, gpu, "stream"),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, gpu, "sync_debug_mode"),
        "Event": type("Event", (_Event,), {"gpu": gpu}),
        "CUDAGraph": type("CUDAGraph", (_Graph,), {"gpu": gpu}),
        "graph": _capture,
        "graph_pool_handle": _Pool,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(JITFunction, "run", lambda *args, **kwargs: gpu.launch(*args, **kwargs)),
        # A tensor is saved for the backward pass inside an operator, where its device reads as the host.
        mock.patch.dict(_allowed_determinism_checks_to_fns, default=lambda x: {"shape": x.shape, "dtype": x.dtype}),
        mock.patch.object(threading.Thread, "start", start_observed),
        triton.knobs.build.scope(),
        _observed(gpu),
    ):
        triton.knobs.build.impl = lambda *_: None  # no launcher is built, so the host needs no C compiler
        yield gpu
