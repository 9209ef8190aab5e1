"""A background thread that is started on demand, from anywhere, and the bell that wakes it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable


class Bell:
    """Wakes one waiter. Ringing never blocks, so `__del__` may do it.

    `threading.Event` takes a lock to be set. Before Python 3.13, `SimpleQueue.get` waits for ever
    if its timeout runs out at the wrong moment.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        """Ends the current wait, or the next one."""
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just rung.
                self._silent.release()

    def wait(self, timeout: float | None) -> bool:
        """Whether it has rung since the last wait. The first wait always says so."""
        return self._silent.acquire(timeout=-1 if timeout is None else timeout)


class _DaemonThread(threading.Thread):
    owner: Daemon


class Daemon:
    """Runs `target` on at most one thread at a time.

    A new thread claims the job itself. So `start` needs no lock, and one that Ctrl-C cuts short
    leaves nothing behind to stop the next.
    """

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        self._name, self._target = name, target
        self._holder: dict[None, threading.Thread] = {}

    def start(self) -> None:
        """Starts a thread, unless one has the job."""
        if not self._holder:
            thread = _DaemonThread(target=self._run, name=self._name, daemon=True)
            thread.owner = self
            thread.start()

    def _run(self) -> None:
        if self.claim():
            self._target()

    def claim(self) -> bool:
        """Whether the calling thread has the job, which it takes if it is free."""
        me = threading.current_thread()
        return self._holder.setdefault(None, me) is me

    def resign(self) -> None:
        """Frees the job, so that the next `start` makes a new thread."""
        self._holder.clear()

    def join(self) -> None:
        """Waits until its threads have ended."""
        for thread in threading.enumerate():
            if isinstance(thread, _DaemonThread) and thread.owner is self and thread.is_alive():
                thread.join()
