"""Streams and events on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

from devstreams import DevStreamsError, Event, Stream
from devstreams.backends.cpu.worker import Point, Worker

if TYPE_CHECKING:
    from devstreams.backends.cpu.backend import CpuBackend


class CpuEvent(Event):
    """An event of the CPU backend: a point in a worker's queue."""

    __module__ = "devstreams.backends.cpu"

    _point: Point

    def _done(self) -> bool:
        return self._point.done

    def _done_within(self, timeout: float) -> bool:
        return self._point.wait(timeout)

    def _raise_failure(self) -> None:
        self._point.raise_failure()

    def _record_twin(self, stream: CpuStream) -> None:
        stream._record(self._twin)

    def _between(self, start: Any, end: Any) -> float:
        return float(end._point.time - start._point.time) * 1e3


class CpuStream(Stream):
    """A queue whose worker thread runs our copies, kernels and waits in order.

    Torch's operators run on the calling thread. So that they see the results of earlier work, a
    stream is drained when it becomes current, and when work is queued on it while it is current.
    """

    __module__ = "devstreams.backends.cpu"

    backend_name = "cpu"
    _backend: CpuBackend  # type: ignore[assignment]
    _worker: Worker

    def _prepare(self) -> None:
        shared = self._shared
        self._worker = Worker(self._native) if shared is self else shared._worker

    def _read_handle(self) -> int:
        return self.stream_id

    def _reset(self) -> None:
        worker = self._worker
        if worker.idle():
            worker.log_failure()
        else:
            worker.submit(worker.log_failure)

    def _idle(self) -> bool:
        return self._worker.idle()

    def _raise_failure(self) -> None:
        if self._worker.failure is not None:
            self._worker.drain()

    def _capturing(self) -> bool:
        return False

    def _run(self, work: Callable[[], object], storages: Collection[torch.UntypedStorage]) -> None:
        """Queued work fails without running if the memory of `storages` has been freed."""
        if self._backend.is_current(self):
            self._worker.drain()
            work()
            return
        sizes = [storage.nbytes() for storage in storages]

        def checked() -> None:
            if any(each.nbytes() < size for each, size in zip(storages, sizes, strict=True)):
                raise DevStreamsError("a tensor's storage was resized while the work was queued")
            work()

        self._worker.submit(checked)
        self._drain_if_current()  # Another thread may have selected the stream meanwhile.

    def _drain_if_current(self) -> None:
        if self._backend.is_current(self):
            self._worker.drain()

    def _record(self, event: Any) -> None:
        event._point = self._worker.point()

    def _record_foreign(self, event: torch.Event) -> None:
        raise TypeError(
            "torch's events cannot be recorded on the cpu backend: use devstreams.Event"
        )

    def _wait(self, event: Any) -> None:
        self._wait_for_point(event._point)

    def _follow(self, other: CpuStream) -> None:
        self._wait_for_point(other._worker.point())

    def _wait_for_point(self, point: Point) -> None:
        if not point.done or point.failure is not None:
            self._worker.follow(point)
            self._drain_if_current()

    def _stall(self, seconds: float) -> None:
        self._worker.stall(seconds)
        self._drain_if_current()
