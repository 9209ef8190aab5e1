"""The part of the CANN runtime that the backend calls."""

from ctypes import (
    POINTER,
    Structure,
    Union,
    c_char_p,
    c_int,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

from devstreams.backends.base import Api, Constant, Driver, Prototype

LIBRARY = "libascendcl.so"


class Location(Structure):
    _fields_ = (("id", c_uint32), ("type", c_int))


class BatchAttributes(Structure):
    _fields_ = (("dstLoc", Location), ("srcLoc", Location), ("rsv", c_uint8 * 16))


class LoadValue(Union):
    _fields_ = (("isLazyLoad", c_uint32), ("magic", c_uint32), ("rsv", c_uint32 * 4))


class LoadOption(Structure):
    _fields_ = (("type", c_int), ("value", LoadValue))


class LoadOptions(Structure):
    _fields_ = (("options", POINTER(LoadOption)), ("numOpt", c_size_t))


_Addresses, _Sizes = POINTER(c_void_p), POINTER(c_size_t)

API = Api(
    "npu",
    functions={
        "error_text": Prototype("aclGetRecentErrMsg", (), c_char_p),
        "capture_info": Prototype("aclmdlRICaptureGetInfo", (c_void_p, POINTER(c_int), _Addresses)),
        "exchange_capture_mode": Prototype("aclmdlRICaptureThreadExchangeMode", (POINTER(c_int),)),
        "device_state": Prototype(
            "aclrtGetPrimaryCtxState", (c_int, POINTER(c_uint32), POINTER(c_int))
        ),
        "query_event": Prototype("aclrtQueryEventStatus", (c_void_p, POINTER(c_int))),
        "launch_host_function": Prototype("aclrtLaunchHostFunc", (c_void_p, c_void_p, c_void_p)),
        "register": Prototype("aclrtHostRegisterV2", (c_void_p, c_uint64, c_uint32)),
        "unregister": Prototype("aclrtHostUnregister", (c_void_p,)),
        "copy": Prototype(
            "aclrtMemcpyAsync", (c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p)
        ),
        "copy_2d": Prototype(
            "aclrtMemcpy2dAsync",
            (c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int, c_void_p),
        ),
        "copy_batch": Prototype(
            "aclrtMemcpyBatchAsync",
            (
                *(_Addresses, _Sizes, _Addresses, _Sizes, c_size_t),
                *(POINTER(BatchAttributes), _Sizes, c_size_t, _Sizes, c_void_p),
            ),
        ),
        "load_binary": Prototype(
            "aclrtBinaryLoadFromData", (c_void_p, c_size_t, POINTER(LoadOptions), _Addresses)
        ),
        "get_function": Prototype("aclrtBinaryGetFunction", (c_void_p, c_char_p, _Addresses)),
        "sync_address": Prototype("aclrtGetHardwareSyncAddr", (_Addresses,)),
        "launch": Prototype(
            "aclrtLaunchKernelWithHostArgs",
            (c_void_p, c_uint32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
        ),
    },
    constants={
        "relaxed_capture": Constant("ACL_MODEL_RI_CAPTURE_MODE_RELAXED", 2),
        "event_complete": Constant("ACL_EVENT_RECORDED_STATUS_COMPLETE", 1),
        "ipc_handle_bytes": Constant("ACL_IPC_EVENT_HANDLE_SIZE", 64),
        "not_supported": Constant("ACL_ERROR_RT_FEATURE_NOT_SUPPORT", 207000),
        "mapped": Constant("ACL_HOST_REG_MAPPED", 2),
        "pinned": Constant("ACL_HOST_REG_PINNED", 0x10000000),
        "h2d": Constant("ACL_MEMCPY_HOST_TO_DEVICE", 1),
        "d2h": Constant("ACL_MEMCPY_DEVICE_TO_HOST", 2),
        "d2d": Constant("ACL_MEMCPY_DEVICE_TO_DEVICE", 3),
        "on_host": Constant("ACL_MEM_LOCATION_TYPE_HOST", 0),
        "on_device": Constant("ACL_MEM_LOCATION_TYPE_DEVICE", 1),
        "lazy_load": Constant("ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD", 1),
        "magic": Constant("ACL_RT_BINARY_LOAD_OPT_MAGIC", 2),
        "ai_core": Constant("ACL_RT_BINARY_MAGIC_ELF_AICORE", 0x43554245),
        "vector_core": Constant("ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE", 0x41415246),
    },
    structs={
        "aclrtMemLocation": Location,
        "aclrtMemcpyBatchAttr": BatchAttributes,
        "aclrtBinaryLoadOption": LoadOption,
        "aclrtBinaryLoadOptions": LoadOptions,
    },
)


def explain(driver: Driver, status: int) -> str:
    text: bytes | None = driver.typed(API.functions["error_text"])()
    return (text or b"the runtime gave no reason").decode(errors="replace").strip()
