"""Events on an Ascend NPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from devstreams._core.errors import DevStreamsError
from devstreams._core.event import Event

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

# How often a wait with no timeout checks that its record has not been dropped.
_PATIENCE_SECONDS = 1.0


class NpuEvent(Event):
    """An event whose host waits report a failure of torch_npu's task queue.

    When a queued call fails, torch_npu drops the calls behind it and takes their events for done.
    After it has raised that error once, it drops every new call, and those events never finish.
    """

    _backend: NpuBackend

    def _block(self, timeout: float) -> None:
        stream = self._recorded_on()
        while True:
            try:
                super()._block(_PATIENCE_SECONDS if math.isinf(timeout) else timeout)
                break
            except TimeoutError:
                if not math.isinf(timeout):
                    raise
            with self._backend.polling():
                if not stream._capturing() and stream._idle() and not self._done():
                    raise DevStreamsError(
                        f"the work on {stream!r} will never run: torch_npu's task queue has "
                        "stopped after an earlier error"
                    )
        self._backend.flush(stream._key[1])
