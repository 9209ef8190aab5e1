"""The current stream. On an accelerator the state is torch's own, so nothing here goes stale."""

from __future__ import annotations

import contextlib
from typing import overload

from devstreams._core import registry, scopes
from devstreams._core.eager import eager
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams.backends.base import Backend, DeviceLike

_NO_STREAM = contextlib.nullcontext()


@eager
def current_stream(device: DeviceLike = None) -> Stream:
    """This thread's current stream on `device`, by default the current one.

    The result names a queue, and does not own it.
    """
    backend: Backend[Stream] | None = registry.default
    if device is None and backend is not None:
        try:
            return backend.streams[backend.get_stream(-1)]
        except KeyError:
            pass
    backend, index = registry.resolve(device)
    return backend.current(index)


@eager
def default_stream(device: DeviceLike = None) -> Stream:
    """The stream that every thread starts with on `device`, by default the current one."""
    backend: Backend[Stream]
    backend, index = registry.resolve(device)
    return backend.default(index)


@eager
def set_stream(stream: StreamLike) -> None:
    """Makes `stream` and its device current on this thread. An enclosing `with s:` undoes it.

    It adds no ordering. The queue is not given to a new `Stream()` while it stays selected.
    """
    stream = as_stream(stream)
    scopes.select_until_scope_ends(stream, stream._find_lease())


@overload
def stream(stream: None) -> contextlib.nullcontext[None]: ...
@overload
def stream(stream: StreamLike) -> Stream: ...
@eager
def stream(stream: StreamLike | None) -> Stream | contextlib.nullcontext[None]:
    """`with stream(s):` is `with s:` for anything that `as_stream` takes. `None` does nothing.

    It selects the stream and its device on this thread, and adds no ordering.
    """
    if isinstance(stream, Stream):
        return stream
    return _NO_STREAM if stream is None else as_stream(stream)


def current_streams(stream: Stream) -> tuple[Stream, ...]:
    """The current stream of this stream's device, then that of the current device if another."""
    backend = stream._backend
    # A new thread is on device 0, which a wait for its stream would open.
    if backend.get_device() == stream.device_index or not backend.has_opened_device():
        return (backend.current(stream.device_index),)
    return backend.current(stream.device_index), backend.current(-1)


def order_after_current(stream: Stream) -> tuple[Stream, ...]:
    """The rule for `stream=`: later work on it follows the `current_streams`, which it returns."""
    callers = current_streams(stream)
    for caller in callers:
        if caller is not stream._shared:
            stream.wait_stream(caller)
    return callers
