"""The C functions of torch's stable ABI (`torch/csrc/stable/c/shim.h`), bound with ctypes."""

import ctypes
import os
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p, py_object
from pathlib import Path
from typing import Any

import torch

from devstreams._core.errors import DevStreamsError
from devstreams._core.private import boxed as native

_FOLDER = Path(torch.__file__).parent / "lib"
_LIBRARY = ctypes.CDLL(str(_FOLDER / "libtorch_cpu.so"))


def _bind(name: str, *argtypes: Any, returns: Any = c_int32) -> Callable[..., Any]:
    """A function that keeps the GIL: releasing it would cost more than these calls do."""
    return ctypes.PYFUNCTYPE(returns, *argtypes)((name, _LIBRARY))


_VERSION = _bind("aoti_torch_abi_version", returns=c_uint64)()
_init_impl = _bind("aoti_torch_library_init_impl", c_char_p, c_char_p, c_char_p, c_uint32, c_void_p)
_impl = _bind("torch_library_impl", c_void_p, c_char_p, c_void_p, c_uint64)
_new_list = _bind("torch_new_list_reserve_size", c_size_t, c_void_p)
_list_push = _bind("torch_list_push_back", c_void_p, c_uint64)
_list_size = _bind("torch_list_size", c_void_p, c_void_p)
_list_item = _bind("torch_list_get_item", c_void_p, c_size_t, c_void_p)
_delete_list = _bind("torch_delete_list", c_void_p)
_new_string = _bind("torch_new_string_handle", c_char_p, c_size_t, c_void_p)
_string_length = _bind("torch_string_length", c_void_p, c_void_p)
_string_data = _bind("torch_string_c_str", c_void_p, c_void_p)
_delete_string = _bind("torch_delete_string", c_void_p)

# An operator may run for long or wait for another thread, so this one call releases the GIL.
_call_dispatcher = ctypes.CFUNCTYPE(c_int32, c_char_p, c_char_p, c_void_p, c_uint64)(
    ("torch_call_dispatcher", _LIBRARY)
)

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)

if hasattr(_LIBRARY, "torch_new_stable_ivalue"):
    _new_ivalue = _bind("torch_new_stable_ivalue", c_void_p)
    _delete_cell = _bind("torch_delete_stable_ivalue", c_void_p)
    _last_error = _bind("torch_exception_get_what_without_backtrace", returns=c_char_p)

    def _new_cell() -> int:
        return _output(_new_ivalue)

    def _failure() -> str:
        return str(_last_error().decode(errors="replace"))

else:
    # Before torch 2.13 an optional's cell comes from C++'s `new`, and errors are only logged.
    _operator_new = _bind("_Znwm", c_size_t, returns=c_void_p)
    _delete_cell = _bind("_ZdlPv", c_void_p, returns=None)

    def _new_cell() -> int:
        return int(_operator_new(ctypes.sizeof(c_uint64)))

    def _failure() -> str:
        return f"torch {torch.__version__} writes the cause to stderr"


def _check(status: int, action: str = "a call of torch's stable ABI") -> None:
    if status:
        raise DevStreamsError(f"{action} failed: {_failure()}")


def _output(function: Callable[..., int], *args: object) -> int:
    """Call a function whose last parameter receives a handle, a size or a word."""
    result = c_uint64()
    _check(function(*args, byref(result)))
    return result.value


def load_library(path: str | os.PathLike[str]) -> ctypes.CDLL:
    """Load a shared library of boxed kernels that was not linked against torch.

    Its undefined symbols can only be resolved if torch's are global, so this makes them global.
    A library that was linked against torch needs no more than `ctypes.CDLL`.
    """
    file = Path(path).resolve(strict=True)
    ctypes.CDLL(str(_FOLDER / "libtorch.so"), mode=ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(file))


def code(kind: str, name: str) -> int | None:
    """The ABI's number for an enumerator such as ("dtype", "int8"), if it has one."""
    for symbol in (f"aoti_torch_{kind}_{name}", f"torch_{kind}_{name}"):
        if hasattr(_LIBRARY, symbol):
            return int(_bind(symbol)())
    return None


def add_kernel(name: str, dispatch_key: str, address: int) -> None:
    """Register the function at `address` for `"ns::op.overload"`, for the life of the process."""
    namespace, _, operator = name.partition("::")
    # Torch keeps the pointer to the file's name, which a constant outlives.
    library = _output(_init_impl, namespace.encode(), dispatch_key.encode(), b"devstreams", 0)
    _check(_impl(library, operator.encode(), address, _VERSION), f"registering {name}")


def dispatch(name: str, overload: str, arguments: list[int], returns: int) -> list[int]:
    """Run an operator. It takes over the arguments even if it fails; the caller owns the result."""
    stack = (c_uint64 * max(len(arguments), returns))(*arguments)
    _check(_call_dispatcher(name.encode(), overload.encode(), stack, _VERSION), name)
    return stack[:returns]


# Each `new_` function returns an owning word, and each `take_` function releases one.


def new_tensor(tensor: torch.Tensor) -> int:
    return int(_capsule_pointer(native.new_handle(tensor), None))


def take_tensor(word: int) -> torch.Tensor | None:
    """An undefined tensor is `None`, as it is in `torch.ops`."""
    # The singular form of this function leaks the handle.
    tensor: torch.Tensor | None = native.take_handles([_new_capsule(word, None, None)])[0]
    return tensor


def new_optional(content: int) -> int:
    cell = _new_cell()
    c_uint64.from_address(cell).value = content
    return cell


def take_optional(word: int) -> int:
    content = c_uint64.from_address(word).value
    _delete_cell(word)
    return content


def new_list(items: list[int]) -> int:
    handle = _output(_new_list, len(items))
    for item in items:
        _check(_list_push(handle, item))
    return handle


def take_list(word: int) -> list[int]:
    """The caller owns the items: deleting a list does not release them."""
    items = [_output(_list_item, word, index) for index in range(_output(_list_size, word))]
    _delete_list(word)
    return items


def new_string(data: bytes) -> int:
    return _output(_new_string, data, len(data))


def take_string(word: int) -> bytes:
    data = ctypes.string_at(_output(_string_data, word), _output(_string_length, word))
    _delete_string(word)
    return data
