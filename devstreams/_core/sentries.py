"""What we know of a storage that our work has used. It also steps in before the memory is freed.

Only a reference keeps memory out of the allocator's reach without delaying its reuse, but
`resize_(0)` frees the memory of a storage that is still referred to. So the `Sentry` of a storage
is that object's own `resize_` attribute, which hides the method of its class.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from devstreams._core import private, replays
from devstreams._core.containers import PLAIN
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.finalizers import finalize
from devstreams._core.holds import Hold
from devstreams._core.observer import observers
from devstreams._core.stream import Stream
from devstreams.backends.base import Key

_HOST = torch.device("cpu")
_resize = torch.UntypedStorage.resize_


class Sentry:
    __slots__ = (
        "_address",
        "_nbytes",
        "_storage",
        "announced",
        "branches",
        "device",
        "guarded",
        "holds",
        "loans",
        "mapped",
        "on_host",
        "pinned",
        "unjoined",
        "written",
    )

    #: How many times any sentry has seen its storage resized.
    resizes = 0

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        #: The latest hold on the storage of each stream, by its key, and of each `Standing`.
        self.holds: dict[object, tuple[Stream, Hold]] = {}
        #: Whether any of them was a branch's.
        self.branches = False
        self.device = storage.device
        self.on_host = self.device == _HOST
        #: Pairs of a stream that may reuse the memory, and one that it must first wait for.
        self.loans: tuple[tuple[Stream, Stream], ...] = ()
        #: The end of the branch that made the storage, until that has been joined.
        self.unjoined: Event | None = None
        self._forget_memory(storage)

    def has_running_branch(self, stream: Stream) -> bool:
        """Whether the function of a branch on `stream` has used the storage, and is not over."""
        _, latest = self.holds.get(stream._key, (None, None))
        return latest is not None and not latest.serial

    def wait_for_work(self) -> None:
        """The host waits for the work of ours that uses the storage, outside graph captures."""
        for stream, hold in list(self.holds.values()):
            if hold.objects is not None and not stream._capturing():
                wait_for(stream, hold)

    def _forget_memory(self, storage: torch.UntypedStorage) -> None:
        self._address, self._nbytes = storage.data_ptr(), storage.nbytes()
        #: The streams that the memory will not be reused before, whatever they are given later.
        self.guarded: set[Key] = set()
        #: The streams of which torch's allocator of pinned memory has been told.
        self.announced: tuple[Key, ...] = ()
        #: Whether all of it is known to be pinned, and whether a download of ours has filled it.
        self.pinned = self.written = False
        #: Its address, once it is known to be pinned and to have the same one in a kernel.
        self.mapped = 0

    @eager
    def __call__(self, nbytes: int) -> torch.UntypedStorage | None:
        """`resize_`, once the work that still uses the old memory is safe."""
        if (storage := self._storage()) is None:
            return None
        for stream, hold in list(self.holds.values()):
            if hold.objects is not None and not guard(stream, storage, sentry_of(storage)):
                wait_for(stream, hold)
            for observer in observers:
                observer.protected(stream, (storage,))
        self._repay()
        _resize(storage, nbytes)
        self._forget_memory(storage)
        Sentry.resizes += 1
        for observer in observers:
            observer.resized(storage)
        return storage

    @eager  # A tensor may be freed inside a compiled function.
    def __del__(self) -> None:
        if self.loans:
            self._repay()

    def _repay(self, finalize: Callable[..., None] = finalize) -> None:
        loans, self.loans = self.loans, ()
        for owner, user in reversed(loans):  # The latest owner may itself be an earlier user.
            finalize(functools.partial(_end_loan, owner, user))


def sentry_of(storage: torch.UntypedStorage) -> Sentry:
    sentry: Any = storage.resize_
    if type(sentry) is not Sentry:
        found: Sentry = storage.__dict__.setdefault("resize_", Sentry(storage))
        return found
    # `Tensor.resize_` and `share_memory_` give a storage other memory without telling us.
    if sentry._address != storage.data_ptr() or sentry._nbytes != storage.nbytes():
        sentry._forget_memory(storage)
    return sentry


def catch_up(stream: Stream, other: Stream) -> None:
    """`wait_stream`, for our own bookkeeping. A wait cannot cross the edge of a graph capture."""
    if not stream._backend.is_lost and stream._capturing() == other._capturing():
        stream.wait_stream(other)


def _end_loan(owner: Stream, user: Stream) -> None:
    """A loan is made outside a graph capture, so a wait inside one would order nothing of it."""
    if not owner._backend.is_lost and not owner._capturing():
        catch_up(owner, user)


def wait_for(stream: Stream, hold: Hold) -> None:
    """The host waits for the work of a hold, which has no event while its branch is running."""
    event = hold.event
    if not stream._backend.is_lost and not (event is None and stream._capturing()):
        (event or stream._mark())._done_within(float("inf"))


def guard(
    stream: Stream,
    storage: torch.UntypedStorage,
    sentry: Sentry,
    tensor: torch.Tensor | None = None,
) -> bool:
    """Has the allocator keep the memory from reuse until `stream` has caught up, if it can.

    It does nothing where `stream` made the allocation, and lasts until that is freed. The allocator
    knows nothing of host memory, nor of a storage that was imported or sent to another process.
    """
    if stream._key in sentry.guarded:
        return True
    if not is_guardable(stream, storage, sentry):
        return False
    if replays.will_overwrite(stream, (storage,)):
        return True  # A replay ignores guards, and its pool fails its own checks if it has any.
    if private.in_transform():  # `functionalize` refuses this, even for a tensor that is not its.
        with private.no_transforms():
            _record(stream, storage, tensor)
    else:
        _record(stream, storage, tensor)
    sentry.guarded.add(stream._key)
    return True


def is_guardable(stream: Stream, storage: torch.UntypedStorage, sentry: Sentry) -> bool:
    return not sentry.on_host and sentry.device == stream.device and stream._backend.owns(storage)


def _record(stream: Stream, storage: torch.UntypedStorage, tensor: torch.Tensor | None) -> None:
    # Of a lazy view torch would record a resolved copy, and use that after freeing it.
    if (
        tensor is None
        or type(tensor) not in PLAIN
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor.untyped_storage() is not storage
    ):
        tensor = torch.empty(0, dtype=torch.uint8, device=stream.device).set_(storage)
    stream._backend.record_stream(tensor, stream)
