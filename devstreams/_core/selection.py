"""The current stream. On an accelerator the state is torch's own, so nothing here goes stale."""

from __future__ import annotations

import contextlib
from typing import overload

from devstreams._core import registry
from devstreams._core.eager import eager
from devstreams._core.scopes import note_selection
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams.backends.base.backend import DeviceLike

_NO_STREAM = contextlib.nullcontext()


@eager
def current_stream(device: DeviceLike = None) -> Stream:
    """This thread's current stream on `device`."""
    backend = registry.default
    if device is None and backend is not None:
        try:
            return backend.streams[backend.get_stream(-1)]
        except KeyError:
            pass
    backend, index = registry.resolve(device)
    return backend.current(index)


@eager
def default_stream(device: DeviceLike = None) -> Stream:
    """The stream that every thread starts with on `device`."""
    backend, index = registry.resolve(device)
    return backend.default(index)


@eager
def set_stream(stream: StreamLike) -> None:
    """Makes `stream` and its device current on this thread. An enclosing `with s:` undoes it."""
    stream = as_stream(stream)
    note_selection(stream)
    stream._select(*stream._key)


@overload
def stream(stream: None) -> contextlib.nullcontext[None]: ...
@overload
def stream(stream: StreamLike) -> Stream: ...
@eager
def stream(stream: StreamLike | None) -> Stream | contextlib.nullcontext[None]:
    """`with stream(s):` is `with s:` for anything that `as_stream` takes. `None` does nothing."""
    if isinstance(stream, Stream):
        return stream
    return _NO_STREAM if stream is None else as_stream(stream)


def order_after_current(stream: Stream) -> None:
    """The rule for `stream=`: later work on it follows what this thread's current stream holds.

    Where the stream's device is not the current one, each of the two has a current stream.
    """
    backend, key = stream._backend, stream._key
    current = stream._get(-1)
    for before in (current,) if current[1] == key[1] else (current, stream._get(key[1])):
        if before != key:
            stream.wait_stream(backend.stream_for(before))
