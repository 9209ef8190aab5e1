"""Keeps our threads from parsing Python source at the same time, where that can fail.

Python 3.11 before 3.11.8 shares the depth counter of `ast.parse` between threads, and raises
`SystemError` if a garbage collection lets two interleave (CPython's gh-106905). A retry would not
do, since a failed parse leaves a Triton function with a false cache key.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading

_PARSES_CLASH = (3, 11) <= sys.version_info < (3, 11, 8)
_lock = threading.RLock()


def turn() -> contextlib.AbstractContextManager[object]:
    """Hold it around any call that parses a Triton function."""
    return _lock if _PARSES_CLASH else contextlib.nullcontext()


def _renew_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_in_child)
