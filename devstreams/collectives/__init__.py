"""Collectives within one process, with one tensor per stream. Devices may repeat.

Each call follows the work already queued on its streams and on the current streams, and all of
those follow it. `None`, for one stream or for all, is the current stream of the tensor's device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import torch

from devstreams._copies.copy import copy
from devstreams._core import containers, registry
from devstreams._core.arguments import describe, entries
from devstreams._core.eager import eager
from devstreams._core.lifetime import protect
from devstreams._core.stream import Stream
from devstreams._core.submit import submit
from devstreams.backends.base import DeviceLike
from devstreams.collectives import _checks as checks
from devstreams.collectives._checks import Streams
from devstreams.collectives._group import Group

__all__ = ["Streams", "all_reduce", "broadcast", "gather", "scatter"]


_STEPS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "sum": lambda total, term: total.add_(term),
    "prod": lambda total, term: total.mul_(term),
    "min": lambda total, term: torch.minimum(total, term, out=total),
    "max": lambda total, term: torch.maximum(total, term, out=total),
}
_OPS = "sum", "avg", "prod", "min", "max"


@eager
def broadcast(
    tensors: Sequence[torch.Tensor], root: int = 0, streams: Streams = None
) -> list[torch.Tensor]:
    """Copies `tensors[root]` into each of the others, and returns the tensors.

    They must have one shape and dtype. `streams` has one entry for each. Autograd does not see it.
    """
    given, devices = checks.shards_of(tensors)
    root = checks.position_in("root", root, len(given), "tensors")
    shards = checks.writable(given, devices, source=root)
    members = checks.streams_for(streams, devices)
    if root:
        shards, members = shards[root:] + shards[:root], members[root:] + members[:root]
    with Group(members, shards) as group:
        if group.is_local:
            for shard in shards[1:]:
                shard.copy_(shards[0])
        elif not _with_library("broadcast", shards, members):
            _copy_first(shards, members)
    return given


@eager
def all_reduce(
    tensors: Sequence[torch.Tensor],
    op: Literal["sum", "avg", "prod", "min", "max"] = "sum",
    streams: Streams = None,
) -> list[torch.Tensor]:
    """Replaces each tensor by the elementwise reduction of them all, and returns the tensors.

    They must have one shape and dtype. `streams` has one entry for each. Autograd does not see it.
    """
    given, devices = checks.shards_of(tensors)
    shards = checks.writable(given, devices)
    _check_reduction(op, shards[0].dtype)
    members = checks.streams_for(streams, devices)
    with Group(members, shards) as group:
        if group.is_local:
            _reduce_into_first(shards, op)
            for shard in shards[1:]:
                shard.copy_(shards[0])
        elif not _with_library(op, shards, members) and len(shards) > 1:
            _reduce_by_copies(shards, op, members)
    return given


@eager
def scatter(
    tensor: torch.Tensor, devices: Sequence[DeviceLike], dim: int = 0, streams: Streams = None
) -> list[torch.Tensor]:
    """Splits `tensor` as `Tensor.chunk` does, and returns a copy of one piece on each device.

    Where `chunk` makes too few pieces, the last are empty. `streams` has one entry for each
    device. If `tensor` is on the host, the call waits. Gradients flow through it.
    """
    if not checks.is_dense(tensor):
        raise checks.not_dense("tensor", tensor)
    dim = checks.position_in("dim", dim, tensor.dim(), "dimensions")
    members = checks.streams_for(streams, entries("devices", devices))
    group = Group(members, [tensor], tensor.device, "tensor is on")
    pieces = list(tensor.chunk(len(members), dim))
    while len(pieces) < len(members):
        pieces.append(tensor.narrow(dim, 0, 0))
    if group.is_local:
        with group:
            shards = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
        return _for_their_streams(shards, members)
    shards = [
        torch.empty(piece.shape, dtype=piece.dtype, device=member.device)
        for piece, member in zip(pieces, members, strict=True)
    ]
    with group:
        for shard, piece, member in zip(shards, pieces, members, strict=True):
            copy(shard, piece, stream=member)
    if (
        tensor.device == members[0].device
        and tensor.is_cpu
        and members[0].backend.is_pinned(tensor)
    ):
        members[0].synchronize()  # On the CPU backend, pinned memory plays the host's part.
    return _for_their_streams(shards, members)


@eager
def gather(
    tensors: Sequence[torch.Tensor], device: DeviceLike, dim: int = 0, streams: Streams = None
) -> torch.Tensor:
    """Returns `torch.cat(tensors, dim)` on `device`.

    `streams` has one entry for each tensor. If `device` is the host, the call waits. Gradients
    flow through it.
    """
    shards, devices = checks.shards_of(tensors)
    dim = checks.position_in("dim", dim, shards[0].dim(), "dimensions")
    checks.check_alike(shards, except_dim=dim)
    members = checks.streams_for(streams, devices)
    backend, index = registry.resolve(device)
    group = Group(members, shards, backend.devices[index], "device is")
    if group.is_local:
        with group:
            whole = torch.cat(shards, dim)
        return _for_all_streams(whole, members)
    shape = list(shards[0].shape)
    shape[dim] = sum(shard.size(dim) for shard in shards)
    whole = torch.empty(shape, dtype=shards[0].dtype, device=backend.devices[index])
    with group:
        start = 0
        for shard, member in zip(shards, members, strict=True):
            copy(whole.narrow(dim, start, shard.size(dim)), shard, stream=member)
            start += shard.size(dim)
    return _for_all_streams(whole, members)


def _for_their_streams(results: list[torch.Tensor], members: list[Stream]) -> list[torch.Tensor]:
    """The streams follow the call, so each may use its result with no further care."""
    for result, member in zip(results, members, strict=True):
        if result.device == member.device:
            protect(member, containers.memory_in(result))
    return results


def _for_all_streams(result: torch.Tensor, members: list[Stream]) -> torch.Tensor:
    return _for_their_streams([result] * len(members), members)[0]


def _reduce_by_copies(shards: list[torch.Tensor], op: str, members: list[Stream]) -> None:
    with members[0]:
        _reduce_into_first(shards, op)
    for member in members[1:]:
        member.wait_stream(members[0])
    _copy_first(shards, members)


def _copy_first(shards: list[torch.Tensor], members: list[Stream]) -> None:
    for shard, member in zip(shards[1:], members[1:], strict=True):
        copy(shard, shards[0], stream=member)


def _with_library(op: str, shards: list[torch.Tensor], members: list[Stream]) -> bool:
    work = members[0].backend.collective(op, shards, members)
    if work is None:
        return False
    # One call queues work on every stream, so each stream's submission encloses the next one's.
    for position, (shard, member) in enumerate(zip(shards, members, strict=True)):
        written = () if op == "broadcast" and position == 0 else (shard,)
        work = functools.partial(submit, member, op, work, (shard,), written)
    work()
    return True


def _reduce_into_first(shards: list[torch.Tensor], op: str) -> None:
    """On the current stream of the first tensor's device."""
    first = shards[0]
    terms = (_readable(term, first.device) for term in shards[1:])
    if op != "avg":
        for term in terms:
            _STEPS[op](first, term)
        return
    # The sum must not overflow where the average does not. Scaling by a power of two is exact.
    scale = 0.5 ** (len(shards) - 1).bit_length()
    total = first.to(torch.promote_types(first.dtype, torch.float32)).mul_(scale)
    for term in terms:
        total.add_(term.to(total.dtype), alpha=scale)
    first.copy_(total.div_(len(shards) * scale))


def _readable(term: torch.Tensor, device: torch.device) -> torch.Tensor:
    if term.device == device and not (term.is_conj() or term.is_neg()):
        return term
    local = torch.empty(term.shape, dtype=term.dtype, device=device)
    copy(local, term)
    return local


def _check_reduction(op: object, dtype: torch.dtype) -> None:
    if not isinstance(op, str):
        raise TypeError(f"op must be a string, not {describe(op)}")
    if op not in _OPS:
        raise ValueError(f"op is {op!r}: choose from {', '.join(_OPS)}")
    whole_numbers = not (dtype.is_floating_point or dtype.is_complex)
    if (op == "avg" and whole_numbers) or (op in ("min", "max") and dtype.is_complex):
        raise ValueError(f"op {op!r} is not defined for {dtype}")
