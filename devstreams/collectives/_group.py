"""The barriers around one collective."""

from __future__ import annotations

import torch

from devstreams._core import containers
from devstreams._core.errors import DevStreamsError
from devstreams._core.lifetime import protect
from devstreams._core.stream import Stream


class Group:
    """The streams of one collective. As a context manager, it has a barrier at each end.

    Between the barriers any of the streams may do the work. So where one device holds all the
    `inputs` and results (`is_local`), torch's own operators do it on that device's current stream.
    `other` is a further device that the call touches, and `subject` names it in an error.
    """

    __slots__ = ("_captured", "_current", "_hub", "_inputs", "_on_host", "_others", "is_local")

    def __init__(
        self,
        members: list[Stream],
        inputs: list[torch.Tensor],
        other: torch.device | None = None,
        subject: str = "",
    ) -> None:
        backend, index = members[0]._backend, members[0].device_index
        indices = {member.device_index for member in members}
        self._on_host = False
        if other is not None and other != backend.devices[index]:
            if other.type not in ("cpu", backend.device_type):
                raise ValueError(
                    f"{subject} {other}, which the {backend.name} backend's streams cannot reach"
                )
            self._on_host = other.type != backend.device_type
            if not self._on_host:
                indices.add(backend.index_of(other))
        self._inputs = inputs
        self.is_local = len(members) > 1 and len(indices) == 1 and not self._on_host
        for tensor in inputs:
            if tensor.is_conj() or tensor.is_neg():  # One vendor's operators ignore these flags.
                self.is_local = False
        self._current = current = backend.current(-1)
        self._hub = hub = current if current.device_index == index else backend.current(index)
        others = {stream._key: stream for stream in (current, *members)}
        if len(indices) > 1:
            others.update({stream._key: stream for stream in map(backend.current, indices)})
        others.pop(hub._key, None)
        self._others = others.values()

    def _sides(self) -> list[Stream]:
        return [each for each in (self._hub, *self._others) if each._key != self._current._key]

    def __enter__(self) -> Group:
        self._captured = bool(self._others or self._on_host) and self._current._capturing()
        if self._captured:
            if self._on_host:
                raise DevStreamsError(
                    "a collective with a host tensor waits, so it cannot be captured"
                )
            # A stream in a capture may wait only for streams that are in it too.
            for stream in self._sides():
                stream.wait_stream(self._current)
        for stream in self._others:
            self._hub.wait_stream(stream)
        if not self.is_local:
            for stream in self._others:
                stream.wait_stream(self._hub)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.is_local:
            protect(self._hub, containers.memory_in(self._inputs))
        else:
            for stream in self._others:
                self._hub.wait_stream(stream)
        for stream in self._others:
            stream.wait_stream(self._hub)
        if self._captured:
            # CANN takes a capture only if each side stream ends with a record that was waited for.
            for stream in self._sides():
                self._current.wait_stream(stream)
        if self._on_host:  # The host is that tensor's stream: it may read or overwrite it next.
            self._hub.synchronize()
