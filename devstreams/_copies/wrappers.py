"""Tensor subclasses that wrap other tensors, such as `DTensor` and quantized weights."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

from devstreams._core import containers, private

Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]


def inner_pairs(dst: Any, src: Any) -> list[Pair] | None:
    """The tensors inside two wrappers, if copying those is all that `dst.copy_(src)` would do."""
    if not (hasattr(dst, "__tensor_flatten__") and type(dst) is type(src)):
        return None
    differentiated = (dst.requires_grad or src.requires_grad) and torch.is_grad_enabled()
    if differentiated or private.dual_level() >= 0 or private.in_transform():
        return None
    (names, context), (src_names, src_context) = dst.__tensor_flatten__(), src.__tensor_flatten__()
    if (names, dst.shape, dst.dtype) != (src_names, src.shape, src.dtype):
        return None
    if not _alike(_meaning(dst, context), _meaning(src, src_context)):
        return None
    pairs: list[Pair] = []
    for name in names:
        written, read = getattr(dst, name), getattr(src, name)
        if not (isinstance(written, torch.Tensor) and isinstance(read, torch.Tensor)):
            continue
        if (written.shape, written.dtype) != (read.shape, read.dtype):
            return None
        pairs += inner_pairs(written, read) or [(written.detach(), read.detach())]
    return pairs or None


def _meaning(wrapper: Any, context: object) -> object:
    """What the wrapper makes of its tensors, without what only says where they are."""
    if hasattr(wrapper, "placements") and hasattr(wrapper, "device_mesh"):
        return wrapper.placements, wrapper.device_mesh.mesh.tolist()
    return containers.rebuilt(context, lambda device: None, lambda x: type(x) is torch.device)


def _alike(first: object, second: object) -> bool:
    return not containers.tensors_in((first, second)) and first == second
