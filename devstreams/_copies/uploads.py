"""Moves one batch to a device, on a side stream."""

from __future__ import annotations

import collections
import copy as copying
import enum
import numbers
import pathlib
from typing import Any, NamedTuple

import numpy as np
import torch

from devstreams._copies.copy import copy
from devstreams._core import containers
from devstreams._core.event import Event
from devstreams._core.stream import Stream

_BUFFERS = np.ndarray, bytearray
_IMMUTABLE = str, bytes, numbers.Number, np.generic, enum.Enum, pathlib.PurePath, range, slice, type


class Upload(NamedTuple):
    batch: Any
    #: The new memory, which belongs to the side stream.
    storages: list[torch.UntypedStorage]
    done: Event
    #: Whether the batch holds an object that its source may change when it is asked for the next.
    shares_with_source: bool


def upload(batch: object, stream: Stream, *, refilled: bool) -> Upload:
    """`refilled` says that the source may write to the batch later, so nothing may be shared."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    moved: dict[object, tuple[object, object]] = {}
    shared: list[object] = []

    def move(item: Any) -> object:
        if _can_upload(item, stream):
            with stream:
                pairs.append((torch.empty_like(item, device=stream.device), item))
            return pairs[-1][0]
        if isinstance(item, _BUFFERS):
            return copying.copy(item) if refilled else item
        if isinstance(item, torch.Tensor):
            return item.to(stream.device, copy=refilled)
        result = item.to(stream.device) if _moves_itself(item) else item
        if refilled and _shares(result, item):
            shared.append(item)
        return result

    def move_once(item: Any) -> object:
        key = _identity(item) if _can_upload(item, stream) else id(item)
        if key not in moved:
            moved[key] = move(item), item
        return moved[key][0]

    result = containers.rebuilt(batch, move_once, _is_leaf)
    queued = []
    for dst, src in pairs:
        # No queued work writes pageable memory, so the host need not wait for the consumer's.
        lazy = src.is_conj() or src.is_neg()
        if src.is_cpu and not (lazy or dst.is_cpu or stream._backend.is_pinned(src)):
            with stream:
                copy(dst, src)
        else:
            queued.append((dst, src))
    for dst, src in queued:
        copy(dst, src, stream=stream)
    storages = [dst.untyped_storage() for dst, _ in pairs]
    return Upload(result, storages, stream.record_event(), bool(shared))


def _moves_itself(item: object) -> bool:
    """A tensor, or anything else with a `to` method, unless it is a dictionary."""
    has_method = callable(getattr(type(item), "to", None))
    return has_method and not isinstance(item, dict | collections.UserDict)


def _is_leaf(item: object) -> bool:
    if type(item) in containers.SCALARS or isinstance(item, _IMMUTABLE):
        return False
    return _moves_itself(item) or containers.opened(item) is None


def _can_upload(item: Any, stream: Stream) -> bool:
    return (
        type(item) is torch.Tensor
        and item.layout is torch.strided
        and not (item.is_nested or item.is_quantized or item.requires_grad)
        and (item.is_cpu or not stream._backend.is_host)  # The host's stream cannot read a device.
    )


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tied tensors, such as two entries of a state dict."""
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), *view, tensor.is_conj(), tensor.is_neg()


def _shares(result: object, item: object) -> bool:
    if result is item:
        return True
    mine, its = (containers.memory_in(each, attributes=True) for each in (result, item))
    return not mine.keys().isdisjoint(its)
