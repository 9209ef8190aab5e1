"""The private names of torch's `cuda` device that the backend uses, with what each one costs."""

from __future__ import annotations

from devstreams.backends.base import Backend, PrivateNames, private_or

# Each is several times as quick as the generic call that the method makes otherwise.
_QUICKER = {
    "get_stream": "_cuda_getCurrentStream",
    "select_stream": "_cuda_setStream",
    "get_device": "_cuda_getDevice",
    "exchange_device": "_cuda_exchangeDevice",
    "restore_device": "_cuda_maybeExchangeDevice",
    "sync_debug_mode": "_cuda_get_sync_debug_mode",
}

_SENT = "a tensor that was sent to another process is not guarded"


class GpuPrivate:
    """Made with the backend, since a build of torch for the CPU has none of these."""

    def __init__(self, backend: Backend) -> None:
        for method, name in _QUICKER.items():
            setattr(backend, method, private_or(f"torch._C:{name}", getattr(backend, method)))
        allocator = "torch._C:_cuda_cudaCachingAllocator"
        raw = {"allocate": f"{allocator}_raw_alloc", "free": f"{allocator}_raw_delete"}
        found = {method: private_or(path, None) for method, path in raw.items()}
        if all(found.values()):
            vars(backend).update(found)
        # Unlike `resizable`, it also knows a storage that was sent to another process.
        standard = private_or("torch._C:_has_Standard_Deleter", None, _SENT)
        pointer_of = private_or("torch:UntypedStorage->_cdata", None, _SENT)
        if standard and pointer_of:
            vars(backend).update(owns=lambda storage: standard(pointer_of(storage)))
        self.has_context = private_or(
            "torch._C:_cuda_hasPrimaryContext", lambda index: True, "a new thread may open device 0"
        )
        self.stall = PrivateNames("testing.stall on a GPU", spin="torch._C:_cuda_sleep")
        self.has_nccl = bool(
            private_or("torch._C:_nccl_all_reduce", None, "collectives use copies")
        )
        trace = "torch.cuda._gpu_trace"
        self.trace = PrivateNames(
            "check_races on a GPU",
            activate="torch._C:_activate_gpu_trace",
            recorded=f"{trace}:EventRecordCallbacks",
            waited=f"{trace}:EventWaitCallbacks",
            deleted=f"{trace}:EventDeletionCallbacks",
            event_done=f"{trace}:EventSynchronizationCallbacks",
            stream_done=f"{trace}:StreamSynchronizationCallbacks",
            device_done=f"{trace}:DeviceSynchronizationCallbacks",
        )
