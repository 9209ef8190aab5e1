"""`prefetch`: batches that are on the device already, while the next ones upload."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch.utils.data import DataLoader, default_collate

from devstreams._copies.copy import copy
from devstreams._core import containers
from devstreams._core.arguments import describe, integer
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.lifetime import record_stream
from devstreams._core.stream import Stream
from devstreams.backends.base import DeviceLike

T = TypeVar("T")


class _Upload(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    done: Event


def _moves_itself(item: object) -> bool:
    """A tensor, or anything else with a `to` method, unless it is a dictionary."""
    has_method = callable(getattr(type(item), "to", None))
    return has_method and not isinstance(item, dict | collections.UserDict)


def _can_upload(item: Any) -> bool:
    return (
        type(item) is torch.Tensor
        and item.layout is torch.strided
        and not (item.is_nested or item.is_quantized or item.requires_grad)
    )


def _may_refill(batches: object) -> bool:
    """Whether asking for a batch could write to the tensors of an earlier one."""
    if type(batches) is DataLoader:  # Its own collation stacks the samples into new tensors.
        return batches.batch_sampler is None or batches.collate_fn is not default_collate
    return type(batches) not in (list, tuple)


class Prefetcher(Generic[T]):
    """What `prefetch` returns. Each iteration over it is one over the source."""

    def __init__(self, batches: Iterable[T], stream: Stream, depth: int) -> None:
        self._batches = batches
        self._stream = stream
        self._depth = depth

    def __iter__(self) -> Iterator[T]:
        return _Epoch(self._batches, self._stream, self._depth)


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(cast("Sized", self._batches))


class _Epoch(Generic[T]):
    def __init__(self, batches: Iterable[T], stream: Stream, depth: int) -> None:
        self._source: Iterator[T] | None = iter(batches)
        self._refills = _may_refill(batches)
        self._stream = stream
        self._depth = depth
        self._ahead: collections.deque[_Upload] = collections.deque()
        self._failure: Exception | None = None
        # After the consumer's work on the batches before the latest.
        self._consumed: Event | None = None

    def __iter__(self) -> _Epoch[T]:
        return self

    @eager
    def __next__(self) -> T:
        consumer = self._stream._backend.current(self._stream.device_index)
        while self._source is not None and len(self._ahead) <= self._depth:
            self._fetch(self._source)
        if not self._ahead:
            try:
                raise StopIteration if self._failure is None else self._failure
            finally:
                self._failure = None
        upload = self._ahead[0]  # It stays until the wait is over, which Ctrl-C may end.
        upload.done.synchronize()  # The consumer cannot be given batches faster than they arrive.
        self._consumed = consumer.record_event()
        upload.done.wait(consumer)
        record_stream(upload.tensors, consumer)
        self._ahead.popleft()
        return cast("T", upload.batch)

    def _fetch(self, source: Iterator[T]) -> None:
        # This keeps the uploads from running ahead of a slow consumer, and memory from growing.
        if self._consumed is not None:
            self._consumed.wait(self._stream)
        if self._refills and self._ahead:  # The link rests from the end of this wait.
            self._ahead[-1].done.synchronize()
        try:
            self._ahead.append(self._upload(next(source)))
        except StopIteration:
            self._source = None
        except Exception as error:  # It is raised in its turn, after the batches before it.
            self._source, self._failure = None, error

    def _upload(self, batch: T) -> _Upload:
        stream = self._stream
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

        def move(item: Any) -> object:
            # A host's stream cannot read a device.
            if not _can_upload(item) or (stream._backend.is_host and not item.is_cpu):
                return item.to(stream.device)
            with stream:
                pairs.append((torch.empty_like(item, device=stream.device), item))
            return pairs[-1][0]

        moved = containers.rebuilt(batch, move, _moves_itself)
        # No queued work writes pageable memory, so the host need not wait for the consumer's.
        queued = []
        for dst, src in pairs:
            as_bytes = src.is_cpu and not (src.is_conj() or src.is_neg())
            if as_bytes and not (dst.is_cpu or stream._backend.is_pinned(src)):
                with stream:
                    copy(dst, src)
            else:
                queued.append((dst, src))
        for dst, src in queued:
            copy(dst, src, stream=stream)
        return _Upload(moved, [dst for dst, _ in pairs], stream.record_event())


@eager
def prefetch(batches: Iterable[T], device: DeviceLike = None, depth: int = 2) -> Prefetcher[T]:
    """Iterates over `batches` with their tensors on `device`, uploading `depth` batches ahead.

    Each batch is ready on the current stream. The result has a length if `batches` has.
    """
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be iterable, not {describe(batches)}")
    if integer("depth", depth) < 1:
        raise ValueError(f"depth must be 1 or more, not {depth}")
    kind = _SizedPrefetcher if isinstance(batches, Sized) else Prefetcher
    return kind(batches, Stream(device), depth)
