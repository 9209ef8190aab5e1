"""The thread behind a CPU stream, which runs its tasks in order."""

from __future__ import annotations

import atexit
import collections
import itertools
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable

from devstreams import DevStreamsError
from devstreams.backends.base import Bell, Daemon, in_finalizer

Task = Callable[[], object]

_IDLE_SECONDS = 5
_PREFIX = "devstreams-cpu-"

_log = logging.getLogger("devstreams")
_numbers = itertools.count()
_workers: list[Worker] = []
_exiting = threading.Event()


class Point:
    """A place in a worker's queue. It carries the first failure before it that nobody has seen."""

    __slots__ = ("_gate", "done", "failure", "time", "worker")

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.done = False
        self.failure: BaseException | None = None
        self.time = 0.0
        self._gate = threading.Lock()
        self._gate.acquire()

    def __call__(self) -> None:
        """The worker has got here."""
        self.failure = self.worker.failure
        self.time = time.perf_counter()
        self.done = True
        self._gate.release()

    def wait(self, timeout: float = float("inf")) -> bool:
        # In steps, so that a waiter whom Ctrl-C stops between the two calls cannot strand another.
        deadline = time.perf_counter() + timeout
        while not self.done and (left := deadline - time.perf_counter()) > 0:
            if self._gate.acquire(timeout=min(left, 0.05)):
                self._gate.release()
        return self.done

    def raise_failure(self) -> None:
        if (failure := self.failure) is not None:
            if self.worker.failure is failure:
                self.worker.failure = None
            raise DevStreamsError(f"queued work failed on the cpu backend: {failure}") from failure


class _Follow:
    """Holds a worker until a point of any worker is reached, and takes on its failure."""

    def __init__(self, worker: Worker, point: Point) -> None:
        self.worker, self.point = worker, point

    def __call__(self) -> None:
        self.point.wait()
        self.worker.failure = self.worker.failure or self.point.failure


class _Stall:
    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, threading.TIMEOUT_MAX)

    def __call__(self) -> None:
        _exiting.wait(self.seconds)


class Worker:
    """Its thread runs while there is work. Queueing takes no lock, so `__del__` may do it."""

    def __init__(self, number: int) -> None:
        self.name = f"{_PREFIX}{number}"
        self.failure: BaseException | None = None
        self._begin()
        _workers.append(self)

    def _begin(self) -> None:
        # The running task and those behind it, numbered across all workers.
        self._tasks: collections.deque[tuple[int, Task]] = collections.deque()
        self._bell = Bell()
        self._thread = Daemon(self.name, self._run)

    def idle(self) -> bool:
        return not self._tasks

    def submit(self, task: Task) -> None:
        if _exiting.is_set() and not _on_a_worker():
            self._thread.join()
            self._attempt(task)
            return
        entry = next(_numbers), task
        self._tasks.append(entry)
        self._bell.ring()
        try:
            self._thread.start()
        except RuntimeError:  # The call fails, so its work must not run later.
            self._tasks.remove(entry)
            raise

    def point(self) -> Point:
        """The place after the tasks queued so far."""
        point = Point(self)
        if self._tasks:
            self.submit(point)
        else:
            point()
        return point

    def follow(self, point: Point) -> None:
        self.submit(_Follow(self, point))

    def stall(self, seconds: float) -> None:
        self.submit(_Stall(seconds))

    def drain(self) -> None:
        """Waits for the tasks queued so far, and raises their first failure."""
        if (self._tasks or self.failure is not None) and not _on_a_worker():
            point = self.point()
            point.wait()
            if not in_finalizer():  # Otherwise the failure stays for the next wait.
                point.raise_failure()

    def log_failure(self) -> None:
        """Reports a failure that no wait will see, and forgets it."""
        failure, self.failure = self.failure, None
        if failure is not None:
            _log.error("work failed on %s, and nobody waited for it", self.name, exc_info=failure)

    def _run(self) -> None:
        while True:
            while self._tasks:
                self._run_first()
            if not self._bell.wait(0 if _exiting.is_set() else _IDLE_SECONDS):
                self._thread.resign()
                # A task that came meanwhile may have found this thread still there.
                if not (self._tasks and self._thread.claim()):
                    return

    def _run_first(self) -> None:
        task = self._tasks[0][1]
        if isinstance(task, Point):  # Whoever it wakes must find the worker idle.
            self._tasks.popleft()
            task()
        else:
            self._attempt(task)
            self._tasks.popleft()

    def _attempt(self, task: Task) -> None:
        try:
            task()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # Its frames hold the task's tensors.
            self.failure = self.failure or error


def _on_a_worker() -> bool:
    """A garbage collection can join a dropped branch there, and must wait for no worker."""
    return threading.current_thread().name.startswith(_PREFIX)


@atexit.register
def _finish_all() -> None:
    """Cuts stalls short and finishes the rest: a thread inside torch at exit aborts the process."""
    _exiting.set()
    for worker in _workers:
        worker._bell.ring()
    for worker in _workers:
        worker._thread.join()
        worker.log_failure()


def _restart_in_child() -> None:
    """The threads are gone. Running their work again would write shared memory twice."""
    global _exiting
    _exiting = threading.Event()
    pending = [(*entry, worker) for worker in _workers for entry in worker._tasks]
    for worker in _workers:
        worker._begin()
    for _, task, worker in sorted(pending, key=lambda entry: entry[0]):
        if isinstance(task, Point):
            task()
        elif isinstance(task, _Follow):
            worker.failure = worker.failure or task.point.failure
        elif not isinstance(task, _Stall):
            worker.failure = DevStreamsError("it was still queued when this process was forked")


os.register_at_fork(after_in_child=_restart_in_child)
