"""For `check_races`. Torch has no streams of its own on the CPU, so there are none to follow."""

from __future__ import annotations

from devstreams._races.model.lanes import Lanes
from devstreams.backends.base import tracing
from devstreams.backends.cpu import backend


class Tracer(tracing.Tracer):
    def start(self, lanes: Lanes) -> None:
        # Pinned and raw memory come from `torch.empty`, but are not a stream's allocations.
        lanes.sites.mute(backend.__file__)
