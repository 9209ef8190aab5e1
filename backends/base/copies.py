"""What a backend may supply to make copies fast: its limits, and its driver's calls."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from devstreams._core.strides import Layout

#: The directions, numbered as every vendor's runtime numbers them.
H2H, H2D, D2H, D2D = range(4)

Integers: TypeAlias = NDArray[np.int64]

_UNLIMITED = (1 << 63) - 1


class PagedCache(NamedTuple):
    """Where the blocks of a paged cache lie."""

    address: int
    blocks: int
    #: The bytes from each block to the next.
    step: int


class Limits(NamedTuple):
    """What an engine can do. Each set holds the directions that the primitive takes."""

    linear: frozenset[int] = frozenset()
    pitched: frozenset[int] = frozenset()
    batch: frozenset[int] = frozenset()
    #: Where our Triton kernel can copy. It also needs `mapped` and a `KernelLoader`.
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
    #: Whether torch queues a copy of any layout between two devices, without waiting for it.
    peers: bool = False
    #: Whether `linear` and `pitched` take pageable memory, which they may use at once.
    pageable: bool = False


class CopyEngine:
    """A backend's ways to move bytes. This one has none, so `Tensor.copy_` does every copy.

    A subclass overrides some primitives, and names them in `limits`. They queue work on `stream`,
    whose device may not be the current one, and check nothing. They are given the addresses of
    ranges that do not overlap, no size is 0, and the limits are kept. Each returns False if the
    driver does not take that copy, and another method then runs. `kind` is a direction.

    Where the host is the device, they are called in the stream's turn, and move the bytes at once.
    """

    limits = Limits()
    #: Assembly for the copy kernel that waits for a thread's earlier stores, and sets `$0`.
    fence = ""
    #: Whether a device tensor can be in a format of the vendor's, so that `is_tiled` must be asked.
    has_formats = False

    def is_tiled(self, tensor: torch.Tensor) -> bool:
        """Whether a device tensor's bytes lie otherwise than its strides say."""
        return False

    def pinned_range(self, address: int) -> range | None:
        """The piece of pinned memory that holds this byte, or None if the driver knows of none.

        Memory can be pinned in pieces, which a transfer may not cross. Where the driver never
        tells, a storage whose first byte is pinned counts as one piece.
        """
        return None

    def linear(self, stream: Any, kind: int, dst: int, src: int, nbytes: int) -> bool:
        """One range of `nbytes` bytes."""
        return False

    def pitched(
        self,
        stream: Any,
        kind: int,
        dst: int,
        src: int,
        dpitch: int,
        spitch: int,
        width: int,
        height: int,
    ) -> bool:
        """`height` rows of `width` bytes, at pitches of at least `width`."""
        return False

    def batch(
        self, stream: Any, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        """Many ranges, in any order. The arrays are contiguous, and are freed on return."""
        return False

    def indexed(
        self, block: Layout, dst: PagedCache, src: PagedCache, to: Integers, source: Integers
    ) -> bool:
        """Moves block `source[i]` to block `to[i]` at once. False leaves them to `batch`."""
        return False

    def mapped(self, stream: Any, address: int) -> int | None:
        """The address at which a kernel finds this byte of pinned memory, if it can."""
        return None
