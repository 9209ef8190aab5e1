"""For `check_races`: follows torch's own streams and events, through its GPU trace.

The trace also reports the waits that C++ makes, such as autograd's and NCCL's. Once on, it cannot
be switched off, so it is started only when a checked program uses the GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.cuda import _gpu_trace

from devstreams._core.eager import eager
from devstreams._races.model.lanes import Lanes
from devstreams._races.model.order import Lane
from devstreams.backends.base import tracing
from devstreams.backends.gpu.backend import GpuBackend


class Tracer(tracing.Tracer):
    sees_autograd = True

    backend: GpuBackend
    _lanes: Lanes

    def start(self, lanes: Lanes) -> None:
        self._lanes = lanes
        # A graph refills the random generator's state on whichever stream captures or replays it.
        lanes.sites.mute(torch.cuda.graphs.__file__)
        torch._C._activate_gpu_trace()
        for registry, callback in self._callbacks():
            registry.add_callback(callback)

    def stop(self) -> None:
        for registry, callback in self._callbacks():
            registry.callback_list.remove(callback)

    def event_key(self, event: Any) -> int:
        return int(event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id)

    def _callbacks(self) -> list[tuple[Any, Callable[..., None]]]:
        return [
            (_gpu_trace.EventRecordCallbacks, self._recorded),
            (_gpu_trace.EventWaitCallbacks, self._waited),
            (_gpu_trace.EventDeletionCallbacks, self._deleted),
            (_gpu_trace.EventSynchronizationCallbacks, self._event_done),
            (_gpu_trace.StreamSynchronizationCallbacks, self._stream_done),
            (_gpu_trace.DeviceSynchronizationCallbacks, self._device_done),
        ]

    def _device(self) -> torch.device:
        """Torch makes a stream's device current before each call that it reports."""
        return self.backend.devices[self.backend.get_device()]

    def _lane(self, handle: int) -> Lane:
        return self._lanes.at(self._device(), handle)

    @eager
    def _recorded(self, event: int, stream: int) -> None:
        self._lanes.record(event, self._lane(stream))

    @eager
    def _waited(self, event: int, stream: int) -> None:
        self._lanes.wait(event, self._lane(stream))

    @eager
    def _deleted(self, event: int) -> None:
        self._lanes.forget(event)

    @eager
    def _event_done(self, event: int) -> None:
        self._lanes.event_done(event)

    @eager
    def _stream_done(self, stream: int) -> None:
        self._lanes.lane_done(self._lane(stream))

    @eager
    def _device_done(self) -> None:
        self._lanes.device_done(self._device())
