"""How the host waits: by polling, because a driver's own wait has no timeout and ignores Ctrl-C."""

from __future__ import annotations

import ctypes
import itertools
import math
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from devstreams._core.arguments import seconds
from devstreams._core.errors import DevStreamsError

T = TypeVar("T")

# The shortest sleep takes about 100 microseconds, which is under 1% of a wait this long.
_SPIN_SECONDS = 0.015
_SLEEP_FRACTION = 0.002
_LONGEST_SLEEP = 0.01
# Waking this seldom takes a few percent of a core.
_BLOCKING_SLEEP = 2e-4
# A thread gets this long to start on a busy host, even if the timeout is shorter.
_STARTING_SECONDS = 0.1

# Through ctypes, which releases the GIL. `os.sched_yield` keeps it before Python 3.13.
_let_others_run = ctypes.CDLL(None).sched_yield


def timed_out(stream: object, timeout: float) -> TimeoutError:
    return TimeoutError(f"the work on {stream!r} was not done after {timeout:g} s")


def poll(done: Callable[[], bool], timeout: float, *, spin: bool = True) -> bool:
    """Whether `done()` became true within `timeout` seconds."""
    start = time.perf_counter()
    while not done():
        elapsed = time.perf_counter() - start
        if elapsed >= timeout:
            return False
        if spin and elapsed < _SPIN_SECONDS:
            _let_others_run()
        else:
            pause = max(elapsed * _SLEEP_FRACTION, 0 if spin else _BLOCKING_SLEEP)
            time.sleep(min(pause, _LONGEST_SLEEP, timeout - elapsed))
    return True


def aside(call: Callable[[float], T], stream: Any, timeout: float) -> tuple[T, float]:
    """The result of `call(timeout)`, and the time that is left, or `TimeoutError`.

    A driver's call on `stream` blocks while its launch queue is full, so a new thread makes it.
    """
    start = time.perf_counter()
    result: Future[T] = Future()

    def run() -> None:
        try:
            stream._backend.exchange_device(stream.device_index)
            result.set_result(call(timeout))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="devstreams-aside", daemon=True).start()
    if not wait([result], min(max(timeout, _STARTING_SECONDS), threading.TIMEOUT_MAX)).done:
        raise timed_out(stream, timeout)
    return result.result(), max(0.0, start + timeout - time.perf_counter())


def check_host_wait(stream: Any, timeout: float | None, captured: bool) -> float:
    """What comes before a call blocks its thread. Returns the timeout as a number."""
    limit = math.inf if timeout is None else seconds("timeout", timeout)
    refuse_in_capture(stream, captured)
    if mode := stream._backend.sync_debug_mode():
        # Torch's own words, which users' warning filters match.
        message = f"called a synchronizing {stream.device.type.upper()} operation"
        if mode > 1:
            raise DevStreamsError(message)
        warnings.warn(message, stacklevel=_users_level())
    return limit


def _users_level() -> int:
    """The `stacklevel`, for this function's caller, of the first frame outside the package."""
    frames = traceback.walk_stack(sys._getframe(1))
    ours = (frame.f_globals.get("__name__", "").startswith("devstreams.") for frame, _ in frames)
    return 1 + sum(itertools.takewhile(bool, ours))


def refuse_in_capture(stream: Any, captured: bool) -> None:
    """Refuses any kind of wait for the host that would break a graph capture, or never end."""
    if captured or stream._backend.current(stream.device_index)._capturing():
        raise DevStreamsError(
            f"the host cannot wait for {stream!r} in a graph capture, where nothing runs until the "
            "graph is replayed"
        )
