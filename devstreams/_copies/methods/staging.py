"""Pipelines pageable memory through a bounded pool of pinned buffers.

The host's threads fill or empty one buffer while the link moves another.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import torch

from devstreams._copies.planner import SLOT_BYTES
from devstreams._core.event import Event
from devstreams._core.stream import Stream
from devstreams.backends.base import Backend

T = TypeVar("T")

# Two threads can stage at once, with 96 MiB in all. A third falls back on `copy_`.
_RINGS, _SLOTS = 2, 3
# The host's threads take some 50 microseconds to start on a piece, so small ones gain nothing.
_LEAST_PIECE_BYTES = 8 << 20
# Making a view takes as long as staging 20 KB, so a slot keeps this many.
_VIEWS = 64

#: What the host does for one piece, and what is queued on the stream for it.
Steps: TypeAlias = tuple[Callable[[], object], Callable[[], object]]


@dataclass(slots=True)
class Slot:
    backend: Backend
    memory: torch.Tensor | None = None
    views: dict[object, torch.Tensor] = field(default_factory=dict)
    #: After the last transfer that used it.
    busy: Event | None = None

    def wait(self) -> None:
        if self.busy is not None:
            self.busy._block()
            self.busy = None

    def view(
        self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> torch.Tensor:
        key = dtype, shape, strides
        if (view := self.views.get(key)) is None:
            with torch.inference_mode(False):  # It outlives the caller's mode.
                if self.memory is None:
                    self.memory = self.backend.empty_pinned((SLOT_BYTES,), torch.uint8)
                if len(self.views) >= _VIEWS:
                    self.views.clear()
                view = self.views[key] = self.memory.view(dtype).as_strided(shape, strides)
        return view


@functools.cache
def _free_rings(backend: Backend) -> list[list[Slot]]:
    return [[Slot(backend) for _ in range(_SLOTS)] for _ in range(_RINGS)]


def piece_bytes(nbytes: int) -> int:
    return min(SLOT_BYTES, max(_LEAST_PIECE_BYTES, nbytes // 4))


def pipeline(
    stream: Stream,
    pieces: Iterable[T],
    steps: Callable[[Slot, T], Steps],
    *,
    upload: bool,
) -> bool:
    """Moves each piece through a slot. False, with nothing done, if the pool is in use.

    On return the host's part is done, but the last uploads may not be.
    """
    free = _free_rings(stream._backend)
    try:
        ring = free.pop()
    except IndexError:
        return False
    try:
        _rotate(ring, stream, pieces, steps, upload)
    finally:
        free.append(ring)
    return True


def _rotate(
    ring: list[Slot],
    stream: Stream,
    pieces: Iterable[T],
    steps: Callable[[Slot, T], Steps],
    upload: bool,
) -> None:
    arriving: collections.deque[tuple[Slot, Callable[[], object]]] = collections.deque()
    for slot, piece in zip(itertools.cycle(ring), pieces):
        on_host, on_stream = steps(slot, piece)
        slot.wait()
        if upload:
            on_host()
        elif len(arriving) == len(ring):
            arriving.popleft()[1]()
        try:
            on_stream()
        finally:  # Ctrl-C may come when a transfer has just been queued.
            slot.busy = stream._mark()
        if not upload:
            arriving.append((slot, on_host))
    for slot, on_host in arriving:
        slot.wait()
        on_host()
