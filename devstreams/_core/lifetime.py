"""Memory outlives the work: keeps tensors valid until a stream is done with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from devstreams._core import containers, private
from devstreams._core.arguments import describe
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.holds import Hold
from devstreams._core.monitor import monitor
from devstreams._core.observer import observers
from devstreams._core.stream import Stream, StreamLike, as_stream

# Beside a transfer this large a sweep is free, and it keeps the pinned pool from growing.
_SWEEP_BYTES = 1 << 20


def protect(stream: Stream, tensors: Sequence[torch.Tensor], done: Event | None = None) -> None:
    """Keeps the memory of dense `tensors` from being reused until the work now on `stream` is done.

    `done` is an event after that work, if the caller has one.
    """
    held = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if not _guard(tensor, storage, stream):
            held.append(storage)
    if held:
        hold(stream, held, done, sweep=held[0].nbytes() >= _SWEEP_BYTES)
    for observer in observers:
        observer.protected(stream, tensors)


def _guard(tensor: torch.Tensor, storage: torch.UntypedStorage, stream: Stream) -> bool:
    """Has the allocator keep the memory from reuse until `stream` has caught up, if it can.

    It knows nothing of host memory, nor of a storage that was imported.
    """
    backend = stream._backend
    if backend.is_host or tensor.get_device() != stream.device_index or not backend.owns(storage):
        return False
    if tensor.is_conj() or tensor.is_neg():
        # Torch would record a resolved copy, write that back, and use it after freeing it.
        tensor = torch.empty(0, dtype=torch.uint8, device=stream.device).set_(storage)
    if private.in_transform():  # `functionalize` refuses the operator, even for other tensors.
        with private.no_transforms():
            backend.record_stream(tensor, stream)
    else:
        backend.record_stream(tensor, stream)
    return True


def hold(
    stream: Stream, objects: object, done: Event | None = None, *, sweep: bool = False
) -> None:
    """Keeps any objects alive until the work now on `stream` is done.

    In a graph capture it does nothing: the owner of the graph keeps what the graph uses.
    """
    if stream._backend.is_host and stream._idle():
        return
    done = done or stream._mark()
    if not done._captured:
        kept = Hold(done, done._serial, objects)
        done._duties.append(kept)
        monitor.hold(stream._until_done, kept, sweep)


@eager
def record_stream(tensors: object, stream: StreamLike) -> None:
    """`Tensor.record_stream` for a tensor or any containers of tensors, on every backend.

    After it, the tensors may be dropped while `stream` still uses them. Call it once that work is
    queued: host memory and imported storages are kept only for the work queued so far. It is for
    your own `with stream:` code, since calls that take `stream=` do this themselves.
    """
    target = stream if isinstance(stream, Stream) else as_stream(stream)
    if not isinstance(tensors, torch.Tensor) and isinstance(tensors, Iterator):
        tensors = list(tensors)
    known = isinstance(tensors, torch.Tensor | torch.nn.Module | None)
    if not known and containers.opened(tensors) is None:
        raise TypeError(f"tensors must be a tensor or a container, not {describe(tensors)}")
    found = containers.memory_in(tensors)
    for tensor in found:
        if tensor.device.type not in ("cpu", target.device.type):
            raise ValueError(f"a tensor is on {tensor.device}, but the stream is {target!r}")
    protect(target, found)
