"""Backward passes through a copy, where the waits that autograd makes cannot be trusted.

Between two nodes' streams, autograd records an event, waits for it and destroys it. One vendor
puts each device's calls in a queue of its own, so the wait can arrive before the record, or after
the destruction. The receiving node's hook runs between the last two steps, and mends both.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from devstreams._core import private
from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.stream import Stream
from devstreams.backends.base import Backend


def is_recorded(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def sent(backend: Backend, src: torch.Tensor, device: torch.device, queued: bool) -> torch.Tensor:
    """`src.to(device)`, from one of the backend's devices to another."""
    if not is_recorded(src):
        return src.to(device, non_blocking=queued)
    result = _receiver(src, backend.current(device.index)).to(device, non_blocking=queued)
    _expect_a_return(result, backend, src.device.index)
    return result


def _receiver(tensor: torch.Tensor, sender: Stream) -> torch.Tensor:
    """`tensor` with a new node. One with a second source would add them up before its hook ran."""
    alias: Any = tensor[...]
    alias.grad_fn.register_prehook(functools.partial(_receive, tensor.device.index, sender))
    return alias  # type: ignore[no-any-return]


@eager
def _receive(index: int, sender: Stream, gradients: Any) -> None:
    stream = sender._backend.current(index)
    stream.wait_stream(sender)
    stream._idle()  # Asking takes autograd's wait to the driver, while its event still exists.
    if gradients[0] is not None:
        _expect_a_return(gradients[0], sender._backend, sender.device_index)


def _expect_a_return(result: torch.Tensor, backend: Backend, home: int) -> None:
    """Under `create_graph`, the gradient's way back to `home` is itself such a copy."""
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(functools.partial(_send_back, backend, home))


@eager
def _send_back(backend: Backend, home: int, gradients: Any) -> tuple[torch.Tensor] | None:
    if gradients[0] is None or not is_recorded(gradients[0]):
        return None
    return (_receiver(gradients[0], backend.current(home)),)


def refuse_if_unordered(stream: Stream, dst: torch.Tensor) -> None:
    """Makes a backward pass through the copy raise, if autograd cannot order it."""
    if not is_recorded(dst):
        return
    if reason := stream._loses_gradients(stream._backend.current(stream.device_index)):
        base = private.view_base(dst)
        node: Any = (dst if base is None else base).grad_fn
        node.register_prehook(functools.partial(_refuse, reason))


def _refuse(reason: str, gradients: object) -> None:
    raise DevStreamsError(reason)
