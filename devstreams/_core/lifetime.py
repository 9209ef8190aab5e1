"""Memory outlives the work: keeps tensors valid until a stream is done with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from devstreams._core.arguments import describe
from devstreams._core.containers import children, unnest
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.monitor import monitor
from devstreams._core.observer import observers
from devstreams._core.stream import Stream, StreamLike, as_stream

# Beside a transfer this large a sweep is free, and it keeps the pinned pool from growing.
SWEEP_BYTES = 1 << 20


def protect(stream: Stream, tensors: Sequence[torch.Tensor], done: Event | None = None) -> None:
    """Keeps the memory of `tensors` from being reused until the work now on `stream` is done.

    `done` is an event after that work, if the caller has one. No observer is told.
    """
    held = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        # A reference would keep the allocator from reusing a block in stream order, and would not
        # survive `resize_(0)`. But the allocator knows nothing of host memory, nor of a storage
        # that was imported.
        if tensor.is_cpu or not stream._backend.owns(storage):
            held.append(storage)
        elif not tensor.is_meta:
            stream._backend.record_stream(tensor, stream)
    if held:
        hold(stream, held, done, sweep=held[0].nbytes() >= SWEEP_BYTES)


def hold(stream: Stream, held: object, done: Event | None = None, *, sweep: bool = False) -> None:
    """Keeps any object alive until the work now on `stream` is done.

    In a graph capture it does nothing: the owner of the graph keeps what the graph uses.
    """
    if stream._backend.device_type == "cpu" and stream._idle():
        return
    done = done or stream._backend.event_class._after(stream)
    if not done._captured:
        monitor.hold(done, held, sweep)


@eager
def record_stream(tensors: object, stream: StreamLike) -> None:
    """`Tensor.record_stream` for any nesting of tensors, on every backend.

    Host memory is kept until the work queued on `stream` so far is done.
    """
    target = stream if isinstance(stream, Stream) else as_stream(stream)
    if not isinstance(tensors, torch.Tensor) and isinstance(tensors, Iterator):
        tensors = list(tensors)
    found, _ = unnest(tensors)
    if not (found or isinstance(tensors, torch.Tensor | None)) and children(tensors) is None:
        raise TypeError(f"tensors must be a tensor or a container, not {describe(tensors)}")
    for tensor in found:
        place = tensor.device
        if place != target.device and place.type not in ("cpu", "meta", target.device.type):
            raise ValueError(f"a tensor is on {place}, but the stream is {target!r}")
    protect(target, found)
    for observer in observers:
        observer.protected(target, found)
