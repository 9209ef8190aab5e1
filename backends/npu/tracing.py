"""For `check_races`: follows torch_npu's own streams and events, through their Python methods.

torch_npu's own trace is not used. It cannot be switched off, and takes the GIL on whichever thread
frees memory, while torch_npu waits for its task queue with the GIL held. So the waits that are made
in C++, and those of the generic `torch.Stream` and `torch.Event`, are not seen.
"""

from __future__ import annotations

import os
from types import FrameType

import torch

from devstreams import as_stream
from devstreams.backends.base import Backend, TraceLog, Tracer
from devstreams.backends.npu.vendor import npu


class NpuTracer(Tracer):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def start(self, log: TraceLog) -> None:
        backend = self._backend

        def queue(frame: FrameType, argument: str) -> tuple[torch.device, int]:
            # By the time that it returns, a method has replaced None with the current stream.
            given = frame.f_locals[argument]
            stream = backend.current(-1) if given is None else as_stream(given)
            return stream.device, stream._native

        def event(frame: FrameType) -> int:
            return self.event_key(frame.f_locals["self"])

        def device(frame: FrameType) -> torch.device:
            return backend.devices[backend.index_of(frame.f_locals["device"])]

        after = log.after_each_call
        after(npu.Event.record, lambda frame: log.recorded(event(frame), *queue(frame, "stream")))
        after(npu.Event.wait, lambda frame: log.waited(event(frame), *queue(frame, "stream")))
        after(npu.Event.synchronize, lambda frame: log.event_done(event(frame)))
        for kind in (npu.Stream, npu.SyncLaunchStream):
            after(kind.synchronize, lambda frame: log.stream_done(*queue(frame, "self")))
        after(npu.synchronize, lambda frame: log.device_done(device(frame)))
        log.skip(os.path.dirname(npu.__path__[0]))
        log.mute(npu.graphs.__file__)
