"""How HIP loads and launches an `.hsaco` file."""

import re
from ctypes import c_uint, c_void_p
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
    "rocm",
    functions={
        "load": Prototype("hipModuleLoadData", LOAD_PARAMETERS),
        "find": Prototype("hipModuleGetFunction", FIND_PARAMETERS),
        "ask_function": Prototype("hipFuncGetAttribute", ASK_FUNCTION_PARAMETERS),
        "ask_device": Prototype("hipDeviceGetAttribute", ASK_DEVICE_PARAMETERS),
        "launch": Prototype(
            "hipModuleLaunchKernel", (c_void_p, *[c_uint] * 7, c_void_p, *KERNEL_PARAMETERS)
        ),
    },
    constants={
        "max_threads": Constant("HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
        "static_shared": Constant("HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", 1),
        "max_shared": Constant("hipDeviceAttributeMaxSharedMemoryPerBlock", 74),
        "buffer": Constant("HIP_LAUNCH_PARAM_BUFFER_POINTER", 1),
        "buffer_size": Constant("HIP_LAUNCH_PARAM_BUFFER_SIZE", 2),
        "end": Constant("HIP_LAUNCH_PARAM_END", 3),
    },
)


def _wavefront_size(code: bytes) -> int:
    """From the MessagePack note of a code object, in which a small integer is one byte."""
    found = re.search(rb"\xaf\.wavefront_size([\x20\x40])", code)
    if found is None:
        raise ValueError("the binary does not state its wavefront size")
    return found[1][0]


def _by_value(function: Any, config: LaunchConfig) -> tuple[Any, ...]:
    """The function, then views of the fields of `config` up to the stream."""
    fields = [
        (getattr(LaunchConfig, field[0]).offset, field[1]) for field in LaunchConfig._fields_[:8]
    ]
    return function, *(kind.from_buffer(config, offset) for offset, kind in fields)


DIALECT = Dialect(
    API,
    suffix=".hsaco",
    architectures=lambda properties: [properties.gcnArchName.partition(":")[0]],
    warp_size=_wavefront_size,
    # HIP counts the threads of each axis in 32 bits.
    max_grid=lambda threads: (min(2**31 - 1, (2**32 - 1) // threads), 65535, 65535),
    arguments=_by_value,
    usual_shared=float("inf"),
    # For storages up to this size, the JIT compiles buffer instructions with 32-bit offsets.
    assumed_storage=2**31 - 1,
)
