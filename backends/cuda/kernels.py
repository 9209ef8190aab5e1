"""How the CUDA driver loads and launches a `.cubin` file."""

from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from typing import Any

from devstreams.backends.base import Api, Constant, Prototype
from devstreams.backends.gpu.kernels import (
    ASK_DEVICE_PARAMETERS,
    ASK_FUNCTION_PARAMETERS,
    FIND_PARAMETERS,
    KERNEL_PARAMETERS,
    LOAD_PARAMETERS,
    Dialect,
    LaunchConfig,
)

API = Api(
    "cuda",
    functions={
        "load": Prototype("cuModuleLoadData", LOAD_PARAMETERS),
        "find": Prototype("cuModuleGetFunction", FIND_PARAMETERS),
        "ask_function": Prototype("cuFuncGetAttribute", ASK_FUNCTION_PARAMETERS),
        "ask_device": Prototype("cuDeviceGetAttribute", ASK_DEVICE_PARAMETERS),
        "configure": Prototype("cuFuncSetAttribute", (c_void_p, c_int, c_int)),
        "prefer": Prototype("cuFuncSetCacheConfig", (c_void_p, c_int)),
        "parameter": Prototype(
            "cuFuncGetParamInfo", (c_void_p, c_size_t, POINTER(c_size_t), POINTER(c_size_t))
        ),
        "launch": Prototype(
            "cuLaunchKernelEx", (POINTER(LaunchConfig), c_void_p, *KERNEL_PARAMETERS)
        ),
    },
    constants={
        "max_threads": Constant("CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
        "static_shared": Constant("CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", 1),
        "dynamic_shared": Constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", 8),
        "max_shared": Constant("CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 97),
        "prefer_shared": Constant("CU_FUNC_CACHE_PREFER_SHARED", 1),
        "buffer": Constant("CU_LAUNCH_PARAM_BUFFER_POINTER", 1),
        "buffer_size": Constant("CU_LAUNCH_PARAM_BUFFER_SIZE", 2),
        "end": Constant("CU_LAUNCH_PARAM_END", 0),
    },
    structs={"CUlaunchConfig": LaunchConfig},
)


def _architectures(properties: Any) -> list[str]:
    # From 9.0 on, Triton compiles for `sm_90a` and the like, which run on nothing else.
    oldest = properties.minor if properties.major >= 9 else 0
    return [f"{properties.major}{minor}" for minor in range(properties.minor, oldest - 1, -1)]


DIALECT = Dialect(
    API,
    suffix=".cubin",
    architectures=_architectures,
    warp_size=lambda code: 32,
    max_grid=lambda threads: (2**31 - 1, 65535, 65535),
    arguments=lambda function, config: (byref(config), function),
    usual_shared=48 << 10,
)
