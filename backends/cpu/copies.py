"""Copies on the CPU, which a stream's worker does."""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING, cast

import numpy as np

from devstreams._copies.layout import Layout, addresses
from devstreams.backends.base.copies import H2H, Cache, CopyEngine, Integers, Limits

if TYPE_CHECKING:
    from devstreams._core.stream import Stream
    from devstreams.backends.base.backend import Backend
    from devstreams.backends.cpu.stream import CpuStream

_HOST = frozenset({H2H})
# All memory from an address on. ctypes keeps every array type, so there is one for all sizes.
_Memory = ctypes.c_char * (1 << 62)
# For rows this wide, a call for each costs less than a gather and a scatter.
_WIDE = 8192
# A gather this large stays in the cache until it is scattered.
_GATHER_BYTES = 1 << 18


def _rows(address: int, width: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """An array whose elements are whole rows, which numpy then moves with one `memmove` each."""
    memory = memoryview(_Memory.from_address(address))
    return np.ndarray(shape, np.dtype((np.void, width)), memory, strides=strides)


@functools.lru_cache(maxsize=1024)
def _arrays(block: Layout, dst: Cache, src: Cache) -> tuple[np.ndarray, np.ndarray, int]:
    """The two caches, and how many blocks to gather at a time. The arrays own no memory."""
    written, read = (
        _rows(address, block.width, (length, *block.shape[:-1]), (step, *strides[:-1]))
        for (address, length, step), strides in (
            (dst, block.strides(of_src=False)),
            (src, block.strides(of_src=True)),
        )
    )
    return written, read, max(1, _GATHER_BYTES // block.nbytes)


def _indexed(block: Layout, dst: Cache, src: Cache, to: Integers, source: Integers) -> None:
    width, axes = block
    if width >= _WIDE:
        (dst_start, _, dst_step), (src_start, _, src_step) = dst, src
        pairs = list(zip(to.tolist(), source.tolist(), strict=True))
        for dst_row, src_row in addresses(axes, dst_start, src_start):
            for i, j in pairs:
                ctypes.memmove(dst_row + i * dst_step, src_row + j * src_step, width)
        return
    written, read, count = _arrays(block, dst, src)
    # `take` and `put` are twice as quick on short rows, but would copy all of an array with gaps.
    gather = read.take if not axes and read.flags.c_contiguous else read.__getitem__
    puts = width > 16 and not axes and written.flags.c_contiguous
    for start in range(0, len(to), count):
        part = slice(start, start + count)
        if puts:
            written.put(to[part], gather(source[part]))
        else:
            written[to[part]] = gather(source[part])


class Engine(CopyEngine):
    # The width is that of numpy's largest element.
    limits = Limits(_HOST, pitched=_HOST, batch=_HOST, max_width=(1 << 31) - 1, operators=True)

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.defer = lambda stream, task, tensors: cast("CpuStream", stream)._submit(task, tensors)
        self.indexed = _indexed

    def linear(self, stream: Stream, kind: int, dst: int, src: int, nbytes: int) -> None:
        ctypes.memmove(dst, src, nbytes)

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
        _rows(dst, width, (height,), (dpitch,))[:] = _rows(src, width, (height,), (spitch,))
        return True

    def batch(
        self, stream: Stream, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        for arguments in zip(dsts.tolist(), srcs.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*arguments)
        return True
