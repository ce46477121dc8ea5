"""Stand-ins for STAND_IN_GPUS CUDA GPUs, in every Python that has this folder on its path.

Their tensors lie in the host's memory, say that they are on `cuda`, and obey CUDA's rules of placement: no operation
mixes devices, NumPy and gloo take none of them, NCCL takes no other, and a forked process cannot use the CUDA of its
parent. So the code for GPUs runs. Kernels, streams, graphs and a GPU's memory are not imitated.
"""

import os
import threading
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # it lists the functions of torch.cuda, and must see the real ones
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

GPUS, HOST = int(os.environ.get("STAND_IN_GPUS", 1)), torch.device("cpu")
_MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_NO_HOST_SCALARS = {"stack", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}
_WAITED = "called a synchronizing CUDA operation"
_READS = {"item", "tolist", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}
state = SimpleNamespace(owner=None, has_context=False, sync_debug_mode=0)  # the owner has started the driver
_thread = threading.local()  # each has its own current device


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_meta else None


def gpu_of(tensor):
    """None on the host."""
    return None if torch.nn.parameter.is_lazy(tensor) else getattr(_storage(tensor), "gpu", None)


def _resolved(device):
    """The GPU that a `device` argument means, or None."""
    device = torch.device(device)
    index = _current_device() if device.index is None else device.index
    return torch.device("cuda", index) if device.type == "cuda" else None


def _current_device():
    return getattr(_thread, "index", 0)


def _set_device(device):
    _start()
    _thread.index = device if isinstance(device, int) else _resolved(device).index


@contextmanager
def _on_device(device):
    before = _current_device()
    _set_device(device)
    try:
        yield
    finally:
        _thread.index = before


def _start():
    state.owner = state.owner or os.getpid()
    if state.owner != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    state.has_context = True


def _count_gpus():
    """Without NVML, as on a MIG slice, torch asks the driver."""
    if "STAND_IN_WITHOUT_NVML" in os.environ:
        state.owner = state.owner or os.getpid()
    return GPUS


def _wait_for_gpu():
    if state.sync_debug_mode == "error":
        raise RuntimeError(_WAITED)
    if state.sync_debug_mode == "warn":
        warnings.warn(_WAITED, stacklevel=1)


def _put(tensor, gpu):
    if gpu and (storage := _storage(tensor)) is not None:
        _start()
        storage.gpu = gpu
    return tensor


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (gpu_of(args[0]) or args[0].device, args[0].dtype, *args[1:])
    target, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if target and target.type == "meta":
        return tensor.to(*args, **kwargs)
    gpu = _resolved(target) if target else gpu_of(tensor)
    if gpu_of(tensor) and not gpu:
        _wait_for_gpu()
    options = {"copy": copy or gpu != gpu_of(tensor), "memory_format": memory_format or torch.preserve_format}
    return _put(tensor.to(dtype or tensor.dtype, **options), gpu)


def _check_mixing(name, tensors, gpu):
    if name in _MAY_MIX or (name in ("__getitem__", "__setitem__") and gpu_of(tensors[0])):
        return
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    for each in (each for each in tensors if gpu_of(each) != gpu and not each.is_meta):
        if gpu_of(each) or each.dim() or name in _NO_HOST_SCALARS or (in_place and each is tensors[0]):
            raise RuntimeError(f"Expected all tensors of {name} on one device, not {gpu} and {gpu_of(each) or HOST}.")


class Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("__get__", "__set__"):
            return self._attribute(function, getattr(function.__self__, "__name__", ""), *args)
        if name == "_cudnn_rnn_flatten_weight":  # it moves the weights to memory of its own
            return [each.set_(_to(each, copy=True)) for each in args[0]]
        if function is Tensor.to:
            return _to(*args, **kwargs)
        if function in (Tensor.cpu, Tensor.cuda):
            return _to(args[0], "cpu" if function is Tensor.cpu else "cuda")
        return self._operation(function, name.partition(".")[0], args, kwargs)

    def _attribute(self, function, name, tensor, *value):
        if name in ("device", "is_cuda", "is_cpu") and (gpu := gpu_of(tensor)):
            return {"device": gpu, "is_cuda": True, "is_cpu": False}[name]
        if name == "grad" and _tensors(value) and gpu_of(value[0]) != gpu_of(tensor):
            raise RuntimeError("Attempting to assign a gradient on another device than its tensor's.")
        result = function(tensor, *value)
        return _put(result, gpu_of(tensor)) if name == "grad" and result is not None else result

    def _operation(self, function, name, args, kwargs):
        tensors, target = _tensors([args, list(kwargs.values())]), kwargs.get("device")
        if kwargs.pop("pin_memory", False):
            _start()
        if gpu := next(filter(None, map(gpu_of, tensors)), None):
            if name in ("numpy", "__array__"):
                raise TypeError(f"can't convert {gpu} device type tensor to numpy.")
            _check_mixing(name, tensors, gpu)
            if name in _READS:
                _wait_for_gpu()
        if not (gpu := gpu if target is None else _resolved(target)):
            return function(*args, **kwargs)
        if kwargs.get("generator"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'.")
        args = [HOST if isinstance(each, torch.device) else each for each in args]
        result = function(*args, **kwargs | ({} if target is None else {"device": HOST}))
        if name == "as_tensor":
            return _to(result, gpu)
        given = [_storage(each) for each in tensors]
        for each in _tensors(result):
            if not any(_storage(each) is storage for storage in given):
                _put(each, gpu)
        return result


class Nccl:
    """NCCL's interface, over gloo."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        gloo = dist.ProcessGroupGloo._Options()
        gloo._timeout, gloo._devices = options._timeout, [dist.ProcessGroupGloo.create_device("127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, gloo)
        self.shutdown = self.abort = self._group_start = self._group_end = lambda: None

    def __getattr__(self, name):
        def call(*args):
            if not all(gpu_of(each) and each.is_contiguous() for each in _tensors(args)):
                raise ValueError(f"NCCL's {name} takes only dense tensors on the GPU.")
            return _UNCHECKED.get(name, getattr(dist.ProcessGroupGloo, name))(self._gloo, *args)

        return call


def _on_host_only(name):
    def call(backend, tensors, *args):
        if any(map(gpu_of, tensors)):
            raise ValueError(f"Gloo's {name} takes only tensors on the host.")
        return _UNCHECKED[name](backend, tensors, *args)

    return call


class Stream:
    """And an event. All work is done when it is launched."""

    def __init__(self, *_, **__):
        _start()

    def wait(self, *_):
        return self

    record = record_event = wait_event = wait_stream = synchronize = query = wait


class Graph:
    def __init__(self):
        raise RuntimeError("the stand-in GPU has none.")


def _in_mode(function):
    def wrapped(*args, **kwargs):
        with nullcontext() if torch._C._len_torch_function_stack() else Placement():
            return function(*args, **kwargs)

    return wrapped


_UNCHECKED = {name: getattr(dist.ProcessGroupGloo, name) for name in ("send", "recv")}
_autocast = torch.autocast.__init__

vars(torch.cuda).update(
    dict.fromkeys(("init", "synchronize"), lambda *_: _start())
    | dict.fromkeys(("Stream", "Event", "current_stream"), Stream)
    | dict.fromkeys(("stream", "device_of"), lambda *_: nullcontext()),
    max_memory_allocated=lambda *_: 0,
    memory_allocated=lambda *_: 0,
    memory_reserved=lambda *_: 0,
    mem_get_info=lambda *_: (2**32, 2**32),
    get_per_process_memory_fraction=lambda *_: 1.0,
    get_sync_debug_mode=lambda: state.sync_debug_mode,
    set_sync_debug_mode=lambda mode: setattr(state, "sync_debug_mode", mode),
    device_count=_count_gpus,
    is_initialized=lambda: state.has_context and state.owner == os.getpid(),
    _is_in_bad_fork=lambda: state.owner not in (None, os.getpid()),
    current_device=_current_device,
    set_device=_set_device,
    device=_on_device,
    get_device_name=lambda *_: "Stand-in for an H100",
    get_device_properties=lambda device: SimpleNamespace(uuid=device),
    default_generators=[torch.Generator() for _ in range(GPUS)],
    CUDAGraph=Graph,
)
Tensor.pin_memory = Tensor.record_stream = lambda tensor, *_: tensor
# It compares what a pass saves with what the second one saves, and only the second sees this mode.
checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: (tensor.shape, tensor.dtype)
torch.accelerator.current_stream = Stream
dist.ProcessGroupNCCL = Nccl
dist.ProcessGroupGloo.send, dist.ProcessGroupGloo.recv = map(_on_host_only, _UNCHECKED)
torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: _autocast(self, "cpu", *args, **kwargs)
torch.is_autocast_enabled = lambda *_, ask=torch.is_autocast_enabled: ask("cpu")
torch.get_autocast_dtype = lambda *_, ask=torch.get_autocast_dtype: ask("cpu")
threading.Thread._bootstrap_inner = _in_mode(threading.Thread._bootstrap_inner)
torch.autograd._engine_run_backward = _in_mode(torch.autograd._engine_run_backward)  # for the hooks
Placement().__enter__()
