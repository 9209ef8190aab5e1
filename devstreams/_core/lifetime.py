"""Memory outlives the work, and no longer.

Device memory is *held* by a reference until another stream waits for the work, and then *guarded*
for that stream. The guard does nothing on the stream that made the allocation, so there a dropped
tensor is reusable at once. Memory that the allocator cannot guard is held until the work is done.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from devstreams._core import containers, private
from devstreams._core.arguments import describe
from devstreams._core.containers import Memory
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.holds import Hold, Holds
from devstreams._core.monitor import monitor
from devstreams._core.observer import observers
from devstreams._core.sentries import Sentry, guard, is_guardable, sentry_of
from devstreams._core.stream import Stream, StreamLike, as_stream

# Beside a transfer this large a sweep is free, and it keeps the pinned pool from growing.
_SWEEP_BYTES = 1 << 20
_CLAIMED_SHARE = 1 / 32
#: A stream always keeps this many of its latest claims for another stream's wait.
UNWAITED = 2

# A byte on each device, for `announce` to copy into.
_scratch: dict[torch.device, torch.Tensor] = {}


class Claim(Hold):
    """A hold on `Memory`, which passes to the stream that waits for its work."""

    __slots__ = ()

    def pass_to(self, stream: Stream) -> None:
        if memory := self.objects:
            protect(stream, memory)


def protect(
    stream: Stream, memory: Memory, done: Event | None = None, until_waited: bool = False
) -> None:
    """Keeps `memory` from being reused until the work now on `stream` is done.

    `done` is an event after that work, if the caller has one. `until_waited` says that the memory
    probably belongs to another stream, which will wait for the work.
    """
    key, claimed, unguarded = stream._key, {}, []
    for storage, tensor in memory.items():
        sentry = sentry_of(storage)
        if key in sentry.guarded:
            continue
        if sentry.pinned and key not in sentry.announced:
            announce(stream, storage, sentry)
        if sentry.branches and sentry.has_running_branch(stream):
            continue  # It ends after this work.
        if sentry.on_host:
            unguarded.append(storage)
        elif until_waited:
            claimed[storage] = tensor
        elif not guard(stream, storage, sentry, tensor):
            unguarded.append(storage)
    if unguarded and stream._backend.is_host and stream._idle():
        unguarded = []
    # The owner of a graph keeps what the allocator cannot. Nothing is recorded for that, since CANN
    # refuses a capture in which a side stream has anything after its join.
    if (unguarded or claimed) and (done._captured if done else stream._capturing()):
        protect(stream, claimed, done)
    elif unguarded or claimed:
        done = done or stream._mark()
        if unguarded:
            _hold(stream._shared, stream._until_done, Hold(done, done._serial, unguarded), done)
        if claimed:
            _claim(stream._shared, Claim(done, done._serial, claimed), done)
    for observer in observers:
        observer.protected(stream, memory)


def _claim(stream: Stream, claim: Claim, done: Event) -> None:
    """An allocator that runs out waits for guarded memory, but not for what we hold.

    So past a share of the device's memory, the oldest claims become guards.
    """
    claims, key = stream._until_waited, stream._key
    for storage in claim.objects:
        _, latest = storage.resize_.holds.get(key, (None, None))
        if latest is None or latest.objects is None:
            claims.bytes_so_far += storage.nbytes()
    claim.bytes_so_far = claims.bytes_so_far
    _hold(stream, claims, claim, done)
    most = None
    with contextlib.suppress(IndexError):  # Another thread is releasing them.
        while (held := claims.bytes_so_far - claims[0].bytes_so_far) > _SWEEP_BYTES:
            most = most or stream._backend.memory_limit(stream.device_index) * _CLAIMED_SHARE
            if held <= most or len(claims) <= UNWAITED:
                break
            claims.release(claims[0].serial, stream)


def _hold(stream: Stream, holds: Holds, hold: Hold, done: Event) -> None:
    key, sweep = stream._key, False
    for storage in hold.objects:
        latest = storage.resize_.holds
        # Slices of one large buffer come often, and a sweep would free nothing of it.
        sweep = sweep or (key not in latest and storage.nbytes() >= _SWEEP_BYTES)
        latest[key] = stream, hold
    done._duties.append(hold)
    monitor.hold(holds, hold, sweep)


def announce(stream: Stream, storage: torch.UntypedStorage, sentry: Sentry) -> None:
    """Tells torch's allocator of pinned memory that `stream` uses this storage, once.

    `Tensor.resize_` and `share_memory_` free the memory although the storage is held, and only the
    allocator can keep it then. Nothing but a `copy_` tells it, so one byte is copied.
    """
    backend = stream._backend
    if backend.is_host or stream._capturing():
        return
    with private.no_dispatch(), private.inference_mode(True), backend.selected(stream._key):
        if stream.device not in _scratch:
            try:
                _scratch[stream.device] = torch.empty(1, dtype=torch.uint8, device=stream.device)
            except torch.OutOfMemoryError:
                return stream._drain()
        byte = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, 0, (1,), (1,))
        _scratch[stream.device].copy_(byte, non_blocking=True)
    sentry.announced += (stream._key,)


def lend(owner: Stream, storages: Iterable[torch.UntypedStorage], user: Stream) -> None:
    """Makes memory that is safe to use and to drop on `owner` so on `user` too.

    When it is freed, `owner` waits for `user`. A guard would be as safe, but would keep the memory
    from reuse until the device had caught up with the host.
    """
    loan = owner, user = owner._shared, user._shared
    if owner is user:
        return
    captured = owner._capturing() or user._capturing()
    for storage in storages:
        sentry = sentry_of(storage)
        if user._key in sentry.guarded or sentry.on_host != owner._backend.is_host:
            continue
        if captured:  # It may be freed after the capture, when nothing can wait for that work.
            guard(user, storage, sentry)
        elif loan not in sentry.loans:
            sentry.loans += (loan,)
            if is_guardable(owner, storage, sentry):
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
    for tensor in found.values():
        if tensor.device.type not in ("cpu", target.device.type):
            raise ValueError(f"a tensor is on {tensor.device}, but the stream is {target!r}")
    protect(target, found)
