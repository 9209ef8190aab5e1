"""How the host waits: by polling, because a driver's own wait has no timeout and ignores Ctrl-C."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

# The shortest sleep takes about 100 microseconds, which is under 1% of a wait this long.
_SPIN_SECONDS = 0.015
_SLEEP_FRACTION = 0.002
_LONGEST_SLEEP = 0.01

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
