"""For `check_races`: follows torch's own streams and events, through its GPU trace.

The trace also reports the waits that C++ makes, such as autograd's and NCCL's. Once on, it cannot
be switched off, so it is started only when a checked program uses the GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from devstreams.backends.base import (
    Backend,
    PrivateNames,
    TraceLog,
    Tracer,
    eager,
    generic_event_id,
)


class GpuTracer(Tracer):
    sees_autograd = True

    def __init__(self, backend: Backend, trace: PrivateNames) -> None:
        self._backend, self._trace = backend, trace
        self._callbacks: list[tuple[Any, Callable[..., None]]] = []

    def start(self, log: TraceLog) -> None:
        trace = self._trace

        def device() -> torch.device:
            """Torch makes a stream's device current before each call that it reports."""
            return self._backend.devices[self._backend.get_device()]

        self._callbacks = [
            (trace.recorded, lambda event, stream: log.recorded(event, device(), stream)),
            (trace.waited, lambda event, stream: log.waited(event, device(), stream)),
            (trace.deleted, lambda event: log.forget(event)),
            (trace.event_done, lambda event: log.event_done(event)),
            (trace.stream_done, lambda stream: log.stream_done(device(), stream)),
            (trace.device_done, lambda: log.device_done(device())),
        ]
        self._callbacks = [(registry, eager(callback)) for registry, callback in self._callbacks]
        # A graph refills the random generator's state on whichever stream captures or replays it.
        log.mute(torch.cuda.graphs.__file__)
        trace.activate()
        for registry, callback in self._callbacks:
            registry.add_callback(callback)

    def stop(self) -> None:
        for registry, callback in self._callbacks:
            registry.callback_list.remove(callback)
        self._callbacks = []

    def event_key(self, event: Any) -> int:
        if isinstance(event, torch.cuda.Event):
            return event.cuda_event
        is_open = getattr(event, "_is_open", False)
        return int(event.event_id) if is_open else generic_event_id(event)
