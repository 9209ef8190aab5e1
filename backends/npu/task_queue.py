"""torch_npu's queues on the host, from which a thread hands operators, copies and events to CANN.

When a queued call fails, torch_npu drops the calls behind it and takes their events for done. It
raises the error once, on whichever thread comes next, or loses it in an event's destructor. From
then on it drops every new call in silence, and those events never finish.
"""

from __future__ import annotations

import ctypes
import os
import time
from typing import TYPE_CHECKING

import torch

from devstreams import DeviceGuard, DevStreamsError
from devstreams.backends.base import generic_event_id
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API

if TYPE_CHECKING:
    from devstreams.backends.npu.stream import NpuStream

# An idle stream runs a record far sooner, unless another thread has just given it work.
_SETTLING_SECONDS = 0.1


def is_per_stream() -> bool:
    """Whether each stream has a queue of its own. Otherwise each device has one."""
    return bool(ctypes.CDLL(None).atoi(os.fsencode(os.environ.get("PER_STREAM_QUEUE", ""))))


class TaskQueue:
    """The queue of `stream`. That of a default stream may serve the whole device."""

    def __init__(self, stream: NpuStream) -> None:
        self._stream, self._backend = stream, stream._backend
        self._query = self._backend.driver.checked(API.functions["query_event"])
        self._probes: list[torch.Event] = []
        #: Why it has stopped, once that is known.
        self.failure: str | None = None

    def flush(self) -> None:
        """Waits until the runtime has been given all its calls, so that none can be overtaken."""
        stream = self._stream
        try:
            # Reading a handle is the only way to do this, and it acts on the current device.
            self._backend.on_device(stream.device_index, getattr, stream, "npu_stream")
        except RuntimeError as error:
            self.failure = str(error)
            raise

    def is_holding(self, event: torch.Event) -> bool:
        """Whether the event has a record that the runtime lacks, and none that is under way."""
        status = ctypes.c_int()
        self._query(generic_event_id(event), status)
        # torch_npu counts the records that it was given.
        complete = status.value == API.constants["event_complete"].value
        return complete and not torch.Event.query(event)

    def check(self) -> None:
        """Raises if the queue has stopped. Only a record that passes through it shows otherwise."""
        if not vendor.has_task_queue():
            return
        stream = self._stream
        self.flush()
        if stream._capturing():
            return
        with DeviceGuard(self._backend, stream.device_index), self._backend.polling():
            was_idle, probe = stream._idle(), self._take_probe()
            torch.Event.record(probe, stream)
            self.flush()
            if self.is_holding(probe):
                self.failure = self.failure or "Its log has the reason."
                raise DevStreamsError(
                    f"the work on {stream.device} may never have run: torch_npu's task queue has "
                    f"stopped after an earlier error. {self.failure}"
                )
            deadline = time.perf_counter() + _SETTLING_SECONDS
            while was_idle and not probe.query() and time.perf_counter() < deadline:
                os.sched_yield()  # The stream must not look busy for our sake.
            self._probes.append(probe)
        self.failure = None  # torch_npu can restart a device.

    def _take_probe(self) -> torch.Event:
        """An event with no record under way, and that no other thread has."""
        try:
            probe = self._probes.pop(0)
        except IndexError:
            return torch.Event(self._stream.device)
        return probe if probe.query() else torch.Event(self._stream.device)
