"""Views of a copy's tensors, for the methods that use torch's operators."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from devstreams._copies.packing import packing
from devstreams._core.strides import Layout

# Torch has no integer of 16 bytes, but copies a complex number's bits as they are.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def as_words(
    layout: Layout, word: int, dst: torch.Tensor, src: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of `layout`, from each tensor's first element, as integers of `word` bytes."""
    shape = (*layout.shape[:-1], layout.width // word)

    def view(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        first = tensor.as_strided((max(1, word // tensor.itemsize),), (1,)).view(WORDS[word])
        return first.as_strided(shape, (*(stride // word for stride in strides[:-1]), 1))

    return view(dst, layout.strides(of_src=False)), view(src, layout.strides(of_src=True))


def pieces(
    host: torch.Tensor, device: torch.Tensor, most: int, cover: int = 1
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cuts two tensors of one shape so that each piece of `host` packs into `most` elements."""
    shape, strides = host.shape, host.stride()
    size = packing(shape, strides, cover).size
    if size <= most:
        yield host, device
        return
    axis = max(range(len(shape)), key=lambda axis: strides[axis] if shape[axis] > 1 else 0)
    count = max(1, shape[axis] * most // size)
    for pair in zip(host.split(count, axis), device.split(count, axis), strict=True):  # type: ignore[no-untyped-call]
        yield from pieces(*pair, most, cover)
