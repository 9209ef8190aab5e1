"""What a copy must know of many tensors, asked a question at a time so that the loops are C's."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from devstreams._copies import checks
from devstreams._copies.planner import Reach
from devstreams._core.containers import PLAIN, Memory
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream
from devstreams.backends.base import Integers

Tensors = list[torch.Tensor]
#: One boolean for each tensor.
Mask = Any

_Tensor, _Storage = torch.Tensor, torch.UntypedStorage
_HOST = torch.device("cpu")
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
nbytes_of, shape_of, dtype_of, device_of, _layout_of, requires_grad, _resize_of = map(
    operator.attrgetter,
    ("nbytes", "shape", "dtype", "device", "layout", "requires_grad", "resize_"),
)


def integers(values: Iterable[int]) -> Integers:
    return np.fromiter(values, np.int64)


def where(ask: Callable[[Any], object], items: list[Any]) -> Mask:
    return np.frombuffer(bytearray(map(ask, items)), np.bool_)  # type: ignore[arg-type]


def are_dense(tensors: Tensors) -> Mask:
    """Which are plain and strided. Only those can be asked the other questions."""
    if PLAIN.issuperset(map(type, tensors)) and {*map(_layout_of, tensors)} <= {torch.strided}:
        return np.ones(len(tensors), np.bool_)
    return where(lambda each: type(each) in PLAIN and each.layout is torch.strided, tensors)


def are_just_bytes(tensors: Tensors, dtypes: set[torch.dtype]) -> Mask:
    """Which dense ones are neither lazy, nor quantized, nor tracked. `dtypes` has all of theirs."""
    special = where(_Tensor.is_neg, tensors)
    if torch.is_grad_enabled():
        special |= where(requires_grad, tensors)
    if any(dtype.is_complex or dtype in _QUANTIZED for dtype in dtypes):
        special |= where(lambda each: each.is_conj() or each.is_quantized, tensors)
    return ~special


class Column:
    """Dense tensors, each of which spans one of `sizes` from its address."""

    def __init__(self, tensors: Tensors, sizes: Integers | int, stream: Stream) -> None:
        self.tensors, self._sizes, self._stream = tensors, sizes, stream
        self.addresses = integers(map(_Tensor.data_ptr, tensors))

    @functools.cached_property
    def storages(self) -> list[torch.UntypedStorage]:
        return [*map(_Tensor.untyped_storage, self.tensors)]

    @functools.cached_property
    def _bases(self) -> Integers:
        return integers(map(_Storage.data_ptr, self.storages))

    def sides(self) -> Integers:
        """0 for the host, 1 for the stream's device, and -1 for any other."""
        sides = {self._stream.device: 1, _HOST: 0}
        return integers(map(sides.get, map(device_of, self.tensors), itertools.repeat(-1)))

    def are_addressable(self) -> Mask:
        """Which lie inside their storages, as their strides say."""
        backend = self._stream._backend
        ends = self._bases + integers(map(_Storage.nbytes, self.storages))
        usable = (self._bases != 0) & (self.addresses + self._sizes <= ends)
        for position in np.flatnonzero(usable) if backend.copy_engine.has_formats else ():
            usable[position] = not checks.is_tiled(backend, self.tensors[position])
        return usable

    def reach(self, wanted: Mask) -> Integers:
        """How a kernel gets at the `wanted` ones, which are addressable and on the host."""
        sentries = map(_resize_of, self.storages)
        mapped = integers(map(getattr, sentries, itertools.repeat("mapped"), itertools.repeat(0)))
        reach = np.where(wanted, Reach.DIRECT, Reach.IN_PIECES)
        unknown = np.flatnonzero(wanted & (mapped != self._bases))
        pinned = where(
            self._stream._backend.is_pinned, [self.tensors[at] for at in unknown.tolist()]
        )
        reach[unknown[~pinned]] = Reach.PAGEABLE
        for position in unknown[pinned].tolist():
            reach[position] = self._first_reach(position)
        return reach

    def _first_reach(self, position: int) -> Reach:
        stream, tensor, storage = self._stream, self.tensors[position], self.storages[position]
        backend, address = stream._backend, tensor.data_ptr()
        span = self._sizes if isinstance(self._sizes, int) else int(self._sizes[position])
        reach, engine = checks.reach_of(backend, tensor, span), backend.copy_engine
        if reach is not Reach.DIRECT:
            return reach
        if engine.limits.kernel and engine.mapped(stream, address) != address:
            return Reach.IN_PIECES
        if (sentry := sentry_of(storage)).pinned:
            sentry.mapped = storage.data_ptr()
        return reach

    def picked(self, mask: list[bool]) -> tuple[torch.Tensor, ...]:
        return (*itertools.compress(self.tensors, mask),)

    def memory(self, mask: list[bool]) -> Memory:
        return dict(itertools.compress(zip(self.storages, self.tensors, strict=True), mask))
