"""`StreamList`: one stream per shard, in the form that torch's `streams=` arguments take."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar, cast, overload

from typing_extensions import Self

from devstreams._core import registry
from devstreams._core.arguments import describe, entries, seconds
from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._core.waiting import timed_out
from devstreams._fork.branch import fork
from devstreams.backends.base import DeviceLike

T = TypeVar("T")


class StreamList(tuple[Stream | None, ...]):
    """An immutable sequence of streams. `None` stands for whichever stream is current.

    `as_stream_list` makes one. It goes straight into torch's `streams=` arguments, and into ours.
    """

    __slots__ = ()

    def __new__(cls, streams: Iterable[StreamLike | None] = ()) -> Self:
        given = entries("streams", streams)
        return super().__new__(cls, [_stream_at(*pair) for pair in enumerate(given)])

    def __repr__(self) -> str:
        return f"StreamList({list(self)})"

    @overload
    def __getitem__(self, index: SupportsIndex) -> Stream | None: ...
    @overload
    def __getitem__(self, index: slice) -> StreamList: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Stream | StreamList | None:
        if isinstance(index, slice):
            return StreamList(super().__getitem__(index))
        return super().__getitem__(index)

    @eager
    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for every stream, skipping `None`. `timeout` is for all of them together."""
        limit = float("inf") if timeout is None else seconds("timeout", timeout)
        deadline = time.perf_counter() + limit
        for stream in self:
            try:
                if stream is not None:
                    stream.synchronize(max(0.0, deadline - time.perf_counter()))
            except TimeoutError:
                raise timed_out(cast("Stream", stream), limit) from None

    @eager
    def map(self, fn: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
        """Forks `fn` on each stream with one item of each iterable, then joins them all.

        It returns the results in order. Each iterable must have one item for each stream.
        """
        columns = [list(iterable) for iterable in iterables]
        for position, column in enumerate(columns):
            if len(column) != len(self):
                raise ValueError(
                    f"iterables[{position}] has {len(column)} items for {len(self)} streams"
                )
        branches = []
        try:
            for stream, *arguments in zip(self, *columns, strict=True):
                branches.append(fork(stream, fn, *arguments))
        except BaseException:
            with contextlib.ExitStack() as joins:
                for branch in branches:
                    joins.callback(branch.join)
            raise
        return [branch.join() for branch in branches]


def _at(name: str, position: int, convert: Callable[[Any], T], value: object) -> T:
    try:
        return convert(value)
    except (TypeError, ValueError, DevStreamsError) as error:
        raise type(error)(f"{name}[{position}]: {error}") from None


def _stream_at(position: int, entry: Any) -> Stream | None:
    if entry is None or isinstance(entry, Stream):
        return entry
    if hasattr(entry, "__index__"):  # It is more likely a device index than a handle.
        raise TypeError(
            f"streams[{position}] is {describe(entry)}, not a stream or None: wrap a native "
            "handle with as_stream"
        )
    return _at("streams", position, as_stream, entry)


@eager
def as_stream_list(
    streams: Sequence[StreamLike | None] | None, devices: Sequence[DeviceLike] | None = None
) -> StreamList:
    """A `StreamList` from any sequence of streams and `None`s.

    With `devices`, each stream must be on its device, and `None`, as an entry or in place of the
    whole list, becomes that device's current stream.
    """
    if devices is None:
        return StreamList(entries("streams", streams))
    places = [
        _at("devices", position, registry.resolve, device)
        for position, device in enumerate(entries("devices", devices))
    ]
    given = StreamList([None] * len(places) if streams is None else streams)
    if len(given) != len(places):
        raise ValueError(f"there are {len(given)} streams for {len(places)} devices")
    filled = []
    for position, (stream, (backend, index)) in enumerate(zip(given, places, strict=True)):
        if stream is not None and stream.device != backend.devices[index]:
            raise ValueError(
                f"streams[{position}] is on {stream.device}, but devices[{position}] is "
                f"{backend.devices[index]}"
            )
        filled.append(stream or backend.current(index))
    return StreamList(filled)
