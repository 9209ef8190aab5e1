"""The part of the HIP runtime that streams need, and where torch's copy of it is."""

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from devstreams import BackendUnavailableError
from devstreams.backends.base import Api, Constant, Driver, Prototype

API = Api(
    "rocm",
    functions={
        "error_text": Prototype("hipGetErrorString", (c_int,), c_char_p),
        "take_last_error": Prototype("hipGetLastError", ()),
        "device_attribute": Prototype("hipDeviceGetAttribute", (POINTER(c_int), c_int, c_int)),
        "priority_range": Prototype(
            "hipDeviceGetStreamPriorityRange", (POINTER(c_int), POINTER(c_int))
        ),
        "create_stream": Prototype(
            "hipStreamCreateWithPriority", (POINTER(c_void_p), c_uint, c_int)
        ),
        "stream_priority": Prototype("hipStreamGetPriority", (c_void_p, POINTER(c_int))),
        "stream_device": Prototype("hipStreamGetDevice", (c_void_p, POINTER(c_int))),
        "query_stream": Prototype("hipStreamQuery", (c_void_p,)),
        "is_capturing": Prototype("hipStreamIsCapturing", (c_void_p, POINTER(c_int))),
        "create_event": Prototype("hipEventCreateWithFlags", (POINTER(c_void_p), c_uint)),
        "destroy_event": Prototype("hipEventDestroy", (c_void_p,)),
        "record_event": Prototype("hipEventRecord", (c_void_p, c_void_p)),
        "wait_event": Prototype("hipStreamWaitEvent", (c_void_p, c_void_p, c_uint)),
        "elapsed": Prototype("hipEventElapsedTime", (POINTER(c_float), c_void_p, c_void_p)),
        "capture_info": Prototype(
            "hipStreamGetCaptureInfo_v2",
            (
                c_void_p,
                POINTER(c_int),
                POINTER(c_ulonglong),
                c_void_p,
                POINTER(POINTER(c_void_p)),
                POINTER(c_size_t),
            ),
        ),
        "update_dependencies": Prototype(
            "hipStreamUpdateCaptureDependencies", (c_void_p, POINTER(c_void_p), c_size_t, c_uint)
        ),
        "register": Prototype("hipHostRegister", (c_void_p, c_size_t, c_uint)),
        "unregister": Prototype("hipHostUnregister", (c_void_p,)),
        "exchange_capture_mode": Prototype("hipThreadExchangeStreamCaptureMode", (POINTER(c_int),)),
    },
    constants={
        "non_blocking": Constant("hipStreamNonBlocking", 1),
        "no_timing": Constant("hipEventDisableTiming", 2),
        "portable": Constant("hipHostRegisterPortable", 1),
        "mapped": Constant("hipHostRegisterMapped", 2),
        "not_ready": Constant("hipErrorNotReady", 600),
        "relaxed_capture": Constant("hipStreamCaptureModeRelaxed", 2),
        "legacy_stream": Constant("hipStreamLegacy", 1),
        "per_thread_stream": Constant("hipStreamPerThread", 2),
        "active_capture": Constant("hipStreamCaptureStatusActive", 1),
        "add_dependencies": Constant("hipStreamAddCaptureDependencies", 0),
        "clock_rate": Constant("hipDeviceAttributeClockRate", 5),
        "wall_clock_rate": Constant("hipDeviceAttributeWallClockRate", 10017),
    },
)


def _explain(driver: Driver, status: int) -> str:
    text: bytes | None = driver.typed(API.functions["error_text"])(status)
    return (text or b"unknown error").decode()


class HipDriver(Driver):
    """HIP, with each failure of ours cleared from the thread's last error.

    CUDA's driver keeps no such state, but HIP shares it with torch, which would raise our error
    after its next launch, even where we had recovered by taking another route.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path, _explain)
        self._take_last_error = super().bare(API.functions["take_last_error"], keep_gil=True)

    def bare(self, function: Prototype, *, keep_gil: bool = False) -> Any:
        call = super().bare(function, keep_gil=keep_gil)
        if function.restype is c_int:
            call.errcheck = self._clear
        return call

    def _clear(self, status: int, function: object, arguments: object) -> int:
        if status and status != API.constants["not_ready"].value:  # HIP does not keep that one.
            self._take_last_error()
        return status


def linked_library(client: str) -> str:
    """The path of the HIP library that the shared library `client` was linked to when it loaded.

    Its folder and suffix vary between wheels, and a process can hold a second copy, which knows
    nothing of the first one's streams. So the loader is asked, and no name is guessed.
    """
    function = getattr(ctypes.CDLL(client), API.functions["query_stream"].symbol, None)
    info = (c_char_p * 4)()  # `Dl_info` is four pointers, of which the first is the file's name.
    if function is None or not ctypes.CDLL(None).dladdr(function, byref(info)):
        raise BackendUnavailableError(f"{client} is not linked to a HIP library")
    return os.fsdecode(info[0] or client)
