"""Collectives within one process, with one tensor per stream. Devices may repeat.

Each call follows the work already queued on its streams and on the current streams, and all of
those follow it. `None`, for one stream or for all, is the current stream of the tensor's device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from devstreams._copies.copy import copy
from devstreams._core import registry
from devstreams._core.arguments import describe
from devstreams._core.eager import eager
from devstreams._core.lifetime import protect
from devstreams._core.observer import observers
from devstreams._core.stream import Stream
from devstreams._fork.stream_list import _entries
from devstreams.backends.base.backend import DeviceLike
from devstreams.collectives import _checks as checks
from devstreams.collectives._checks import Streams

__all__ = ["all_reduce", "broadcast", "gather", "scatter"]


_STEPS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "sum": lambda total, term: total.add_(term),
    "avg": lambda total, term: total.add_(term),
    "prod": lambda total, term: total.mul_(term),
    "min": lambda total, term: torch.minimum(total, term, out=total),
    "max": lambda total, term: torch.maximum(total, term, out=total),
}


@eager
def broadcast(
    tensors: Sequence[torch.Tensor], root: int = 0, streams: Streams = None
) -> list[torch.Tensor]:
    """Copies `tensors[root]` into each of the others, and returns the tensors."""
    given, devices = checks.shards_of(tensors)
    root = checks.position_in("root", root, len(given), "tensors")
    shards = checks.writable(given, devices, source=root)
    lanes = checks.lanes_for(streams, devices)
    if root:
        shards, lanes = shards[root:] + shards[:root], lanes[root:] + lanes[:root]
    with _Group(lanes, shards) as group:
        if group.is_local:
            for shard in shards[1:]:
                shard.copy_(shards[0])
        elif not _with_library("broadcast", shards, lanes):
            _copy_first(shards, lanes)
    return given


@eager
def all_reduce(
    tensors: Sequence[torch.Tensor],
    op: Literal["sum", "avg", "prod", "min", "max"] = "sum",
    streams: Streams = None,
) -> list[torch.Tensor]:
    """Replaces each tensor by the elementwise reduction of them all, and returns the tensors."""
    given, devices = checks.shards_of(tensors)
    shards = checks.writable(given, devices)
    _check_reduction(op, shards[0].dtype)
    lanes = checks.lanes_for(streams, devices)
    with _Group(lanes, shards) as group:
        if group.is_local:
            _reduce_into_first(shards, op)
            for shard in shards[1:]:
                shard.copy_(shards[0])
        elif not _with_library(op, shards, lanes):
            _reduce_by_copies(shards, op, lanes)
    return given


@eager
def scatter(
    tensor: torch.Tensor, devices: Sequence[DeviceLike], dim: int = 0, streams: Streams = None
) -> list[torch.Tensor]:
    """Splits `tensor` as `Tensor.chunk` does, and returns a copy of one piece on each device.

    Where `chunk` makes too few pieces, the last are empty.
    """
    if not checks.is_dense(tensor):
        raise checks.not_dense("tensor", tensor)
    dim = checks.position_in("dim", dim, tensor.dim(), "dimensions")
    lanes = checks.lanes_for(streams, _entries("devices", devices))
    group = _Group(lanes, [tensor], tensor.device, "tensor is on")
    pieces = list(tensor.chunk(len(lanes), dim))
    while len(pieces) < len(lanes):
        pieces.append(tensor.narrow(dim, 0, 0))
    if group.is_local:
        with group:
            return [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
    shards = [
        torch.empty(piece.shape, dtype=piece.dtype, device=lane.device)
        for piece, lane in zip(pieces, lanes, strict=True)
    ]
    with group:
        for shard, piece, lane in zip(shards, pieces, lanes, strict=True):
            copy(shard, piece, stream=lane)
    if tensor.device == lanes[0].device and tensor.is_cpu and lanes[0].backend.is_pinned(tensor):
        lanes[0].synchronize()  # On the CPU backend, pinned memory plays the host's part.
    return shards


@eager
def gather(
    tensors: Sequence[torch.Tensor], device: DeviceLike, dim: int = 0, streams: Streams = None
) -> torch.Tensor:
    """Returns `torch.cat(tensors, dim)` on `device`."""
    shards, devices = checks.shards_of(tensors)
    dim = checks.position_in("dim", dim, shards[0].dim(), "dimensions")
    checks.check_alike(shards, except_dim=dim)
    lanes = checks.lanes_for(streams, devices)
    backend, index = registry.resolve(device)
    group = _Group(lanes, shards, backend.devices[index], "device is")
    if group.is_local:
        with group:
            return torch.cat(shards, dim)
    shape = list(shards[0].shape)
    shape[dim] = sum(shard.size(dim) for shard in shards)
    whole = torch.empty(shape, dtype=shards[0].dtype, device=backend.devices[index])
    with group:
        start = 0
        for shard, lane in zip(shards, lanes, strict=True):
            copy(whole.narrow(dim, start, shard.size(dim)), shard, stream=lane)
            start += shard.size(dim)
    return whole


# Queueing


class _Group:
    """The streams of one collective. As a block, it has a barrier at each end.

    Between the barriers any of the streams may do the work. So where one device holds all the
    `inputs` and results (`is_local`), torch's own operators do it on that device's current stream.
    `other` is a further device that the call touches, and `subject` names it in an error.
    """

    __slots__ = ("_current", "_hub", "_inputs", "_on_host", "_others", "is_local")

    def __init__(
        self,
        lanes: list[Stream],
        inputs: list[torch.Tensor],
        other: torch.device | None = None,
        subject: str = "",
    ) -> None:
        backend, index = lanes[0]._backend, lanes[0]._key[1]
        indices = {lane._key[1] for lane in lanes}
        self._on_host = False
        if other is not None and other != backend.devices[index]:
            if other.type not in ("cpu", backend.device_type):
                raise ValueError(
                    f"{subject} {other}, which the {backend.name} backend's streams cannot reach"
                )
            self._on_host = other.type != backend.device_type
            if not self._on_host:
                indices.add(backend.index_of(other))
        self._inputs = inputs
        self.is_local = len(lanes) > 1 and len(indices) == 1 and not self._on_host
        for tensor in inputs:
            if tensor.is_conj() or tensor.is_neg():  # One vendor's operators ignore these flags.
                self.is_local = False
        self._current = current = backend.current(-1)
        self._hub = hub = current if current._key[1] == index else backend.current(index)
        others = {stream._key: stream for stream in (current, *lanes)}
        if len(indices) > 1:
            others.update({stream._key: stream for stream in map(backend.current, indices)})
        others.pop(hub._key, None)
        self._others = others.values()

    def __enter__(self) -> _Group:
        if (self._others or self._on_host) and self._current._capturing():
            if self._on_host:
                raise RuntimeError(
                    "a collective with a host tensor waits, so it cannot be captured"
                )
            # A stream in a capture may wait only for streams that are in it too.
            for stream in (self._hub, *self._others):
                stream.wait_stream(self._current)
        for stream in self._others:
            self._hub.wait_stream(stream)
        if not self.is_local:
            for stream in self._others:
                stream.wait_stream(self._hub)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.is_local:
            _protect(self._hub, self._inputs)
        else:
            for stream in self._others:
                self._hub.wait_stream(stream)
        for stream in self._others:
            stream.wait_stream(self._hub)
        if self._on_host:  # The host is that tensor's stream: it may read or overwrite it next.
            self._hub.synchronize()


def _protect(stream: Stream, tensors: list[torch.Tensor]) -> None:
    protect(stream, tensors)
    for observer in observers:
        observer.protected(stream, tensors)


def _reduce_by_copies(shards: list[torch.Tensor], op: str, lanes: list[Stream]) -> None:
    with lanes[0]:
        _reduce_into_first(shards, op)
    _protect(lanes[0], [shard for shard in shards if shard.device == shards[0].device])
    for lane in lanes[1:]:
        lane.wait_stream(lanes[0])
    _copy_first(shards, lanes)


def _copy_first(shards: list[torch.Tensor], lanes: list[Stream]) -> None:
    for shard, lane in zip(shards[1:], lanes[1:], strict=True):
        copy(shard, shards[0], stream=lane)


def _with_library(op: str, shards: list[torch.Tensor], lanes: list[Stream]) -> bool:
    if not lanes[0].backend.collective(op, shards, lanes):
        return False
    for position, (shard, lane) in enumerate(zip(shards, lanes, strict=True)):
        written = () if op == "broadcast" and position == 0 else (shard,)
        torch.autograd.graph.increment_version(written)
        protect(lane, (shard,))
        for observer in observers:
            observer.began(lane, op, (shard,), written)
            observer.ended(lane)
    return True


def _reduce_into_first(shards: list[torch.Tensor], op: str) -> None:
    """On the current stream of the first tensor's device."""
    total, device = shards[0], shards[0].device
    for term in shards[1:]:
        if term.device != device or term.is_conj() or term.is_neg():
            local = torch.empty(term.shape, dtype=term.dtype, device=device)
            copy(local, term)
            term = local
        _STEPS[op](total, term)
    if op == "avg":
        total.div_(len(shards))


def _check_reduction(op: object, dtype: torch.dtype) -> None:
    if not isinstance(op, str):
        raise TypeError(f"op must be a string, not {describe(op)}")
    if op not in _STEPS:
        raise ValueError(f"op is {op!r}: choose from {', '.join(_STEPS)}")
    whole_numbers = not (dtype.is_floating_point or dtype.is_complex)
    if (op == "avg" and whole_numbers) or (op in ("min", "max") and dtype.is_complex):
        raise ValueError(f"op {op!r} is not defined for {dtype}")
