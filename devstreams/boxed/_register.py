"""Making a C function an operator of `torch.ops`."""

import ctypes
import re
import threading
from collections.abc import Callable
from typing import Any, cast

import torch

from devstreams._core.private import boxed as native
from devstreams._core.registry import get_backend
from devstreams.backends.base import DeviceLike
from devstreams.boxed import _autograd, _shim
from devstreams.boxed._schema import Signature, find_operator, join_name, split_name

_ANY_DEVICE = "CompositeExplicitAutograd"
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")

# Dropping a Library removes its operators, and a ctypes function may be all that keeps its code.
_kept: list[object] = []
_lock = threading.Lock()


def register(
    name: str, schema: str | None, kernel: Any, device: DeviceLike = None
) -> Callable[..., Any]:
    """Make `kernel` run the operator `name` for the tensors of `device`'s backend.

    `kernel` is a ctypes function `void (uint64_t *stack, uint64_t arguments, uint64_t results)`.
    `name` is `"ns::op"` or `"ns::op.overload"`. `schema` is like `"(Tensor x) -> Tensor"`, or
    `None` for an operator that exists. It returns the overload in `torch.ops`, which lasts
    as long as the process.
    """
    operator, overload = split_name(name)
    name = join_name(operator, overload)
    namespace, _, packet = operator.partition("::")
    _check_reachable(name, namespace, packet, overload)
    address = _address(kernel)
    key = native.key_for_device(get_backend(device).device_type)
    with _lock:
        if schema is None:
            parsed = find_operator(operator, overload).schema()
        else:
            parsed = _parse(name, schema)
        signature = Signature(parsed)
        for argument in signature.arguments:
            argument.require_encoding()
        takes_tensors = any(_holds_tensors(each.type) for each in signature.arguments)
        if schema is not None and not _is_defined(operator, overload, parsed):
            _define(signature, schema, takes_tensors)
        if not takes_tensors and not _has_kernel(name, "BackendSelect"):
            if _has_kernel(name, _ANY_DEVICE):
                raise ValueError(
                    f"{name} has a kernel, and takes no tensor by which torch could choose another"
                )
            key = _ANY_DEVICE
        _shim.add_kernel(name, key, address)
        _kept.append(kernel)
    overloads = getattr(getattr(torch.ops, namespace), packet)
    registered: Callable[..., Any] = getattr(overloads, overload or "default")
    return registered


def _check_reachable(name: str, namespace: str, packet: str, overload: str) -> None:
    """`torch.ops` has attributes of its own at each level, which would hide the operator."""
    space = getattr(torch.ops, namespace)
    if (
        not isinstance(space, native.OpNamespace)
        or packet == "name"
        or hasattr(native.OpOverloadPacket, overload)
    ):
        raise ValueError(
            f"{name} would be hidden by an attribute of torch.ops: choose another name"
        )


def _address(kernel: Any) -> int:
    if not isinstance(kernel, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise TypeError(f"kernel must be a ctypes function, not {type(kernel).__name__}")
    if any(type(each).__name__ == "CThunkObject" for each in (kernel._objects or {}).values()):
        raise TypeError(
            "kernel wraps a Python function, whose first exception would corrupt the stack; "
            "register Python kernels with torch.library"
        )
    # Unlike ctypes.cast, this leaves `kernel._objects` as it is.
    address = ctypes.c_void_p.from_address(ctypes.addressof(kernel)).value
    if address is None:
        raise ValueError("kernel is a null pointer")
    return address


def _parse(name: str, schema: str) -> torch.FunctionSchema:
    if not isinstance(schema, str):
        raise TypeError(f"schema must be a str or None, not {type(schema).__name__}")
    advice = f"the schema of {name} must be like '(Tensor x) -> Tensor', not {schema!r}"
    # A stack has a fixed number of slots, so `...` cannot stand among arguments or results.
    if not schema.lstrip().startswith("(") or "..." in _QUOTED.sub("", schema):
        raise ValueError(advice)
    try:
        return cast("torch.FunctionSchema", native.parse_schema(name + schema))
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{advice}: {error}") from None


def _holds_tensors(schema_type: Any) -> bool:
    inner = schema_type.containedTypes()
    return schema_type.kind() == "TensorType" or any(_holds_tensors(each) for each in inner)


def _has_kernel(name: str, key: str) -> bool:
    return bool(native.has_kernel(name, key))


def _is_defined(operator: str, overload: str, schema: torch.FunctionSchema) -> bool:
    """Whether the operator exists with this schema, as it does for a second backend."""
    try:
        existing = find_operator(operator, overload).schema()
    except ValueError:
        return False
    if str(existing) != str(schema):
        raise ValueError(f"cannot define {schema}, because it is already defined as {existing}")
    return True


def _define(signature: Signature, schema: str, takes_tensors: bool) -> None:
    namespace, _, rest = signature.name.partition("::")
    library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(rest + schema)
    _kept.append(library)
    if takes_tensors:
        kernel = _autograd.autograd_kernel(find_operator(*split_name(signature.name)), signature)
        library.impl(rest, kernel, _autograd.DISPATCH_KEY, with_keyset=True)
