"""The half of `Event` that tells a callback or an asyncio task when the work is done."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Generator
from typing import Any

from typing_extensions import Self

from devstreams._core import scopes
from devstreams._core.arguments import describe
from devstreams._core.eager import eager
from devstreams._core.holds import is_over
from devstreams._core.monitor import Notice, monitor
from devstreams._core.observer import observers
from devstreams._core.waiting import refuse_in_capture
from devstreams.backends.base import EventPrimitives

_log = logging.getLogger("devstreams")


class Notifying(EventPrimitives):
    """It has enough of a future's methods for `asyncio.wait`, which takes no other awaitable."""

    __slots__ = ()

    _captured: bool
    _duties: list[Any]
    _serial: int
    _recorded_on: Callable[[], Any]
    _as_now: Callable[[], Any]
    _ended: Callable[[int], None]

    @eager
    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Calls `fn(event)` on our callback thread once the work is done, or has failed.

        Callbacks run one at a time, and may use streams. An exception that `fn` raises is logged
        to the `devstreams` logger.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {describe(fn)}")
        refuse_in_capture(self._recorded_on(), self._captured)
        report = functools.partial(self._report, fn)
        if getattr(fn, "__module__", None) == asyncio.wait.__module__:
            scopes.refuse_await()
            self._notify(_on_this_loop(report), fn)  # It is not safe on another thread.
        else:
            self._notify(functools.partial(monitor.call, report), fn)

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        """Withdraws `fn` where it still waits for the latest record, and says how many times."""
        notices = [duty for duty in self._duties if type(duty) is Notice and duty.fn == fn]
        return sum(map(self._withdraw, notices))

    @eager
    def done(self) -> bool:
        """`query`, but true where that would raise because the work has failed."""
        if self._captured:
            refuse_in_capture(self._stream, captured=True)
        if self._stream is None:
            return True
        serial = self._serial
        with self._backend.polling():
            if not is_over(self):
                return False
        self._ended(serial)
        return True

    def result(self) -> None:
        """Raises if the work has failed, or `asyncio.InvalidStateError` if it is not done."""
        if not self.query():
            raise asyncio.InvalidStateError(f"{self!r} is not done")

    def cancelled(self) -> bool:
        """False: queued work cannot be cancelled."""
        return False

    def exception(self) -> Exception | None:
        """What `query` raises, if the work has failed."""
        try:
            self.query()
        except (RuntimeError, IndexError) as failure:
            return failure
        return None

    def __await__(self) -> Generator[Any, None, None]:
        """Waits without blocking the asyncio loop. Cancelling stops the wait, not the work."""
        refuse_in_capture(self._recorded_on(), self._captured)
        scopes.refuse_await()
        if self.query():
            return
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        notice = self._notify(_on_this_loop(functools.partial(_resolve, future)))
        try:
            yield from future
        finally:
            self._withdraw(notice)
        self.query()  # It raises if the work failed.

    def _notify(self, action: Callable[[], object], fn: object = None) -> Notice:
        notice, duties = Notice(self._as_now(), action, fn), self._duties
        while self._is_open and duties and not duties[0].is_wanted:  # No record clears these.
            del duties[:1]
        duties.append(notice)
        monitor.notify(notice)
        return notice

    def _withdraw(self, notice: Notice) -> bool:
        with contextlib.suppress(ValueError):  # A later record has passed it to a stand-in.
            self._duties.remove(notice)
        return notice.withdraw() is not None

    def _report(self, fn: Callable[[Self], object]) -> None:
        for observer in observers:
            observer.reached(self)
        try:
            fn(self)
        except BaseException:  # Even SystemExit must not end the thread that others share.
            _log.exception("the callback %r of %r failed", fn, self)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.set_result(None)


def _on_this_loop(call: Callable[[], object]) -> Callable[[], None]:
    loop = asyncio.get_running_loop()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(call)

    return wake
