"""Which stream an allocation of torch_npu's belongs to.

Unlike CUDA's, this allocator takes `record_stream` at its word even for the stream that made the
allocation, and withholds it until that stream has caught up. Memory would then grow for as
long as the host ran ahead, so that call has to be left out. Only a snapshot names the stream.
"""

from __future__ import annotations

import bisect
import time
import weakref
from typing import NamedTuple

import torch

from devstreams.backends.npu import vendor

# A snapshot lists every allocation. Past a short burst, the slow ones get this share of the time.
_TIME_SHARE = 0.05
_BURST_SECONDS = 0.05
_QUICK_SECONDS = 2e-4

_MAX_WITNESSES = 8


class _Snapshot(NamedTuple):
    """A snapshot, which holds for as long as the allocator reserves and releases nothing.

    Its counters tell that, unless they have been reset. A reset shows in them if anything was
    reserved at the time, and a storage that has lived throughout proves that something was.
    """

    #: The bytes that had ever been reserved and released.
    counters: tuple[int, int]
    #: Start, end and stream handle, in order.
    segments: list[tuple[int, int, int]]
    #: Storages by address, each seen while the snapshot was known to hold.
    witnesses: dict[int, weakref.ref[torch.UntypedStorage]]

    def has_witness(self) -> bool:
        for address, reference in self.witnesses.copy().items():
            if (storage := reference()) is not None and storage.data_ptr() == address:
                return True
            self.witnesses.pop(address, None)
        return False


class Segments:
    """The segments of one device. All the allocations in a segment belong to one stream."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._snapshot: _Snapshot | None = None
        self._repaid_at = 0.0

    def stream_of(self, storage: torch.UntypedStorage) -> int | None:
        """The handle of the stream that allocated `storage`, or None if that is not known."""
        address = storage.data_ptr()
        if not address or (snapshot := self._current_snapshot()) is None:
            return None
        position = bisect.bisect(snapshot.segments, address, key=lambda segment: segment[0])
        if not position or address >= snapshot.segments[position - 1][1]:
            return None
        if len(snapshot.witnesses) < _MAX_WITNESSES:
            snapshot.witnesses[address] = weakref.ref(storage)
        return snapshot.segments[position - 1][2]

    def _current_snapshot(self) -> _Snapshot | None:
        if vendor.memory_stats is None:
            return None
        try:
            reserved = vendor.memory_stats(self._index)["reserved_bytes"]["all"]
        except RuntimeError:  # A pluggable allocator keeps no statistics.
            return None
        counters = reserved["allocated"], reserved["freed"]
        was_reset = counters[0] - counters[1] != reserved["current"]
        snapshot = self._snapshot
        if (
            was_reset
            or snapshot is None
            or snapshot.counters != counters
            or not snapshot.has_witness()
        ):
            snapshot = self._snapshot = self._take_snapshot(counters)
        return snapshot

    def _take_snapshot(self, counters: tuple[int, int]) -> _Snapshot | None:
        start = time.perf_counter()
        if (self._repaid_at - start) * _TIME_SHARE > _BURST_SECONDS:
            return None
        segments = sorted(
            (segment["address"], segment["address"] + segment["total_size"], segment["stream"])
            for segment in vendor.npu.memory_snapshot()
            if segment["device"] == self._index
        )
        excess = max(0.0, time.perf_counter() - start - _QUICK_SECONDS)
        self._repaid_at = max(self._repaid_at, start) + excess / _TIME_SHARE
        return _Snapshot(counters, segments, {})
