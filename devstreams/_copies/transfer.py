"""`transfer`: a nest's tensors as new ones on another device."""

from __future__ import annotations

import collections
import copy as copying
import enum
import functools
import numbers
import pathlib
from typing import Any, TypeVar

import numpy as np
import torch

from devstreams._copies import gradients
from devstreams._copies.methods.operators import selected
from devstreams._copies.nests.batch import Batch
from devstreams._copies.nests.clashes import view_of
from devstreams._copies.nests.pairs import Gathered, refuse_a_cycle
from devstreams._core import containers, registry
from devstreams._core.eager import eager
from devstreams._core.lifetime import hold, lend
from devstreams._core.observer import observers
from devstreams._core.selection import current_stream, order_after_current
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._fork.branch import Branch
from devstreams.backends.base import DeviceLike

T = TypeVar("T")

_BUFFERS = np.ndarray, bytearray
_IMMUTABLE = str, bytes, numbers.Number, np.generic, enum.Enum, pathlib.PurePath, range, slice, type


class Transfer(Branch[T]):
    """A branch whose work is one batch of copies. Its device memory belongs to its stream.

    `refilled` says that the source may write to `value` later, so nothing may be shared with it.
    """

    #: Whether the result holds an object that the source may change when it refills `value`.
    shares_with_source = False
    #: Whether a tensor that is already on the device is copied, whatever its kind.
    _anew = False

    def __init__(self, value: T, device: torch.device, stream: Stream, refilled: bool) -> None:
        self._stream, self._side, self._device, self._refilled = stream, stream, device, refilled
        self._to_host = device.type == "cpu" and not stream._backend.is_host
        leaves: list[Any] = []
        try:
            build = containers.taken_apart(value, _is_leaf, leaves)
        except RecursionError:
            refuse_a_cycle(value)
            raise
        sources = self._copied_by_us(leaves)
        identities = _identities(sources)
        distinct = dict(zip(identities, sources, strict=True))
        with selected(stream):
            empty = functools.partial(torch.empty_like, device=device, pin_memory=self._to_host)
            made = dict(zip(distinct, map(empty, distinct.values()), strict=True))
        self._made = [*made.values()]
        pairs = Gathered(self._made, [*distinct.values()], value)
        moved = dict(zip(map(id, sources), map(made.get, identities), strict=True))
        batch = Batch(pairs, stream, fresh=True)
        for leaf in leaves if len(leaves) > len(sources) else ():
            if id(leaf) not in moved:
                moved[id(leaf)] = self._move(leaf)
        self._result = build(map(moved.get, map(id, leaves)))
        try:
            self._done = batch.queue(stream, ordered=True)
        finally:
            if self._to_host:
                self._keep_results(stream)

    def _keep_results(self, stream: Stream) -> None:
        """No stream owns host memory, and the branch may be dropped before the work is done."""
        if not stream._capturing():
            hold(stream, self._made, stream._mark())
        for observer in observers:
            observer.protected(stream, map(torch.Tensor.untyped_storage, self._made))

    def _copied_by_us(self, leaves: list[Any]) -> list[torch.Tensor]:
        tracked, reads_devices = torch.is_grad_enabled(), not self._side._backend.is_host
        return [
            item
            for item in leaves
            if _is_plain(item)
            and not (item.is_quantized or (tracked and item.requires_grad))
            and (reads_devices or item.is_cpu or item.is_meta)
        ]

    def _move(self, item: Any) -> Any:
        """Anything but a plain tensor moves itself, on the current stream."""
        if isinstance(item, _BUFFERS):
            return copying.copy(item) if self._refilled else item
        if self._changes_devices(item):
            return gradients.sent(self._side._backend, item, self._device, queued=False)
        if isinstance(item, torch.Tensor):
            return item.to(self._device, copy=self._refilled or self._anew)
        result = item.to(self._device) if _moves_itself(item) else item
        self.shares_with_source |= self._refilled and _shares(result, item)
        return result

    def _changes_devices(self, item: Any) -> bool:
        """Whether it is a plain tensor on another of the backend's devices, with no direct way."""
        if not _is_plain(item):
            return False
        across = item.device.type == self._device.type != "cpu" and item.device != self._device
        return across and not self._side._backend.copy_engine.limits.peers

    def _join(self, stream: Stream, target: Stream, *others: Stream) -> None:
        if self._to_host:
            if not self._done.query():
                self._done.synchronize()
            return
        for each in (target, *others):
            each._wait_for(self._done)
        if target is not stream._shared:
            lend(stream, map(torch.Tensor.untyped_storage, self._made), target)


class _NewTensors(Transfer[T]):
    _anew = True


@eager
def transfer(value: T, device: DeviceLike, *, stream: StreamLike | None = None) -> Branch[T]:
    """Queues copies of the tensors in `value` to new ones on `device`, in the same containers.

    `join()` on the result gives them, once it has made the current stream wait. Tensors that arrive
    on the host are pinned, and for those `join()` waits on the host. `await` gives them too.

    Tied tensors stay tied. A tensor whose gradient is recorded, a subclass, and any other object
    with a `to` method are moved by that method, on the current stream, and are not pinned. `stream`
    is as in `copy`.
    """
    backend, index = registry.resolve(device)
    there = backend.devices[index]
    if stream is not None:
        target = as_stream(stream, None if backend.is_host else there)
    elif backend.is_host:
        leaves = containers.tensors_in(value)
        away = (leaf.device for leaf in leaves if not (leaf.is_cpu or leaf.is_meta))
        target = current_stream(next(away, there))
    else:
        target = backend.current(index)
    branch = _NewTensors(value, there, target, refilled=False)
    if stream is not None:
        order_after_current(target)  # Pageable memory did not need it.
    return branch


def _is_plain(item: Any) -> bool:
    return type(item) in containers.PLAIN and item.layout is torch.strided and not item.is_nested


def _moves_itself(item: object) -> bool:
    """A tensor, or anything else with a `to` method, unless it is a dictionary."""
    has_method = callable(getattr(type(item), "to", None))
    return has_method and not isinstance(item, dict | collections.UserDict)


def _is_leaf(item: object) -> bool:
    if type(item) is torch.Tensor:
        return True
    if type(item) in containers.SCALARS or isinstance(item, _IMMUTABLE):
        return False
    return _moves_itself(item) or containers.opened(item) is None


def _identities(tensors: list[torch.Tensor]) -> list[Any]:
    addresses = [*map(torch.Tensor.data_ptr, tensors)]
    if len(set(addresses)) == len(addresses):
        return addresses
    return [view_of(each) if at else id(each) for at, each in zip(addresses, tensors, strict=True)]


def _shares(result: object, item: object) -> bool:
    if result is item:
        return True
    mine, its = (containers.memory_in(each, attributes=True) for each in (result, item))
    return not mine.keys().isdisjoint(its)
