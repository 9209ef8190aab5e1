"""Checks the two index lists of `copy_blocks`."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Sequence, Sized
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray

from devstreams._core.arguments import describe
from devstreams._core.containers import memory_in
from devstreams._core.sentries import sentry_of
from devstreams.backends.base import Integers

#: A list, a tensor or an array, of integers.
IndexLike: TypeAlias = Sequence[int] | torch.Tensor | NDArray[np.integer[Any]]

# Up to here Python's own functions are quicker than numpy's.
_FEW = 32
# Marking is quicker than sorting, unless the marks would be this sparse.
_SPARSE = 64
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


def _from_sequence(name: str, index: Sequence[Any]) -> Integers:
    if len(index) and getattr(index[0], "dtype", type(index[0])) in (bool, torch.bool):
        raise TypeError(f"{name} must hold integers, but it is a mask")
    try:
        if len(index) > 8 * _FEW:  # Unsigned entries are twice as quick to fill.
            with contextlib.suppress(OverflowError):
                return np.array(array.array("I", index), _INT64)
        return np.frombuffer(array.array("q", index), _INT64)
    except TypeError as error:
        raise TypeError(f"{name} must hold integers: {error}") from None
    except OverflowError:
        raise IndexError(f"{name} holds an integer of more than 64 bits") from None


def check_tensor(name: str, index: torch.Tensor) -> None:
    if index.layout is not torch.strided:
        raise ValueError(f"{name} must be a dense tensor, not a {index.layout} one")
    if index.dtype not in _INTEGERS and index.numel():  # `torch.tensor([])` holds floats.
        raise TypeError(f"{name} must hold integers, not {index.dtype}")
    if index.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(index.shape)}")


def check_lengths(to: Sized, source: Sized) -> None:
    if len(to) != len(source):
        raise ValueError(f"dst_index has {len(to)} entries, but src_index has {len(source)}")


def without_skipped(dst_index: object, src_index: object) -> tuple[object, object]:
    """Where the host is the device, two tensors are device indices, in which -1 skips an entry."""
    if not (isinstance(dst_index, torch.Tensor) and isinstance(src_index, torch.Tensor)):
        return dst_index, src_index
    for storage in memory_in((dst_index, src_index)):  # Queued work may still be writing them.
        sentry_of(storage).wait_for_work()
    to, source = _as_array("dst_index", dst_index), _as_array("src_index", src_index)
    check_lengths(to, source)
    if min(to.min(initial=0), source.min(initial=0)) >= 0:
        return to, source
    kept = (to != -1) & (source != -1)
    return to[kept], source[kept]


def _as_array(name: str, index: object) -> Integers:
    """Its memory may be the caller's."""
    values: NDArray[Any]
    if type(index) is list:  # The tests below take as long as converting a short one.
        return _from_sequence(name, index)
    if isinstance(index, torch.Tensor):
        check_tensor(name, index)
        values = np.from_dlpack(index)  # `.numpy()` would make its storage unresizable.
    elif isinstance(index, np.ndarray):
        values = index
    elif isinstance(index, Sequence) and not isinstance(index, str | bytes | bytearray):
        return _from_sequence(name, index)
    else:
        raise TypeError(f"{name} must be a list or a tensor, not {describe(index)}")
    if values.dtype.kind not in "iu" and values.size:
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {values.shape}")
    return values.astype(np.int64, copy=False)


def _check_bounds(name: str, index: Integers, length: int) -> None:
    unsigned = index.view(_UINT64)  # A negative index becomes a very large one.
    if unsigned.item(unsigned.argmax()) >= length:  # `max` is slower to start.
        position = int(np.argmax(unsigned >= length))
        raise IndexError(
            f"{name}_index[{position}] is {index[position]}, but {name} has {length} blocks, "
            "numbered from 0"
        )


def _distinct(index: Integers, length: int) -> bool:
    if len(index) <= _FEW:
        return len(set(index.tolist())) == len(index)
    if length > _SPARSE * len(index):
        ordered = np.sort(index)
        return not np.count_nonzero(ordered[1:] == ordered[:-1])
    marks = np.zeros(length, np.bool_)
    marks[index] = True
    return bool(np.count_nonzero(marks) == len(index))


def checked(
    dst_index: object, src_index: object, dst_length: int, src_length: int
) -> tuple[Integers, Integers]:
    """Two arrays of one length, which may share the caller's memory."""
    to, source = _as_array("dst_index", dst_index), _as_array("src_index", src_index)
    check_lengths(to, source)
    if len(to):
        _check_bounds("dst", to, dst_length)
        _check_bounds("src", source, src_length)
        if not _distinct(to, dst_length):
            values, counts = np.unique(to, return_counts=True)
            raise ValueError(f"dst_index names block {values[counts > 1][0]} more than once")
    return to, source


def common(first: Integers, second: Integers) -> list[int]:
    """The indices that are in both."""
    if len(first) <= 12 * _FEW:
        return [*set(first.tolist()).intersection(second.tolist())]
    return cast("list[int]", first[np.isin(first, second)].tolist())


def runs(to: Integers, source: Integers) -> tuple[Integers, Integers, Integers]:
    """The first indices and the lengths of the stretches in which both lists count up by one."""
    first = np.ones(len(to) + 1, np.bool_)
    first[1:-1] = (to[1:] - to[:-1] != 1) | (source[1:] - source[:-1] != 1)
    edges = first.nonzero()[0]
    starts = edges[:-1]
    return to[starts], source[starts], edges[1:] - starts
