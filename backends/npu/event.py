"""Events on an Ascend NPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from devstreams import DevStreamsError, Event

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

# How often a wait with no timeout checks that its record has not been dropped.
_PATIENCE_SECONDS = 1.0


class NpuEvent(Event):
    """An event whose host waits report a failure of torch_npu's task queue.

    When a queued call fails, torch_npu drops the calls behind it and takes their events for done.
    After it has raised that error once, it drops every new call, and those events never finish.
    """

    __module__ = "devstreams.backends.npu"

    _backend: NpuBackend  # type: ignore[assignment]

    def _done_within(self, timeout: float) -> bool:
        stream = self._recorded_on()
        while not super()._done_within(_PATIENCE_SECONDS if math.isinf(timeout) else timeout):
            if not math.isinf(timeout):
                return False
            with self._backend.polling():
                if not stream._capturing() and stream._idle() and not self._done():
                    raise DevStreamsError(
                        f"the work on {stream!r} will never run: torch_npu's task queue has "
                        "stopped after an earlier error"
                    )
        self._backend.flush(stream.device_index)
        return True
