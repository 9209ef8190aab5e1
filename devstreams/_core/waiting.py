"""How the host waits: by polling, because a driver's own wait has no timeout and ignores Ctrl-C."""

from __future__ import annotations

import ctypes
import math
import threading
import time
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
# A thread gets this long to start on a busy host, even if the timeout is shorter.
_STARTING_SECONDS = 0.1

# Through ctypes, which releases the GIL. `os.sched_yield` keeps it before Python 3.13.
_let_others_run = ctypes.CDLL(None).sched_yield


def timed_out(stream: object, timeout: float) -> TimeoutError:
    return TimeoutError(f"the work on {stream!r} was not done after {timeout:g} s")


def poll(done: Callable[[], bool], timeout: float) -> bool:
    """Whether `done()` became true within `timeout` seconds."""
    start = time.perf_counter()
    while not done():
        elapsed = time.perf_counter() - start
        if elapsed >= timeout:
            return False
        if elapsed < _SPIN_SECONDS:
            _let_others_run()
        else:
            time.sleep(min(elapsed * _SLEEP_FRACTION, _LONGEST_SLEEP, timeout - elapsed))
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
    """Refuses a wait that would break a graph capture, and returns the timeout as a number."""
    limit = math.inf if timeout is None else seconds("timeout", timeout)
    current = stream._backend.current(stream.device_index)
    if captured or current._capturing():
        raise DevStreamsError(
            f"the host cannot wait for {stream!r} in a graph capture, where nothing runs until the "
            "graph is replayed"
        )
    return limit
