"""Streams on an AMD GPU.

In a capture, HIP makes a stream that waits a child of the stream that it waits for, and a cycle of
children overflows the stack when the capture ends. So only the wait that brings a stream into a
capture is made with an event. Any later one gives the stream the nodes to follow, which is all that
HIP's own wait does to the graph.
"""

from __future__ import annotations

from ctypes import POINTER, byref, c_int, c_size_t, c_ulonglong, c_void_p
from typing import Any

from devstreams.backends.gpu.stream import GpuStream
from devstreams.backends.rocm.api import API
from devstreams.backends.rocm.event import Frontier, RocmEvent


class RocmStream(GpuStream):
    """A `devstreams.Stream` of an AMD GPU, and a `torch.cuda.Stream`."""

    __module__ = "devstreams.backends.rocm"

    backend_name = "rocm"

    #: The queue's latest capture, and the events that were recorded on it there. HIP writes to them
    #: when the capture ends, even to one that has since moved to another stream and been destroyed.
    _listed: tuple[int, set[RocmEvent]] | None = None

    def _priority(self) -> int:
        # The default stream's is always 0, and its null handle does not say which device is meant.
        priority = c_int()
        if self._native:
            self._ask("stream_priority", byref(priority))
        return priority.value

    def _ask(self, name: str, *arguments: object) -> None:
        self._backend.driver.checked(API.functions[name])(self._native, *arguments)

    def _point(self) -> Frontier | None:
        """What the next work here would follow, if it goes into a graph."""
        if not self._capturing():
            return None
        status, capture, nodes, count = c_int(), c_ulonglong(), POINTER(c_void_p)(), c_size_t()
        self._ask("capture_info", byref(status), byref(capture), None, byref(nodes), byref(count))
        if status.value != API.constants["active_capture"].value:
            return None
        return Frontier(capture.value, [nodes[i] for i in range(count.value)])

    def _follow_nodes(self, point: Frontier | None) -> bool:
        """False, with nothing done, unless this stream is already in the point's capture."""
        if point is None or (own := self._point()) is None or own.capture != point.capture:
            return False
        if count := len(point.nodes):
            nodes, add = (c_void_p * count)(*point.nodes), API.constants["add_dependencies"].value
            self._ask("update_dependencies", nodes, count, add)
        return True

    def _record(self, event: Any) -> None:
        super()._record(event)
        if isinstance(event, RocmEvent):
            event._point = point = self._point()
            shared, listed = self._shared, self._shared._listed
            if point is None:
                shared._listed = None
            elif listed is None or listed[0] != point.capture:
                shared._listed = point.capture, {event}
            else:
                listed[1].add(event)

    def _wait(self, event: Any) -> None:
        if isinstance(event, RocmEvent) and (
            self._follow_nodes(event._point) if event._captured else event._host_waits_instead()
        ):
            return
        super()._wait(event)

    def _follow(self, other: Any) -> None:
        if not self._follow_nodes(other._point()):
            super()._follow(other)
