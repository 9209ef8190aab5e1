"""Calling an operator through the stable ABI's stack."""

from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from devstreams._core.private import boxed as native
from devstreams.boxed import _shim
from devstreams.boxed._schema import Signature, find_operator, join_name, split_name

# Keyed by the schema's text: a name can be defined again with other types, and a stale signature
# would make torch read a number as a pointer.
_signatures: dict[str, Signature] = {}


def call(name: str, /, *args: Any, overload: str = "", **kwargs: Any) -> Any:
    """Call the operator `"ns::op"` or `"ns::op.overload"` on the current stream.

    Defaults are filled in. The result is `None`, one value or a tuple, as in `torch.ops`.
    An unknown operator or a bad argument raises before anything is allocated, and a failure of
    the operator itself raises a `RuntimeError`.
    """
    if torch.compiler.is_dynamo_compiling():
        # The compiler cannot see through ctypes, and what it compiles needs no stack.
        namespace, _, rest = name.partition("::")
        packet, _, named = rest.partition(".")
        overloads = getattr(getattr(torch.ops, namespace), packet)
        return getattr(overloads, overload or named or "default")(*args, **kwargs)
    if has_torch_function_unary(None):  # A function mode is on, such as the one that `fork` uses.
        return handle_torch_function(call, (), name, *args, overload=overload, **kwargs)

    operator, overload = _split(name, overload)
    handle = find_operator(operator, overload)
    schema = handle.schema()
    text = str(schema)
    signature = _signatures.get(text) or _signatures.setdefault(text, Signature(schema))
    values = signature.bind(args, kwargs)

    # torch_call_dispatcher converts result i by the type of result n-1-i, so it fails on
    # (Tensor, int). It also turns a dispatch mode's exception, such as RaceError, into a status.
    if signature.symmetric_results and not native.mode_count():
        raw = _through_stack(operator, overload, signature, values)
    else:
        raw = _through_handle(handle, signature, values)

    results = [each.codec.finish(item) for each, item in zip(signature.results, raw, strict=True)]
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


def _split(name: str, overload: str) -> tuple[str, str]:
    if not isinstance(overload, str):
        raise TypeError(f"overload must be a str, not {type(overload).__name__}")
    operator, named = split_name(name)
    if not overload:
        return operator, named
    if named and named != overload:
        raise ValueError(f"{name} names one overload, but overload={overload!r} names another")
    return split_name(join_name(operator, overload))


def _through_stack(
    operator: str, overload: str, signature: Signature, values: list[Any]
) -> list[Any]:
    pairs = zip(signature.arguments, values, strict=True)
    words = [each.codec.pack(value) for each, value in pairs]
    words = _shim.dispatch(operator, overload, words, len(signature.results))
    return [each.codec.take(word) for each, word in zip(signature.results, words, strict=True)]


def _through_handle(handle: Any, signature: Signature, values: list[Any]) -> list[Any]:
    """Let torch box the checked values itself."""
    count = len(signature.positional)
    names = [each.name for each in signature.arguments[count:]]
    keywords = dict(zip(names, values[count:], strict=True))
    result = native.call_boxed(handle, *values[:count], **keywords)
    return [result] if len(signature.results) == 1 else list(result or ())
