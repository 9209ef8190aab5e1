"""The half of `Stream` that says which queue it is: its key, handle, priority and equality."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from typing_extensions import Self

from devstreams._core import foreign, registry
from devstreams._core.arguments import integer
from devstreams._core.eager import refuse_tracing
from devstreams.backends.base import Backend, DeviceLike, Key, PackedStream, StreamPrimitives


class _PriorityRange:
    """`priority_range()` gives the least and the greatest priority. Lower is more urgent.

    On a class it takes a device, and by default answers for its backend's current one.
    """

    def __get__(
        self, stream: Identified | None, cls: type[Identified]
    ) -> Callable[..., tuple[int, int]]:
        if stream is not None:
            return functools.partial(stream._backend.device_priorities, stream.device_index)

        def priority_range(device: DeviceLike = None) -> tuple[int, int]:
            return cls._resolve(device)[0].priority_range(device)

        priority_range.__doc__ = self.__doc__
        return priority_range


class Identified(StreamPrimitives):
    """Many objects may name one queue. They are equal, and hash alike."""

    __slots__ = ()

    #: The backend that a subclass belongs to.
    backend_name: ClassVar[str | None] = None

    _backend: Backend
    _hash: int

    @classmethod
    def _view(cls, backend: Any, key: Key, shared: Self | None = None) -> Self:
        self = super()._view(backend, key, shared)
        self._hash = hash((self._native, self.device))  # As the vendors' classes hash.
        return self

    @classmethod
    def _resolve(cls, device: DeviceLike) -> tuple[Backend, int]:
        if cls.backend_name is None:
            return registry.resolve(device)
        backend = registry.default
        if backend is None or not issubclass(backend.stream_class, cls):
            backend = registry.named(cls.backend_name)
        return backend, backend.index_of(device)

    @property
    def backend(self) -> Backend:
        """The `Backend` of its device."""
        return self._backend

    @property
    def native_handle(self) -> int:
        """The driver's handle, for other libraries. Keep the stream while they use it."""
        return self._native

    @property
    def priority(self) -> int:
        """The priority that it was given, after clamping. Lower is more urgent."""
        return self._priority()

    priority_range = _PriorityRange()

    def pack(self) -> PackedStream:
        """Its identity as three integers, from which `unpack` gives an equal stream."""
        return self._key

    @classmethod
    def unpack(cls, stream_id: int, device_index: int, device_type: int) -> Self:
        """The stream that `pack` described: a default, pool or already seen stream.

        The result does not own its queue. Any other three integers raise `ValueError`.
        """
        code = integer("device_type", device_type)
        key = PackedStream(
            integer("stream_id", stream_id), integer("device_index", device_index), code
        )
        backend = registry.with_code(code)
        if not issubclass(backend.stream_class, cls):
            raise ValueError(f"device_type {code} is the {backend.name} backend's, not {cls}'s")
        return cast("Self", foreign.with_key(backend, key, backend.is_pool_stream))

    @classmethod
    def from_handle(cls, handle: int, device: DeviceLike = None) -> Self:
        """Borrows another library's stream by its native handle, which is taken on trust.

        `device` says where it lives. Its owner must not destroy it before the tensors used on it.
        """
        backend, index = cls._resolve(device)
        return cast("Self", foreign.with_handle(backend, index, handle, anywhere=device is None))

    def __eq__(self, other: object) -> bool:
        if other is self:
            refuse_tracing(self)
        if not isinstance(other, Identified):
            if not isinstance(other, torch.Stream):
                return NotImplemented
            if other.device_type != self.device_type:
                return False
            try:
                other = cast("Identified", foreign.convert(other, None))
            except ValueError:
                return False
        return (
            self._native == other._native
            and self.device_index == other.device_index
            and self.device_type == other.device_type
        )

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        name = f"{self.stream_id:#x}" if self.stream_id else "default"
        return f"<{type(self).__name__} {name} on {self.device}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
