"""`prefetch`: batches that are on the device already, while the next ones upload."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar, cast

from torch.utils.data import DataLoader, default_collate

from devstreams._copies.transfer import Transfer
from devstreams._core import registry
from devstreams._core.arguments import describe, integer
from devstreams._core.eager import eager
from devstreams._core.stream import Stream
from devstreams._core.waiting import refuse_in_capture
from devstreams.backends.base import DeviceLike

T = TypeVar("T")

# The streams of prefetchers that have gone. The next one takes over the memory cached on them.
_idle_streams: dict[object, list[Stream]] = {}


class _Uploader:
    """Has one of those streams for as long as it lives."""

    def __init__(self, device: DeviceLike) -> None:
        self._idle = _idle_streams.setdefault(registry.resolve(device), [])
        try:
            self.stream = self._idle.pop()
        except IndexError:
            self.stream = Stream(device)

    def __del__(self) -> None:
        if hasattr(self, "stream"):
            self._idle.append(self.stream)


def _may_refill(batches: object) -> bool:
    """Whether asking for a batch could write to the contents of an earlier one."""
    if type(batches) is DataLoader:  # Its own collation stacks the samples into new tensors.
        return batches.batch_sampler is None or batches.collate_fn is not default_collate
    return type(batches) not in (list, tuple)


class Prefetcher(Generic[T]):
    """What `prefetch` returns. It has a length if its source has.

    Each `for` over it is one over the source. If that is an iterator, the next `for` goes on where
    the last one stopped, with the batches that were read ahead.
    """

    def __init__(self, batches: Iterable[T], device: DeviceLike, depth: int) -> None:
        self._batches, self._uploader, self._depth = batches, _Uploader(device), depth
        self._resumed: _Epoch[T] | None = None

    def __iter__(self) -> Iterator[T]:
        if self._resumed is not None and not self._resumed.is_over():
            return self._resumed
        source = iter(self._batches)
        epoch = _Epoch(source, _may_refill(self._batches), self._uploader, self._depth)
        self._resumed = epoch if source is self._batches else None
        return epoch


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(cast("Sized", self._batches))


class _Epoch(Generic[T]):
    """Ctrl-C may end `__next__` anywhere, so a batch is always in `_read` or in `_ahead`."""

    def __init__(self, source: Iterator[T], refills: bool, uploader: _Uploader, depth: int) -> None:
        self._source: Iterator[T] | None = source
        self._refills, self._uploader, self._depth = refills, uploader, depth
        self._read: list[Any] = []
        self._ahead: collections.deque[Transfer[T]] = collections.deque()
        self._failure: Exception | None = None

    def __iter__(self) -> _Epoch[T]:
        return self

    def is_over(self) -> bool:
        return self._source is None and not self._ahead and self._failure is None

    @eager
    def __next__(self) -> T:
        stream = self._uploader.stream
        refuse_in_capture(stream, captured=False)
        while self._source is not None and self._may_read():
            self._fetch(self._source, stream)
        if not self._ahead:
            try:
                raise StopIteration if self._failure is None else self._failure
            finally:
                self._failure = None
        self._ahead[0]._done._finish()  # The consumer cannot get batches faster than they arrive.
        # Once a batch is dropped, uploads wait for its consumer. So they cannot run far ahead.
        batch = self._ahead[0].join()
        self._ahead.popleft()
        return batch

    def _may_read(self) -> bool:
        ahead = self._ahead
        return not ahead or (len(ahead) <= self._depth and not ahead[-1].shares_with_source)

    def _fetch(self, source: Iterator[T], stream: Stream) -> None:
        if self._refills and self._ahead:  # The link rests from the end of this wait.
            self._ahead[-1]._done._finish()
        try:
            if not self._read:
                self._read.extend(itertools.islice(source, 1))
            if not self._read:
                self._source = None
                return
            ready = Transfer(self._read[0], stream.device, stream, self._refills)
            self._read, self._ahead = [], collections.deque((*self._ahead, ready))
        except Exception as error:  # It is raised in its turn, after the batches before it.
            self._source, self._failure, self._read = None, error, []


@eager
def prefetch(batches: Iterable[T], device: DeviceLike = None, depth: int = 2) -> Prefetcher[T]:
    """Iterates over `batches` with their tensors on `device`, uploading `depth` batches ahead.

    A batch is a tensor or any containers of tensors, which are rebuilt. It is ready on the stream
    that is current when you receive it, and is safe to keep or to drop. The source runs on your
    thread, and may refill one buffer. Its exception is raised after the batches before it.
    """
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be iterable, not {describe(batches)}")
    if integer("depth", depth) < 1:
        raise ValueError(f"depth must be 1 or more, not {depth}")
    kind = _SizedPrefetcher if isinstance(batches, Sized) else Prefetcher
    return kind(batches, device, depth)
