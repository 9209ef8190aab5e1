"""The part of the CUDA driver API that streams need."""

from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

from devstreams.backends.base import Api, Constant, Driver, Prototype

LIBRARY = "libcuda.so.1"

API = Api(
    "cuda",
    functions={
        "error_text": Prototype("cuGetErrorString", (c_int, POINTER(c_char_p))),
        "priority_range": Prototype(
            "cuCtxGetStreamPriorityRange", (POINTER(c_int), POINTER(c_int))
        ),
        "create_stream": Prototype(
            "cuStreamCreateWithPriority", (POINTER(c_void_p), c_uint, c_int)
        ),
        "stream_device": Prototype("cuStreamGetDevice", (c_void_p, POINTER(c_int))),
        "query_stream": Prototype("cuStreamQuery", (c_void_p,)),
        "is_capturing": Prototype("cuStreamIsCapturing", (c_void_p, POINTER(c_int))),
        "create_event": Prototype("cuEventCreate", (POINTER(c_void_p), c_uint)),
        "destroy_event": Prototype("cuEventDestroy_v2", (c_void_p,)),
        "record_event": Prototype("cuEventRecord", (c_void_p, c_void_p)),
        "wait_event": Prototype("cuStreamWaitEvent", (c_void_p, c_void_p, c_uint)),
        "green_context": Prototype("cuStreamGetGreenCtx", (c_void_p, POINTER(c_void_p))),
        "context_device": Prototype("cuCtxGetDevice", (POINTER(c_int),)),
        "retain_primary": Prototype("cuDevicePrimaryCtxRetain", (POINTER(c_void_p), c_int)),
        "release_primary": Prototype("cuDevicePrimaryCtxRelease_v2", (c_int,)),
        "push_context": Prototype("cuCtxPushCurrent_v2", (c_void_p,)),
        "pop_context": Prototype("cuCtxPopCurrent_v2", (POINTER(c_void_p),)),
        "register": Prototype("cuMemHostRegister_v2", (c_void_p, c_size_t, c_uint)),
        "unregister": Prototype("cuMemHostUnregister", (c_void_p,)),
        "exchange_capture_mode": Prototype("cuThreadExchangeStreamCaptureMode", (POINTER(c_int),)),
    },
    constants={
        "non_blocking": Constant("CU_STREAM_NON_BLOCKING", 1),
        "no_timing": Constant("CU_EVENT_DISABLE_TIMING", 2),
        "portable": Constant("CU_MEMHOSTREGISTER_PORTABLE", 1),
        "mapped": Constant("CU_MEMHOSTREGISTER_DEVICEMAP", 2),
        "not_ready": Constant("CUDA_ERROR_NOT_READY", 600),
        "relaxed_capture": Constant("CU_STREAM_CAPTURE_MODE_RELAXED", 2),
        "legacy_stream": Constant("CU_STREAM_LEGACY", 1),
        "per_thread_stream": Constant("CU_STREAM_PER_THREAD", 2),
    },
)


def explain(driver: Driver, status: int) -> str:
    text = c_char_p()
    driver.typed(API.functions["error_text"])(status, byref(text))
    return (text.value or b"unknown error").decode()
