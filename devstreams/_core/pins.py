"""Host memory that we have registered with a driver, from then until it is safe to let go.

Torch's `copy_` protects only its own allocator's memory, and nothing tells us of such a copy. So a
pinned storage is kept here, and a thread looks for those that nothing else refers to. It releases
one once every stream has passed that moment, and no stream captures a graph.
"""

from __future__ import annotations

import atexit
import bisect
import contextlib
import functools
import itertools
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.multiprocessing import reductions

from devstreams._core import pages, private
from devstreams._core.daemon import Bell, Daemon
from devstreams._core.device import DeviceGuard
from devstreams._core.errors import DriverError
from devstreams._core.event import Event
from devstreams._core.holds import is_over, move_to_device_of
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream
from devstreams._core.waiting import refuse_in_capture
from devstreams.backends.base import Backend

# Between the thread's looks. Each takes the GIL for about a microsecond a pin, so when there are
# thousands, only our own buffers are looked at every time.
_PAUSE, _PAUSE_PER_PIN = 0.2, 1e-4
_RELEASES_PER_CHECK = 16
# From 5.12, Linux gives a child its own copy of pinned pages. Before, the writer got the copy.
_FORK_KEEPS_PINS = pages.LINUX >= (5, 12)


class Pin:
    """One registration, and the storages that lie in it."""

    def __init__(self, backend: Backend, index: int, storage: torch.UntypedStorage) -> None:
        self.backend, self.index, self.span = backend, index, _span_of(storage)
        self.storages = [storage]
        self._others: set[int] = set()
        self.is_private = not storage.is_shared()
        #: Its memory, if that is a buffer of ours.
        self.pages: pages.Pages | None = None
        #: The end of all work, on every stream, since it was found to be dropped.
        self.marks: list[Event] | None = None

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return storage is self.storages[0] or id(storage) in self._others

    def adopt(self, storage: torch.UntypedStorage) -> None:
        if not self.holds(storage):
            self.storages.append(storage)
            self._others.add(id(storage))
        self.marks = None

    def is_dropped(self) -> bool:
        """Forgets the storages that have gone. The first may own the memory, so it stays."""
        storages, used = self.storages, []
        for position in range(len(storages)):
            # Beside this list and the call. A storage's tensors count as one more reference.
            if sys.getrefcount(storages[position]) > 2:
                used.append(position)
        storages[1:] = [storages[position] for position in used if position]
        self._others = {*map(id, storages[1:])}
        # A buffer of ours is left behind by `share_memory_`.
        return not any(each.data_ptr() in self.span for each in storages[0 not in used :])

    def register(self) -> bool:
        with DeviceGuard(self.backend, self.index), self.backend.polling():
            done = self.backend.register(self.span.start, len(self.span))
        if done:  # A driver may hide these pages from a child, and with them their other contents.
            pages.advise(self.span, mmap.MADV_DOFORK)
        return done

    def unregister(self) -> None:
        for storage in self.storages:
            sentry = sentry_of(storage)
            sentry.pinned, sentry.mapped = False, 0
        with DeviceGuard(self.backend, self.index), self.backend.polling():
            self.backend.unregister(self.span.start)


def _span_of(storage: torch.UntypedStorage) -> range:
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _streams(backend: Backend[Stream]) -> list[Stream]:
    """All that may have work. A borrowed handle whose owner we do not keep may be gone."""
    for index in filter(backend.has_opened_device, backend.devices):
        for key in backend.own_keys(index):
            backend.stream_for(key)
    return [each for each in [*backend.streams.values()] if not isinstance(each._lender, int)]


def _capturing(backend: Backend[Stream]) -> Stream | None:
    return next((stream for stream in _streams(backend) if stream._capturing()), None)


def _mark_all(backend: Backend[Stream]) -> list[Event] | None:
    """None during a capture. A wait for the whole device would break one that had just begun."""
    if _capturing(backend):
        return None
    with backend.polling():
        marks = [stream._mark() for stream in _streams(backend)]
    return None if any(mark._captured for mark in marks) else marks


def _have_passed(pin: Pin) -> bool:
    with pin.backend.polling():
        return pin.marks is not None and all(map(is_over, pin.marks))


def _wait_for_all(backend: Backend[Stream]) -> None:
    while (marks := _mark_all(backend)) is None:
        if stream := _capturing(backend):
            refuse_in_capture(stream, captured=True)
    for mark in marks:
        mark._block()


def _forbid_revival(dropped: list[Pin]) -> None:
    """Torch would hand out a shared storage that we keep, if a process sent its memory again."""
    refer: Any = reductions.StorageWeakRef
    gone = {refer(each) for pin in dropped for each in pin.storages}
    for key, reference in [*reductions.shared_cache.items()]:
        if reference in gone:
            reductions.shared_cache.pop(key, None)


class Pins:
    """No garbage collection comes here, so it can have a lock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pins: dict[int, Pin] = {}
        self._starts: list[int] = []
        self._buffers: list[Pin] = []
        self._stopped = False
        self._alarm, self._thread = Bell(), Daemon("devstreams-pins", self._run)

    def pin(self, backend: Backend, index: int, storages: Iterable[torch.UntypedStorage]) -> None:
        """Registers all that the backend can, or none if its driver fails."""
        with self._lock:
            added: list[Pin] = []
            try:
                # Of two that start together, the longer holds the other.
                for storage in sorted(storages, key=lambda s: (s.data_ptr(), -s.nbytes())):
                    if not self._joins(storage) and self._add(pin := Pin(backend, index, storage)):
                        added.append(pin)
            except BaseException:
                for pin in added:
                    self._remove(pin)
                raise
            for pin in added:
                self._fasten(pin, pin.storages[0])

    def buffer(self, backend: Backend, index: int, nbytes: int) -> torch.UntypedStorage | None:
        """Pinned memory of exactly this size, unless the backend cannot register any."""
        with self._lock:
            alike = [pin for pin in self._buffers if pin.backend is backend]
            self._note_dropped(alike)
            for pin in alike:
                if pin.pages and len(pin.span) == nbytes and _have_passed(pin):
                    pin.marks, pin.storages = None, [pin.pages.tensor().untyped_storage()]
                    return pin.storages[0]
            self._release(alike)  # So that the old and the new are not held together.
        fresh = pages.Pages(nbytes)
        storage = fresh.tensor().untyped_storage()
        pin = Pin(backend, index, storage)
        pin.pages, pin.is_private = fresh, False
        with self._lock:
            return storage if self._add(pin) else None

    def keep_for(self, storage: torch.UntypedStorage) -> None:
        """If `storage` lies in a registration of ours, that lasts as long as it does."""
        span = self.span_at(storage.data_ptr()) if self._pins else None
        if span and (pin := self._pins.get(span.start)) and not pin.holds(storage):
            with self._lock:  # Only now, since a release keeps it while the driver waits.
                if self._pins.get(pin.span.start) is pin:
                    pin.adopt(storage)

    def span_at(self, address: int) -> range | None:
        """The registration of ours that holds this byte."""
        pin = self._last_before(address + 1)
        return pin.span if pin and address in pin.span else None

    def _last_before(self, address: int) -> Pin | None:
        position = bisect.bisect_left(self._starts, address)
        return next(map(self._pins.get, self._starts[max(0, position - 1) : position]), None)

    def _joins(self, storage: torch.UntypedStorage) -> bool:
        """Whether one of our registrations holds it. One that holds only a part is an error."""
        span = _span_of(storage)
        while (pin := self._last_before(span.stop)) and span.start < pin.span.stop:
            if pin.span.start <= span.start and span.stop <= pin.span.stop:
                pin.adopt(storage)
                return True
            if not pin.is_dropped():
                raise ValueError("a storage overlaps one that is pinned: pin the larger one first")
            _wait_for_all(pin.backend)
            self._remove(pin)
        return False

    def _add(self, pin: Pin) -> bool:
        try:
            if not pin.register():
                return False
        except DriverError as error:
            raise DriverError(
                f"{len(pin.span)} bytes could not be pinned. The host may have too little free "
                "memory, or they may be read-only, a shared mapping of a file on a disk, or "
                f"partly pinned by another library ({error})",
                error.code,
            ) from None
        self._pins[pin.span.start] = pin
        bisect.insort(self._starts, pin.span.start)
        if pin.pages:
            self._buffers.append(pin)
        self._thread.start()
        return True

    def _remove(self, pin: Pin) -> None:
        try:
            pin.unregister()
        finally:
            del self._pins[pin.span.start]
            del self._starts[bisect.bisect_left(self._starts, pin.span.start)]
            if pin.pages:
                self._buffers.remove(pin)

    def _fasten(self, pin: Pin, storage: torch.UntypedStorage) -> None:
        """Torch must not free registered memory: the driver would take the next for pinned."""
        # There is no other way to make a storage unresizable.
        with private.no_dispatch(), private.no_subclasses():
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        for name in private.SHARING_METHODS if pin.is_private else ():
            vars(storage)[name] = functools.partial(self._share, weakref.ref(storage), name)

    def _share(self, reference: Any, name: str) -> object:
        """Stands in for a method that moves a storage to shared memory, and pins it there."""
        storage = reference()
        with self._lock:
            if pin := self._pins.get(storage.data_ptr()):
                _wait_for_all(pin.backend)
                self._remove(pin)
            for each in private.SHARING_METHODS:
                vars(storage).pop(each, None)
            try:
                return getattr(storage, name)()
            finally:
                if pin:
                    self.pin(pin.backend, pin.index, [storage])

    def _note_dropped(self, pins: list[Pin]) -> None:
        dropped = [pin for pin in pins if pin.marks is None and pin.is_dropped()]
        if dropped:
            _forbid_revival(dropped)
        marks = {backend: _mark_all(backend) for backend in {pin.backend for pin in dropped}}
        for pin in dropped:
            pin.marks = marks[pin.backend]

    def _release(self, pins: list[Pin]) -> None:
        passed: dict[int, bool] = {}
        for count, pin in enumerate(pin for pin in pins if pin.marks and not self._stopped):
            if count % _RELEASES_PER_CHECK == 0:  # A capture may have begun.
                passed.clear()
            if id(pin.marks) not in passed:
                passed[id(pin.marks)] = _have_passed(pin) and not _capturing(pin.backend)
            if not pin.is_dropped():
                pin.marks = None
            elif passed[id(pin.marks)]:
                self._remove(pin)

    def _run(self) -> None:
        last_full_look = 0.0
        while not self._stopped:
            self._alarm.wait(_PAUSE)
            with self._lock, contextlib.suppress(RuntimeError):  # The device has failed.
                if not self._pins:
                    return self._thread.resign()
                if full := time.monotonic() - last_full_look > len(self._pins) * _PAUSE_PER_PIN:
                    last_full_look = time.monotonic()
                self._look(self._pins.values() if full else self._buffers)
        return None

    def _look(self, pins: Collection[Pin]) -> None:
        """What is dropped now is released at the next look, so a loop can take it again."""
        for pin in itertools.islice(pins, 1):
            move_to_device_of(pin.backend.default(pin.index))
        self._release([*pins])
        self._note_dropped([*pins])

    def _stop(self) -> None:
        self._stopped = True
        self._alarm.ring()
        self._thread.join()

    def _renew_in_parent(self) -> None:
        with self._lock:
            shared_with_child = [pin for pin in self._pins.values() if pin.is_private]
            for backend in {pin.backend for pin in shared_with_child}:
                _wait_for_all(backend)
            for pin in shared_with_child:
                pin.unregister()
                pin.register()

    def _forget_in_child(self) -> None:
        inherited = vars(self).copy()  # Destroying an event needs the driver.
        Pins.__init__(self)
        self._inherited = inherited


pins = Pins()
atexit.register(pins._stop)
os.register_at_fork(after_in_child=pins._forget_in_child)
if not _FORK_KEEPS_PINS:
    os.register_at_fork(after_in_parent=pins._renew_in_parent)
