"""Streams and events on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.event import Event
from devstreams._core.stream import Stream
from devstreams._core.waiting import timed_out
from devstreams.backends.base.stream import STREAM_SLOTS
from devstreams.backends.cpu.worker import Point, Worker

if TYPE_CHECKING:
    from devstreams.backends.cpu.backend import CpuBackend


class CpuEvent(Event):
    _point: Point

    def _done(self) -> bool:
        return self._point.done

    def _raise_failure(self) -> None:
        self._point.raise_failure()

    def _block(self, timeout: float) -> None:
        if not self._point.wait(timeout):
            raise timed_out(self._recorded_on(), timeout)

    def _new_clock(self, device: torch.device) -> torch.Event:
        return torch.Event.__new__(CpuEvent, device)

    def _until(self, end: Event) -> float:
        return float(end._clock._point.time - self._clock._point.time) * 1e3


class CpuStream(Stream):
    """A queue whose worker thread runs our copies, kernels and waits in order.

    Torch's operators run on the calling thread. So that they see the results of earlier work, a
    stream is drained when it becomes current, and when work is queued on it while it is current.
    """

    __slots__ = (*STREAM_SLOTS, "_worker")

    backend_name = "cpu"
    _backend: CpuBackend
    _worker: Worker

    @eager
    def query(self) -> bool:
        idle = super().query()
        if idle and self._worker.failure is not None:
            self._worker.drain()
        return idle

    def _submit(self, task: Callable[[], object], tensors: Sequence[torch.Tensor] = ()) -> None:
        """Queues `task`, which fails without running if the memory of `tensors` has been freed."""
        if self._backend.is_current(self):
            self._worker.drain()
            task()
            return
        storages = [tensor.untyped_storage() for tensor in tensors]
        extents = [(storage.data_ptr(), storage.nbytes()) for storage in storages]

        def checked() -> None:
            if extents != [(storage.data_ptr(), storage.nbytes()) for storage in storages]:
                raise DevStreamsError("a tensor's storage was resized while the work was queued")
            task()

        self._worker.submit(checked)
        self._drain_if_current()  # Another thread may have selected the stream meanwhile.

    def _drain_if_current(self) -> None:
        if self._backend.is_current(self):
            self._worker.drain()

    def _prepare(self) -> None:
        shared = self._shared
        self._worker = Worker(self._native) if shared is self else shared._worker

    def _read_handle(self) -> int:
        return self.stream_id

    def _reset(self) -> None:
        self._worker.log_failure()

    def _idle(self) -> bool:
        return self._worker.idle()

    def _drain(self, timeout: float) -> None:
        point = self._worker.point()
        if not point.wait(timeout):
            raise timed_out(self, timeout)
        point.raise_failure()

    def _record(self, event: Any) -> None:
        event._point = self._worker.point()

    def _wait(self, event: Any) -> None:
        self._wait_mark(event._point, self)

    def _record_foreign(self, event: torch.Event) -> None:
        raise TypeError(
            "torch's events cannot be recorded on the cpu backend: use devstreams.Event"
        )

    def _mark(self) -> Point:
        return self._worker.point()

    def _wait_mark(self, mark: Point, source: Stream) -> None:
        if not mark.done or mark.failure is not None:
            self._worker.follow(mark)
            self._drain_if_current()

    def _stall(self, seconds: float) -> None:
        self._worker.stall(seconds)
        self._drain_if_current()
