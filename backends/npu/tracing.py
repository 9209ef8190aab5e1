"""For `check_races`: follows torch_npu's own streams and events, through their Python methods.

torch_npu's own trace is not used. It cannot be switched off, and takes the GIL on whichever thread
frees memory, while torch_npu waits for its task queue with the GIL held. So the waits that are made
in C++, and those of the generic `torch.Stream` and `torch.Event`, are not seen.
"""

from __future__ import annotations

import os
from types import FrameType

from devstreams._core.stream import as_stream
from devstreams._races.model.lanes import Lanes
from devstreams._races.model.order import Lane
from devstreams.backends.base import tracing
from devstreams.backends.npu.vendor import npu


class Tracer(tracing.Tracer):
    def start(self, lanes: Lanes) -> None:
        def lane(frame: FrameType, argument: str) -> Lane:
            # By the time that it returns, a method has replaced None with the current stream.
            stream = frame.f_locals[argument]
            return lanes.of(self.backend.current(-1) if stream is None else as_stream(stream))

        def recorded(frame: FrameType) -> None:
            lanes.record(id(frame.f_locals["self"]), lane(frame, "stream"))

        def waited(frame: FrameType) -> None:
            lanes.wait(id(frame.f_locals["self"]), lane(frame, "stream"))

        def event_done(frame: FrameType) -> None:
            lanes.event_done(id(frame.f_locals["self"]))

        def stream_done(frame: FrameType) -> None:
            lanes.lane_done(lane(frame, "self"))

        def device_done(frame: FrameType) -> None:
            index = self.backend.index_of(frame.f_locals["device"])
            lanes.device_done(self.backend.devices[index])

        lanes.calls.function(npu.Event.record, end=recorded)
        lanes.calls.function(npu.Event.wait, end=waited)
        lanes.calls.function(npu.Event.synchronize, end=event_done)
        lanes.calls.function(npu.Stream.synchronize, end=stream_done)
        lanes.calls.function(npu.SyncLaunchStream.synchronize, end=stream_done)
        lanes.calls.function(npu.synchronize, end=device_done)
        lanes.sites.skip(os.path.dirname(npu.__path__[0]))
        lanes.sites.mute(npu.graphs.__file__)
