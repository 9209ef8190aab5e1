"""What a backend tells `check_races` about the streams and events that are torch's own."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, Protocol

import torch


class TraceLog(Protocol):
    """Where a `Tracer` reports, from any thread.

    A stream is given as its device and native handle, and an event as its `Tracer.event_key`.
    """

    def recorded(self, event: int, device: torch.device, handle: int) -> None:
        """The event now stands for the work queued on the stream so far."""

    def waited(self, event: int, device: torch.device, handle: int) -> None:
        """Later work on the stream comes after the event."""

    def forget(self, event: int) -> None:
        """The event has been destroyed."""

    def event_done(self, event: int) -> None:
        """The host has waited for the event."""

    def stream_done(self, device: torch.device, handle: int) -> None:
        """The host has waited for the stream."""

    def device_done(self, device: torch.device) -> None:
        """The host has waited for every stream of the device."""

    def after_each_call(self, function: Any, hook: Callable[[FrameType], None]) -> None:
        """Calls `hook` with the frame of a Python function whenever that function ends."""

    def mute(self, file: str) -> None:
        """Leaves out the operators that a source file runs, which are a vendor's bookkeeping."""

    def skip(self, folder: str) -> None:
        """Says that the source files in a folder are not the user's, so no report names them."""


class Tracer:
    """Follows torch's own streams and events for `check_races`. This one follows nothing.

    The checker sees devstreams' calls and torch's operators without it.
    """

    #: Whether it reports the waits that autograd makes between streams. If not, they are inferred.
    sees_autograd: ClassVar[bool] = False

    def start(self, log: TraceLog) -> None:
        """Reports to `log` from now on. It is called once a checked program uses the backend."""

    def stop(self) -> None:
        """The check is over."""

    def event_key(self, event: Any) -> int:
        """A number that stands for a recorded event, ours or torch's, while it lives."""
        return id(event)
