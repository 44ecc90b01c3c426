"""The Python half of the simulated GPU. Importing it fills in `torch.cuda` or `torch.mps`, and makes NCCL of gloo."""

import ctypes
import os
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

TYPE = os.environ["PRETEND"]
KEY = TYPE.upper()  # of torch's dispatcher
COUNT = int(os.environ["PRETEND_GPUS"])
PROPERTIES = SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=2**34, multi_processor_count=8)

native = ctypes.PyDLL(os.environ["PRETEND_LIBRARY"])
native.pretend_memory.restype = native.pretend_peak_memory.restype = ctypes.c_int64
on_host, on_device = torch.ops.pretend.on_host, torch.ops.pretend.on_device  # the same memory, on the other side
process = SimpleNamespace(initialized_by=None, backend=None)


# Kernels

kernels = torch.library.Library("aten", "IMPL")
# torch would choose these by the device's type, and never reach the fallback that runs everything else on the CPU.
CHOSEN_BY_DEVICE = (
    *("convolution", "convolution_backward", "native_batch_norm", "native_group_norm"),
    *("native_layer_norm", "native_layer_norm_backward", "_local_scalar_dense", "index.Tensor"),
    *("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_efficient_attention_backward"),
)


def softmax(op, x, dim, widen):
    """Only a GPU's kernel widens float16 by itself."""
    return on_device(op(on_host(x.float() if widen else x), dim, False))


def softmax_backward(op, gradient, output, dim, dtype):
    return on_device(op(on_host(gradient), on_host(output), dim, gradient.dtype).to(dtype))


def plain_attention(*args, **kwargs):
    """MPS's own choice of kernel is not compiled into a CPU build."""
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def resize_storage(storage, size, original=torch.UntypedStorage.resize_):
    if storage.device.type != TYPE:
        return original(storage, size)
    native.pretend_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def install_kernels():
    for name in CHOSEN_BY_DEVICE:
        native.pretend_run_on_cpu(name.encode())
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        kernels.impl(name, partial(softmax, getattr(torch.ops.aten, name)), KEY)
        kernels.impl(backward, partial(softmax_backward, getattr(torch.ops.aten, backward)), KEY)
    if TYPE == "mps":
        kernels.impl("scaled_dot_product_attention", plain_attention, "MPS")
        kernels.impl("scaled_dot_product_attention", plain_attention, "AutogradMPS")
    torch.UntypedStorage.resize_ = resize_storage
    # Inductor would need Triton. This still traces, and still compiles backward as one graph.
    torch.compile = partial(torch.compile, backend="aot_eager")


# The device's module


def index_of(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return native.pretend_device() if index is None or index < 0 else index


def is_in_bad_fork():
    return process.initialized_by not in (None, os.getpid())


def initialize():
    if is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    process.initialized_by = os.getpid()


def is_available():
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1" and process.initialized_by is None:
        initialize()  # Asking the driver is enough to spoil a fork.
    return True


def current_device():
    initialize()
    return index_of()


def set_device(device):
    initialize()
    native.pretend_set_device(index_of(device))


def exchange_device(index):
    if index < 0:
        return -1
    previous = index_of()
    set_device(index)
    return previous


def manual_seed(seed, device=None):
    native.pretend_seed(index_of(device), ctypes.c_uint64(seed))


def manual_seed_all(seed):
    for index in range(COUNT):
        manual_seed(seed, index)


def get_rng_state(device=None):
    state = torch.get_rng_state()  # for its size
    native.pretend_get_state(index_of(device), ctypes.c_void_p(state.data_ptr()))
    return state


def set_rng_state(state, device=None):
    native.pretend_set_state(index_of(device), ctypes.c_void_p(state.data_ptr()))


class Stream(torch.Stream):
    """Every stream is the default one."""

    cuda_stream = 0

    def __new__(cls, device=None, *_, **__):
        return super().__new__(cls, torch.device(TYPE, index_of(device)))

    def __init__(self, *_, **__):
        pass


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, TYPE)

    def __init__(self, *_, **__):
        pass


def install_device_module():
    vars(getattr(torch, TYPE)).update(
        is_available=is_available,
        device_count=lambda: COUNT,
        manual_seed=manual_seed,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
        synchronize=lambda device=None: torch.ops.pretend.synchronize(),
        empty_cache=lambda: None,
    )
    if TYPE == "mps":
        torch.backends.mps.is_available = torch.backends.mps.is_built = lambda: True
        torch.backends.mps.is_macos_or_newer = lambda *_: True
        return
    torch.version.cuda = "13.0"
    vars(torch.cuda).update(
        init=initialize,
        _lazy_init=initialize,
        is_initialized=lambda: process.initialized_by == os.getpid(),
        _is_in_bad_fork=is_in_bad_fork,
        current_device=current_device,
        set_device=set_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=partial(exchange_device),  # another object, since dynamo allows each only one name
        manual_seed_all=manual_seed_all,
        Stream=Stream,
        Event=Event,
        stream=lambda stream: nullcontext(),
        set_stream=lambda stream: None,
        current_stream=Stream,
        default_stream=Stream,
        is_current_stream_capturing=lambda: False,
        get_device_name=lambda device=None: PROPERTIES.name,
        get_device_properties=lambda device=None: PROPERTIES,
        get_device_capability=lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        is_bf16_supported=lambda including_emulation=True: True,
        memory_allocated=lambda device=None: native.pretend_memory(),
        max_memory_allocated=lambda device=None: native.pretend_peak_memory(),
        reset_peak_memory_stats=lambda device=None: native.pretend_reset_peak_memory(),
        set_sync_debug_mode=lambda mode: native.pretend_forbid_waits(mode == "error"),
    )


# NCCL: gloo on the same memory, with NCCL's checks

collectives = torch.library.Library("c10d", "IMPL")
COLLECTIVES = "allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"


def init_process_group(backend=None, *args, original=dist.init_process_group, **kwargs):
    process.backend = backend
    if backend and "nccl" in backend:
        backend = "cpu:gloo,cuda:gloo" if ":" in backend else "cuda:gloo"
    return original(backend, *args, **kwargs)


def get_backend_config(group=None, original=dist.get_backend_config):
    return process.backend if "nccl" in str(process.backend) else original(group)


def for_gloo(value):
    if isinstance(value, list | tuple):
        return [for_gloo(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cpu:
        raise ValueError("Tensors must be CUDA and dense")
    if value.device.index != index_of():
        raise ValueError(f"A collective on {value.device}, while the current device is {index_of()}")
    return on_host(value.detach())


def collective(op, *args, **kwargs):
    result = op(*for_gloo(args), **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def install_nccl():
    dist.is_nccl_available = lambda: True
    dist.init_process_group = init_process_group
    dist.get_backend_config = get_backend_config
    with warnings.catch_warnings(action="ignore"):  # It warns that kernels are being replaced.
        for name in COLLECTIVES:
            collectives.impl(name, partial(collective, getattr(torch.ops.c10d, name).default), KEY)


install_kernels()
install_device_module()
if TYPE == "cuda":
    install_nccl()
