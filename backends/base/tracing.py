"""What a backend tells the checker about the streams and events that are torch's own."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from devstreams._races.model.lanes import Lanes
    from devstreams.backends.base.backend import Backend


class Tracer:
    """A backend's `tracing` module has a subclass called `Tracer`. This one follows nothing."""

    #: Whether it reports the waits that autograd makes between streams. If not, they are inferred.
    sees_autograd: ClassVar[bool] = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def start(self, lanes: Lanes) -> None:
        """Reports to `lanes` from now on. It is called once the program uses the backend."""

    def stop(self) -> None:
        """The check is over."""

    def event_key(self, event: object) -> int:
        """The number under which `Lanes` keeps a recorded event, ours or torch's."""
        return id(event)
