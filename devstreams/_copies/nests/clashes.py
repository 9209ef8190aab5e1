"""Refuses a nest in which one pair writes what another reads or writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from devstreams._copies.nests.pairs import Pairs
from devstreams._core.strides import Footprint, first_clash
from devstreams.backends.base import Integers


def check_apart(pairs: Pairs, starts: Integers, ends: Integers, *, paged: bool = False) -> None:
    """`starts` and `ends` bound each destination and then each source, or are 0 for no memory.

    The two sides of a pair of `paged` caches may overlap, which the caller has checked by blocks.
    """
    count = len(pairs.dsts)
    order = np.argsort(starts)[np.count_nonzero(starts == 0) :]
    # A cluster is a run of spans in which each begins before some earlier one ends.
    inside = starts[order[1:]] < np.maximum.accumulate(ends[order[:-1]])
    if not inside.any():
        return
    edges = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2)
    for first, last in edges.tolist():
        members = sorted(order[first : last + 1].tolist())
        if members[0] < count and not (paged and members == [members[0], members[0] + count]):
            _check_cluster(pairs, members)


def _check_cluster(pairs: Pairs, members: Sequence[int]) -> None:
    count = len(pairs.dsts)
    by_device: dict[torch.device, tuple[list[int], list[int]]] = {}
    seen = set()
    for member in members:
        dst, src = pairs.dsts[member % count], pairs.srcs[member % count]
        written, read, is_src = view_of(dst), view_of(src), member >= count
        # Tied weights give one pair twice, and a pair may be one tensor.
        if (written, read, is_src) not in seen and not (is_src and written == read):
            seen.add((written, read, is_src))
            device = src.device if is_src else dst.device
            by_device.setdefault(device, ([], []))[is_src].append(member % count)
    for writes, reads in by_device.values():
        clash = first_clash(
            [Footprint.in_memory(pairs.dsts[position]) for position in writes],
            [Footprint.in_memory(pairs.srcs[position]) for position in reads],
        )
        if clash is not None:
            first, second = (pairs.where([*writes, *reads][each]) for each in clash)
            other = "dst" if clash[1] < len(writes) else "src"
            raise ValueError(f"dst at {first} overlaps {other} at {second}")


def view_of(tensor: torch.Tensor) -> object:
    """Equal for tied tensors, such as two entries of a state dict."""
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, lazy
