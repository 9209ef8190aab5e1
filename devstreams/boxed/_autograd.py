"""What autograd has to know about a kernel that it cannot see into.

Left alone, torch differentiates whichever of its own functions the kernel happened to call, and
misses the kernel's writes. Either gives a wrong gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from devstreams._core import private
from devstreams._core.containers import rebuilt, tensors_in
from devstreams._core.private import boxed as native
from devstreams._core.private import dual_level
from devstreams.boxed._schema import Signature

# Every call passes this key after autograd's own, which leaves those free for
# `torch.library.register_autograd`. A formula registered there runs the kernel with grad mode off.
DISPATCH_KEY = "ADInplaceOrView"


# Looking the set up by its bits takes half the time of making it, on every call of an operator.
@functools.cache
def _later_keys(bits: int) -> Any:
    return native.key_set(bits) & native.keys_after_versioning


class _NoDerivative(torch.autograd.Function):
    """Ties a result to the inputs with a backward step that raises."""

    @staticmethod
    def forward(ctx: Any, name: str, result: list[torch.Tensor], *inputs: Any) -> torch.Tensor:
        # In a list the result is no input, so it comes back as itself and not as a view.
        ctx.operator_name = name
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            f"{ctx.operator_name} has no derivative; add one with torch.library.register_autograd"
        )


def _refuse_tangents(name: str, inputs: Any) -> None:
    """In forward mode, a result with no tangent would count as a constant."""
    unpack: Callable[..., Any] = forward_ad.unpack_dual
    if any(unpack(each).tangent is not None for each in tensors_in(inputs)):
        raise RuntimeError(
            f"{name} has no forward-mode derivative; "
            "call it inside a torch.autograd.Function that defines jvp"
        )


def autograd_kernel(handle: Any, signature: Signature) -> Callable[..., Any]:
    """The kernel to register at `DISPATCH_KEY` for the operator behind `handle`."""
    name = signature.name
    written = [(index, each.name) for index, each in enumerate(signature.arguments) if each.written]
    # These run on every call of the operator, so they are looked up once.
    redispatch = handle.redispatch_boxed
    any_requires_grad = native.any_requires_grad
    is_grad_enabled = torch.is_grad_enabled
    increment_version = private.increment_version

    def functional(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if dual_level() >= 0:
            _refuse_tangents(name, (args, kwargs))
        if not (any_requires_grad(*args, **kwargs) and is_grad_enabled()):
            return redispatch(_later_keys(keys.raw_repr()), *args, **kwargs)
        with torch.no_grad():
            results = redispatch(_later_keys(keys.raw_repr()), *args, **kwargs)
        inputs = tensors_in((args, kwargs))
        tie: Callable[..., torch.Tensor] = _NoDerivative.apply
        return rebuilt(results, lambda result: tie(name, [result], *inputs))

    def mutating(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if dual_level() >= 0:
            _refuse_tangents(name, (args, kwargs))
        if any_requires_grad(*args, **kwargs) and is_grad_enabled():
            raise RuntimeError(
                f"{name} writes to an argument and has no derivative, but an argument requires "
                "grad; call it under torch.no_grad()"
            )
        for index, keyword in written:
            # Torch leaves out an argument that has its default value.
            value = args[index] if index < len(args) else kwargs.get(keyword)
            increment_version(tensors_in(value))
        return redispatch(_later_keys(keys.raw_repr()), *args, **kwargs)

    return mutating if written else functional
