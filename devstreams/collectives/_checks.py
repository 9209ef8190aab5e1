"""The arguments of a collective, checked before anything is queued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, cast

import torch

from devstreams._core import registry
from devstreams._core.arguments import describe, entries, integer
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.strides import Footprint, overlaps_itself
from devstreams._fork.stream_list import as_stream_list
from devstreams.backends.base import DeviceLike

#: One stream or None for each tensor, or None for all.
Streams: TypeAlias = Sequence[StreamLike | None] | None


def is_dense(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def not_dense(name: str, tensor: object) -> Exception:
    if not isinstance(tensor, torch.Tensor):
        return TypeError(f"{name} must be a tensor, not {describe(tensor)}")
    return ValueError(f"{name} must be a dense tensor with memory, and not quantized")


def shards_of(tensors: object) -> tuple[list[torch.Tensor], list[torch.device]]:
    """The tensors, which are all of one backend, and their devices."""
    if isinstance(tensors, torch.Tensor):
        raise TypeError(f"tensors must be a sequence of tensors, not {describe(tensors)}")
    shards = entries("tensors", tensors)
    if not shards:
        raise ValueError("tensors is empty")
    devices: list[torch.device] = []
    for position, shard in enumerate(shards):
        if not is_dense(shard):
            raise not_dense(f"tensors[{position}]", shard)
        devices.append(device := shard.device)
        if device != devices[0] and device.type != devices[0].type:
            raise ValueError(
                f"tensors[{position}] is on {device}, but tensors[0] is on {devices[0]}: they "
                "must be on one backend"
            )
    return shards, devices


def position_in(name: str, value: object, count: int, what: str) -> int:
    position = integer(name, value)
    if not -count <= position < count:
        raise IndexError(f"{name} is {position}, which is out of range for {count} {what}")
    return position % count


def check_alike(shards: list[torch.Tensor], except_dim: int | None = None) -> None:
    def outline(shape: torch.Size) -> list[int | None]:
        return [None if dim == except_dim else size for dim, size in enumerate(shape)]

    dtype, shape = shards[0].dtype, shards[0].shape
    for position, shard in enumerate(shards[1:], 1):
        if shard.dtype != dtype:
            raise ValueError(f"tensors[{position}] is {shard.dtype}, but tensors[0] is {dtype}")
        if shard.shape != shape and outline(shard.shape) != outline(shape):
            raise ValueError(
                f"tensors[{position}] has shape {tuple(shard.shape)}, but tensors[0] has "
                f"{tuple(shape)}"
            )


def writable(
    shards: list[torch.Tensor], devices: list[torch.device], source: int | None = None
) -> list[torch.Tensor]:
    """The tensors without their autograd history. Every one but the `source` will be written."""
    check_alike(shards)
    footprints = [_footprint(shard) for shard in shards] if shards[0].numel() else []
    for position, shard in enumerate(shards if footprints else ()):
        for earlier in range(position):
            if devices[earlier] == devices[position] and footprints[earlier].meets(
                footprints[position]
            ):
                raise ValueError(f"tensors[{position}] shares memory with tensors[{earlier}]")
        if position == source:
            continue
        if not shard.is_contiguous() and overlaps_itself(shard.shape, shard.stride()):
            raise ValueError(
                f"tensors[{position}] overlaps itself, as an expanded tensor does, so it cannot be "
                "written"
            )
        if shard.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"tensors[{position}] can be written only in inference mode")
    return [shard.detach() if shard.requires_grad else shard for shard in shards]


def _footprint(shard: torch.Tensor) -> Footprint:
    if shard.is_contiguous():
        return Footprint.spread(shard.data_ptr(), shard.nbytes)
    return Footprint.in_memory(shard)


def streams_for(streams: Streams, devices: Sequence[DeviceLike]) -> list[Stream]:
    """One stream for each device, all of one backend."""
    # The general conversion costs as much as a small copy, and one device needs little of it.
    alike = streams is None and devices and devices.count(devices[0]) == len(devices)
    if alike and isinstance(devices[0], torch.device):
        backend, index = registry.resolve(devices[0])
        return [backend.current(index)] * len(devices)
    members = cast("list[Stream]", list(as_stream_list(streams, devices)))
    if not members:
        raise ValueError("devices is empty")
    for position, member in enumerate(members):
        if member.device_type != members[0].device_type:
            raise ValueError(
                f"devices[{position}] is {member.device}, but devices[0] is {members[0].device}: "
                "they must be of one backend"
            )
    return members
