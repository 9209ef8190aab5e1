"""torch_npu and its private names, or why it is missing. This package imports either way."""

import os
from typing import Any

import torch

from devstreams.backends.base import PrivateNames, private_or

failure: str | None = None
npu: Any = None
format_of: Any = None
VendorStream: Any = torch.Stream
#: The private names that the backend cannot do without.
native: Any = None
#: Those that are quicker than the generic calls, by the method of `Backend` that each replaces.
quicker: dict[str, Any] = {}
#: The allocator's counters for a device, or None.
memory_stats: Any = None
#: Whether calls go through the task queue now.
has_task_queue: Any = None

_QUICKER = {
    "get_stream": "_npu_getCurrentStream",
    "select_stream": "_npu_setStream",
    "restore_device": "_npu_maybeExchangeDevice",
}

try:
    import torch_npu
except Exception as error:  # Without CANN's libraries it fails in several ways.
    failure = f"torch_npu did not import: {error}"
else:
    npu, format_of, VendorStream = torch_npu.npu, torch_npu.get_npu_format, torch_npu.npu.Stream
    native = PrivateNames(
        "the npu backend",
        StreamBase="torch_npu._C:_NPUStreamBase",
        chosen_device="torch_npu._C:_npu_getDeviceWithoutSet",
        set_device="torch_npu._C:_npu_setDevice",
        get_handle="torch_npu._C:_npu_getCurrentRawStreamNoWait",
        allocate="torch_npu._C:_npu_npuCachingAllocator_raw_alloc",
        free="torch_npu._C:_npu_npuCachingAllocator_raw_delete",
        has_standard_deleter="torch_npu._C:_has_Standard_Deleter",
        storage_pointer="torch:UntypedStorage->_cdata",
    )
    for method, name in _QUICKER.items():
        if (found := private_or(f"torch_npu._C:{name}", None)) is not None:
            quicker[method] = found
    has_task_queue = private_or("torch_npu._C:_npu_get_task_queue_enable", lambda: True)
    memory_stats = private_or(
        "torch_npu._C:_npu_memoryStats", None, "memory may grow while the host runs ahead"
    )


def is_lost() -> bool:
    """Whether a parent process started the runtime. torch_npu notices only in `multiprocessing`."""
    return (getattr(npu, "_original_pid", None) or os.getpid()) != os.getpid()
