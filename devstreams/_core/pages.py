"""Host pages straight from the system, for a large pinned buffer."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import threading
from collections.abc import Iterator
from ctypes import c_int, c_long, c_size_t, c_void_p

import torch

#: The running kernel's version.
LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))

_HUGE_PAGE, _SHARE = 2 << 20, 32 << 20
_MOST_THREADS = 16
# From Linux's mman-common.h. It has the second from 6.1.
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = c_void_p, c_size_t, c_int
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p


def advise(span: range, advice: int) -> bool:
    """`madvise` for the pages that hold these addresses, without the GIL."""
    start = span.start - span.start % mmap.PAGESIZE
    return not _libc.madvise(start, span.stop - start, advice)


class Pages:
    """`nbytes` of memory, which go back to the system with this object and its tensors.

    They are a shared mapping, as a driver's pinned memory is. So `os.fork` does not copy them, and
    cannot part the process from the pages that the device uses.
    """

    def __init__(self, nbytes: int) -> None:
        try:
            self._mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
            first = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
            self._offset = -first % _HUGE_PAGE
            start = first + self._offset
            # A shared mapping has huge pages only if it starts on one, which is left to us.
            access = mmap.PROT_READ | mmap.PROT_WRITE
            flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if _libc.mmap(start, nbytes, access, flags, -1, 0) != start:
                raise OSError(os.strerror(ctypes.get_errno()))
        except (OSError, OverflowError) as error:
            raise torch.OutOfMemoryError(f"the host cannot give {nbytes} bytes: {error}") from None
        self.span = range(start, start + nbytes)
        self._populate()

    def tensor(self) -> torch.Tensor:
        """Its bytes, in a new storage."""
        size, offset = len(self.span), self._offset
        return torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=offset)

    def _populate(self) -> None:
        """A driver would do this on one thread, in small pages."""
        shares = iter([self.span[at : at + _SHARE] for at in range(0, len(self.span), _SHARE)])

        threads = []
        with contextlib.suppress(RuntimeError):  # This thread can do it all.
            for _ in range(min(_MOST_THREADS, len(os.sched_getaffinity(0))) - 1):
                thread = threading.Thread(None, self._take, "devstreams-pages", (shares,))
                thread.start()
                threads.append(thread)
        self._take(shares)
        for thread in threads:
            thread.join()

    def _take(self, shares: Iterator[range]) -> None:
        """A method, so that a thread keeps the mapping even if Ctrl-C ends the caller."""
        for share in shares:
            _populate(share)


def _populate(share: range) -> None:
    for address in share[::_HUGE_PAGE]:  # A huge page must have a small one to start from.
        ctypes.memset(address, 0, 1)
    if not advise(share, _MADV_COLLAPSE):
        ctypes.memset(share.start, 0, len(share))
