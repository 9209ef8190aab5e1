"""Whether views share bytes. Interleaved views, such as two columns of a matrix, do not."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

# Deciding is NP-hard. Slices take a few steps, and this many take some milliseconds.
_MOST_WORK = 1 << 16


class Footprint(NamedTuple):
    """The bytes of a view that is not empty: the address of the first, and strides in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Footprint:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return cls(tensor.data_ptr(), (*tensor.shape, size), (*strides, 1))

    def meets(self, other: Footprint, most_work: int = _MOST_WORK) -> bool:
        """Whether a byte is in both. Views that are too tangled to tell are said to meet."""
        try:
            return np.shares_memory(self._array(), other._array(), most_work)  # type: ignore[arg-type]
        except (RuntimeError, OverflowError):
            return True

    def _array(self) -> np.ndarray:
        """An array for numpy's solver, which never reads it."""
        interface = {
            "version": 3,
            "typestr": "|u1",
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether two positions of a view that is not empty are one element."""
    inner = Footprint(1, (), ())
    reach = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length == 1:
            continue
        if stride < reach:
            later = Footprint(1 + stride, (length - 1, *inner.shape), (stride, *inner.strides))
            if later.meets(inner):
                return True
        inner = Footprint(1, (length, *inner.shape), (stride, *inner.strides))
        reach += (length - 1) * stride
    return False
