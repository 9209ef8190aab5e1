"""Copies on the CPU, which a stream's worker does."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from devstreams.backends.base import (
    H2H,
    CopyEngine,
    Integers,
    Layout,
    Limits,
    PagedCache,
    addresses,
)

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


def _blocks(cache: PagedCache, block: Layout, *, of_src: bool) -> np.ndarray:
    """The rows of a whole cache. The array owns no memory."""
    shape, strides = block.shape[:-1], block.strides(of_src=of_src)[:-1]
    return _rows(cache.address, block.width, (cache.blocks, *shape), (cache.step, *strides))


class CpuCopyEngine(CopyEngine):
    # The width is that of numpy's largest element.
    limits = Limits(_HOST, pitched=_HOST, batch=_HOST, max_width=(1 << 31) - 1, operators=True)

    def linear(self, stream: Any, kind: int, dst: int, src: int, nbytes: int) -> bool:
        ctypes.memmove(dst, src, nbytes)
        return True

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
        _rows(dst, width, (height,), (dpitch,))[:] = _rows(src, width, (height,), (spitch,))
        return True

    def batch(
        self, stream: Any, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        for arguments in zip(dsts.tolist(), srcs.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*arguments)
        return True

    def indexed(
        self, block: Layout, dst: PagedCache, src: PagedCache, to: Integers, source: Integers
    ) -> bool:
        width, axes = block
        if width >= _WIDE:
            pairs = list(zip(to.tolist(), source.tolist(), strict=True))
            for dst_row, src_row in addresses(axes, dst.address, src.address):
                for i, j in pairs:
                    ctypes.memmove(dst_row + i * dst.step, src_row + j * src.step, width)
            return True
        written, read = _blocks(dst, block, of_src=False), _blocks(src, block, of_src=True)
        count = max(1, _GATHER_BYTES // block.nbytes)
        # `take` and `put` are twice as quick on short rows, but copy all of an array with gaps.
        gather: Any = read.take if not axes and read.flags.c_contiguous else read.__getitem__
        puts = width > 16 and not axes and written.flags.c_contiguous
        for start in range(0, len(to), count):
            part = slice(start, start + count)
            if puts:
                written.put(to[part], gather(source[part]))
            else:
                written[to[part]] = gather(source[part])
        return True
