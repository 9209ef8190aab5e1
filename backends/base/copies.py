"""What a backend supplies so that copies run on it: its limits, and its driver's calls."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

if TYPE_CHECKING:
    from devstreams._copies.layout import Layout
    from devstreams._core.stream import Stream
    from devstreams.backends.base.backend import Backend

#: The directions, numbered as every vendor's runtime numbers them.
H2H, H2D, D2H, D2D = range(4)
KINDS = ("h2h", "h2d", "d2h", "d2d")

Integers: TypeAlias = NDArray[np.int64]
#: The address of the first block, the number of blocks, and the bytes from each to the next.
Cache: TypeAlias = tuple[int, int, int]

_UNLIMITED = (1 << 63) - 1


class Limits(NamedTuple):
    """What an engine can do. Each set holds the directions that the primitive takes."""

    linear: frozenset[int]
    pitched: frozenset[int] = frozenset()
    batch: frozenset[int] = frozenset()
    kernel: frozenset[int] = frozenset()
    max_width: int = _UNLIMITED
    max_height: int = _UNLIMITED
    max_pitch: int = _UNLIMITED
    #: The entries in the first call of a batch. Each later call has twice as many, up to the most.
    first_batch: int = _UNLIMITED
    max_batch: int = _UNLIMITED
    #: A pitched upload is many times slower unless both pitches are multiples of this.
    fast_pitch: int = 1
    #: Whether the device's operators convert and index every dtype just as the host's do.
    operators: bool = False
    #: Whether torch queues a copy between two devices without waiting for it.
    peers: bool = False
    #: Whether `linear` and `pitched` take pageable memory, which they may use at once.
    pageable: bool = False


class CopyEngine(abc.ABC):
    """The primitives queue work on `stream` and check nothing.

    They are given the addresses of ranges that do not overlap. No size is 0, and the limits are
    kept. The stream's device may not be the current one.
    """

    limits: Limits
    #: Assembly for the copy kernel that waits for a thread's earlier stores, and sets `$0`.
    fence = ""
    #: Whether a device tensor's bytes lie as its strides say, if the vendor has other formats.
    is_plain: Callable[[torch.Tensor], bool] | None = None
    #: Where the host does the copying: `defer(stream, task, tensors)` runs `task` in stream order,
    #: and the primitives, which only such a task calls, move their bytes at once.
    defer: Callable[[Stream, Callable[[], object], Sequence[torch.Tensor]], None] | None = None
    #: Where the host does the copying: `indexed(block, dst, src, to, source)` moves block
    #: `source[i]` to block `to[i]`.
    indexed: Callable[[Layout, Cache, Cache, Integers, Integers], None] | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        #: It is given no tensor with a lazy sign, and none under a transform of `torch.func`.
        self.record_stream = backend.record_stream

    @abc.abstractmethod
    def linear(self, stream: Stream, kind: int, dst: int, src: int, nbytes: int) -> None:
        """One range, or `DriverError`."""

    def pitched(
        self,
        stream: Stream,
        kind: int,
        dst: int,
        src: int,
        dpitch: int,
        spitch: int,
        width: int,
        height: int,
    ) -> bool:
        """Rows at pitches of at least `width`. False if the driver does not take this copy."""
        return False

    def batch(
        self, stream: Stream, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        """Many ranges, in any order. False if the driver does not take this copy.

        The arrays are contiguous, and are freed on return.
        """
        return False

    def mapped(self, stream: Stream, address: int) -> int | None:
        """The address at which a kernel finds this byte of pinned memory, if it can."""
        return None
