"""Switches the checker on and off. All `check_races` statements that are open share one."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.observer import observers
from devstreams._races.capture.observer import CallObserver
from devstreams._races.capture.operators import OperatorMode
from devstreams._races.capture.python_calls import MONITORING, CallWatch
from devstreams._races.model.backward import in_backward
from devstreams._races.model.checker import Checker
from devstreams._races.model.lanes import Lanes

_lock = threading.RLock()
_session: Session | None = None


class Session:
    def __init__(self) -> None:
        self.checks = 0
        self.closed = False
        self._calls = CallWatch()
        self._lanes = Lanes(self._calls.function)
        self.thread = self._lanes.thread
        self.checker = Checker(self._lanes)
        self._mode = OperatorMode(self.checker, self._calls)
        self._observer = CallObserver(self.checker, self._calls)
        self._calls.start()
        # First, so that no other observer has heard of a call that a `RaceError` stops.
        observers.insert(0, self._observer)
        self._thread_hook = threading.getprofile()
        threading.setprofile(self._adopt)

    def close(self) -> None:
        self.closed = True
        self._mode.checker = None
        threading.setprofile(self._thread_hook)
        observers.remove(self._observer)
        self._calls.stop()
        self._lanes.close()

    def attach(self) -> None:
        """Starts checking this thread's operators."""
        if MONITORING is None:
            self.thread.profile = self._calls.profile
            sys.setprofile(self.thread.profile)
        self.thread.checked = True
        self._mode.push_here()

    def detach(self) -> None:
        self._mode.pop_here()
        self.thread.checked = False
        if self.thread.profile is not None:
            self.thread.profile = None
            sys.setprofile(None)

    @eager
    def _adopt(self, root: FrameType, event: str, argument: object) -> None:
        """A new thread's first profile event, as its `run` begins. Torch's modes are per thread."""
        sys.setprofile(None)
        if self.closed or threading.current_thread().name.startswith("devstreams-"):
            return
        self.attach()
        root_id = id(root)

        @eager
        def until_the_end(frame: FrameType, event: str, argument: Any) -> None:
            # A mode that is still there when a thread dies is freed without the GIL's protection.
            if self.closed or (event == "return" and id(frame) == root_id):
                if not in_backward() and self._mode.pop_here():
                    self.detach()
                    sys.setprofile(None)
            elif MONITORING is None:
                self._calls.profile(frame, event, argument)

        if MONITORING is None:
            self.thread.profile = until_the_end
        sys.setprofile(until_the_end)


@contextlib.contextmanager
def checking() -> Iterator[None]:
    global _session
    with _lock:
        attached = _session is not None and _session.thread.checked
        if MONITORING is None and not attached and sys.getprofile() is not None:
            raise DevStreamsError(
                "before Python 3.12, check_races cannot run under a profiler: both need "
                "sys.setprofile"
            )
        session = _session = _session or Session()
        session.checks += 1
    if not attached:
        session.attach()
        session.thread.for_checks = True
    session.thread.checks += 1
    try:
        yield
    finally:
        session.thread.checks -= 1
        # By the last check to end, which among asyncio tasks need not be the first that began.
        if session.thread.for_checks and not session.thread.checks:
            session.thread.for_checks = False
            session.detach()
        with _lock:
            session.checks -= 1
            if not session.checks and not session.closed:
                session.close()
                _session = None
            race, session.checker.deferred = session.checker.deferred, None
    if race is not None:
        raise race


def _stop_in_child() -> None:
    """A forked child, such as a data loader's worker, may have inherited a lock that is held."""
    global _lock, _session
    _lock = threading.RLock()
    if _session is not None:
        _session.detach()
        _session.close()
        _session = None


os.register_at_fork(after_in_child=_stop_in_child)
