"""Memory outlives the work, and no longer.

Device memory is *held* by a reference until another stream waits for the work, and then *guarded*
for that stream. The guard does nothing on the stream that made the allocation, so there a dropped
tensor is reusable at once. Memory that the allocator cannot guard is held until the work is done.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from devstreams._core import containers, private
from devstreams._core.arguments import describe
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.holds import Hold
from devstreams._core.monitor import monitor
from devstreams._core.observer import observers
from devstreams._core.sentries import Sentry, guard, sentry_of
from devstreams._core.stream import Stream, StreamLike, as_stream

#: With its storage, since `tensor.data = ...` frees one although the tensor is held.
Held: TypeAlias = tuple[torch.Tensor, torch.UntypedStorage]

# Beside a transfer this large a sweep is free, and it keeps the pinned pool from growing.
_SWEEP_BYTES = 1 << 20

# A byte on each device, for `_announce` to copy into.
_scratch: dict[torch.device, torch.Tensor] = {}


class Claim(Hold):
    """A hold on tensors, which passes to the stream that waits for their work.

    While a branch's function runs, its claim has no event, and the serial 0.
    """

    __slots__ = ()

    def pass_to(self, stream: Stream) -> None:
        objects: list[Held] = self.objects or []
        protect(stream, [tensor for tensor, _ in objects], storages=[each for _, each in objects])


def protect(
    stream: Stream,
    tensors: Sequence[torch.Tensor],
    done: Event | None = None,
    *,
    until_waited: bool = False,
    storages: Sequence[torch.UntypedStorage] | None = None,
) -> None:
    """Keeps the memory of dense `tensors` from being reused until the work now on `stream` is done.

    `done` is an event after that work, if the caller has one. `until_waited` says that the
    tensors probably belong to another stream, which will wait for the work. `storages` are those
    that the tensors had when the work was queued.
    """
    key = stream._key
    claimed: list[Held] = []
    unguarded: list[torch.UntypedStorage] = []
    for position, tensor in enumerate(tensors):
        storage = tensor.untyped_storage() if storages is None else storages[position]
        sentry = sentry_of(storage)
        if key in sentry.guarded:
            continue
        if sentry.holds and sentry.has_running_branch(stream):
            continue  # It ends after this work.
        if tensor.is_cpu:
            if sentry.pinned and key not in sentry.announced:
                _announce(stream, storage, sentry)
            unguarded.append(storage)
        elif until_waited:
            claimed.append((tensor, storage))
        elif not guard(stream, storage, sentry, tensor):
            unguarded.append(storage)
    if (claimed or unguarded) and not (stream._backend.is_host and stream._idle()):
        _hold(stream._shared, done or stream._mark(), claimed, unguarded)
    for observer in observers:
        observer.protected(stream, storages or [tensor.untyped_storage() for tensor in tensors])


def _hold(
    stream: Stream, done: Event, claimed: list[Held], unguarded: list[torch.UntypedStorage]
) -> None:
    if done._captured:  # The owner of the graph keeps what the allocator cannot.
        for tensor, storage in claimed:
            guard(stream, storage, sentry_of(storage), tensor)
        return
    key, sweep = stream._key, False
    if unguarded:
        hold = Hold(done, done._serial, unguarded)
        for storage in unguarded:
            holds = storage.resize_.holds  # type: ignore[attr-defined]
            # Slices of one large buffer come often, and a sweep would free nothing of it.
            sweep = sweep or (key not in holds and storage.nbytes() >= _SWEEP_BYTES)
            holds[key] = stream, hold
        done._duties.append(hold)
        monitor.hold(stream._until_done, hold, sweep)
    if claimed:
        claim = Claim(done, done._serial, claimed)
        for _, storage in claimed:
            holds = storage.resize_.holds  # type: ignore[attr-defined]
            sweep = sweep or (key not in holds and storage.nbytes() >= _SWEEP_BYTES)
            holds[key] = stream, claim
        done._duties.append(claim)
        monitor.hold(stream._until_waited, claim, sweep)


def _announce(stream: Stream, storage: torch.UntypedStorage, sentry: Sentry) -> None:
    """Tells torch's allocator of pinned memory that `stream` uses this storage, once.

    `Tensor.resize_` and `share_memory_` free the memory although the storage is held, and only the
    allocator can keep it then. Nothing but a `copy_` tells it, so one byte is copied.
    """
    backend = stream._backend
    if backend.is_host or stream._capturing():
        return
    with private.no_dispatch(), private.inference_mode(True), backend.selected(stream._key):
        if stream.device not in _scratch:
            _scratch[stream.device] = torch.empty(1, dtype=torch.uint8, device=stream.device)
        byte = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, 0, (1,), (1,))
        _scratch[stream.device].copy_(byte, non_blocking=True)
    sentry.announced += (stream._key,)


def lend(owner: Stream, storages: Sequence[torch.UntypedStorage], user: Stream) -> None:
    """Makes memory that is safe to use and to drop on `owner` so on `user` too.

    When it is freed, `owner` waits for `user`. A guard would be as safe, but would keep the memory
    from reuse until the device had caught up with the host.
    """
    backend = owner._backend
    loan = owner, user = owner._shared, user._shared
    if owner is user:
        return
    captured = owner._capturing() or user._capturing()
    for storage in storages:
        sentry = sentry_of(storage)
        if user._key in sentry.guarded or storage.device.type != backend.device_type:
            continue
        if captured:  # It may be freed after the capture, when nothing can wait for that work.
            guard(user, storage, sentry)
        elif loan not in sentry.loans:
            sentry.loans += (loan,)
            if not backend.is_host and storage.device == owner.device and backend.owns(storage):
                sentry.guarded.add(user._key)


def hold(stream: Stream, objects: object, done: Event) -> None:
    """Keeps any objects alive until `done`, which was recorded on `stream` outside a capture."""
    kept = Hold(done, done._serial, objects)
    done._duties.append(kept)
    monitor.hold(stream._until_done, kept, False)


@eager
def record_stream(tensors: object, stream: StreamLike) -> None:
    """`Tensor.record_stream` for the tensors in any containers or objects, on every backend.

    After it, the tensors may be dropped while `stream` still uses them. Call it once that work is
    queued: host memory and imported storages are kept only for the work queued so far. It is for
    your own `with stream:` code, since calls that take `stream=` do this themselves.
    """
    target = stream if isinstance(stream, Stream) else as_stream(stream)
    if not isinstance(tensors, torch.Tensor) and isinstance(tensors, Iterator):
        tensors = list(tensors)
    found = containers.memory_in(tensors, attributes=True)
    known = found or isinstance(tensors, torch.Tensor | torch.nn.Module | None)
    if not known and containers.opened(tensors) is None:
        raise TypeError(f"tensors must be a tensor or a container, not {describe(tensors)}")
    for tensor in found:
        if tensor.device.type not in ("cpu", target.device.type):
            raise ValueError(f"a tensor is on {tensor.device}, but the stream is {target!r}")
    protect(target, found)
