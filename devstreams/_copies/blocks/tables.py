"""The index lists of `copy_blocks`, in memory that a device can read.

Tables are used again, because pinning new memory takes longer than a large copy.
"""

from __future__ import annotations

import collections

import torch

from devstreams._copies.methods.operators import selected
from devstreams._core.errors import DevStreamsError
from devstreams._core.event import Event
from devstreams._core.lifetime import hold
from devstreams._core.stream import Stream
from devstreams.backends.base import H2D, Integers

# Of each size, a power of two, this many tables are kept. That is 32 MiB at most.
_KEPT, _LEAST_ENTRIES, _MOST_KEPT_ENTRIES = 4, 1 << 10, 1 << 20
# An event costs a short list more than its indices do. So lists of up to this many entries follow
# one another in their stream's table, each in cache lines of its own, and the last has the event.
_SHORT_ENTRIES, _LINE_ENTRIES = 256, 32

_idle: dict[tuple[object, ...], collections.deque[Table]] = collections.defaultdict(
    collections.deque
)
_open: dict[tuple[object, ...], Table] = {}
# Tables that are not idle stay here, since a kernel would take the next owner's bytes for
# indices. Ctrl-C can leave one. So does a graph, and nothing says when that is destroyed.
_lent: set[Table] = set()
_MOST_CAPTURED_BYTES = 128 << 20


class Table:
    """32-bit indices: all of the destination's, then all of the source's."""

    _captured_bytes = 0

    def __init__(self, stream: Stream, entries: int) -> None:
        backend = stream._backend
        with torch.inference_mode(False):  # It outlives the caller's mode.
            self._pinned = backend.empty_pinned((entries,), torch.int32)
        self._array = self._pinned.numpy()
        self._uploaded: torch.Tensor | None = None
        self._busy: Event | None = None
        self._shelf: tuple[object, ...] = (stream.device, entries)
        self._mapped = backend.copy_engine.mapped(stream, self._pinned.data_ptr())
        # The entries that hold the latest lists.
        self._start = self._end = 0
        self._shares = False

    @classmethod
    def take(cls, stream: Stream, to: Integers, source: Integers) -> Table:
        """A table of these lists. The caller gives it back once its work is queued."""
        count = len(to)
        # A graph shares nothing, since it is replayed on any stream.
        captured = stream._capturing()
        if captured and Table._captured_bytes >= _MOST_CAPTURED_BYTES:
            raise DevStreamsError(
                f"captured copies of blocks and nests have kept {Table._captured_bytes >> 20} MiB "
                "of indices, which is the limit: replay graphs instead of capturing new ones"
            )
        shares = 2 * count <= _SHORT_ENTRIES and not captured
        table = _open.pop(stream._key, None) if shares else None
        if table is None:
            table = cls._empty(stream, 2 * count)
        table._shares = shares
        table._start = start = table._end + -table._end % _LINE_ENTRIES
        table._end = end = start + 2 * count
        table._array[start : start + count], table._array[start + count : end] = to, source
        return table

    @classmethod
    def _empty(cls, stream: Stream, least: int) -> Table:
        entries = max(_LEAST_ENTRIES, 1 << (least - 1).bit_length())
        idle = _idle[stream.device, entries]
        with stream._backend.polling():  # A query or an allocation would break a capture otherwise.
            try:
                table = idle.popleft()
            except IndexError:
                table = cls(stream, entries)
            if table._busy is not None and not table._busy._done():
                idle.appendleft(table)
                table = cls(stream, entries)
        _lent.add(table)
        table._end = 0
        return table

    def address(self, stream: Stream, *, far: bool) -> int:
        """Where a kernel finds the lists. `far` says that the host's memory is too slow for it."""
        if self._mapped is not None and (not far or stream._capturing()):
            return self._mapped + 4 * self._start
        with selected(stream):
            return self.upload(stream).data_ptr()

    def upload(self, stream: Stream) -> torch.Tensor:
        """Device memory that starts with the lists. `stream` must be current, to allocate it."""
        if self._uploaded is None:
            self._uploaded = torch.empty_like(self._pinned, device=stream.device)
        lists, nbytes = self._pinned.data_ptr() + 4 * self._start, 4 * (self._end - self._start)
        if not stream._backend.copy_engine.linear(
            stream, H2D, self._uploaded.data_ptr(), lists, nbytes
        ):
            part = self._pinned[self._start : self._end]
            self._uploaded[: len(part)].copy_(part, non_blocking=True)
        return self._uploaded

    def give_back(self, stream: Stream) -> None:
        if (
            self._shares
            and self._end + _SHORT_ENTRIES <= _LEAST_ENTRIES
            and _open.setdefault(stream._key, self) is self
        ):
            return
        self._busy = busy = stream._mark()
        idle = _idle[self._shelf]
        if busy._captured:
            Table._captured_bytes += self._array.nbytes
            return
        if len(idle) < _KEPT and len(self._array) <= _MOST_KEPT_ENTRIES:
            _lent.remove(self)  # First, since another thread may take it at once.
            idle.append(self)
        else:
            hold(stream, (self._pinned, self._uploaded), busy)
            _lent.remove(self)
