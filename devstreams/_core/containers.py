"""Finds the tensors, and the pending collectives, inside any nesting of containers."""

from __future__ import annotations

import array
import collections
import dataclasses
import types
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
_COLLECTIONS = (tuple, list, Sequence, Set, ValuesView)
_WITHOUT_OBJECTS = (str, bytes, bytearray, memoryview, range, array.array, collections.UserString)
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)

has_storage = torch._C._has_storage
Work: Any = torch.distributed.Work if torch.distributed.is_available() else ()


def unnest(value: object) -> tuple[list[torch.Tensor], list[Any]]:
    """The dense tensors that hold the memory of `value`, and its `torch.distributed.Work`s."""
    if type(value) is torch.Tensor and has_storage(value):
        return [value], []
    tensors: list[torch.Tensor] = []
    works: list[Any] = []
    pending = [value]
    seen: dict[int, object] = {}  # Keeps temporaries alive, so that an id is not met twice.
    while pending:
        item = pending.pop()
        if type(item) in _SCALARS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Work):
            works.append(item)
        elif not isinstance(item, torch.Tensor):
            pending.extend(children(item) or ())
        elif parts := _parts(item):
            pending.extend(parts)
        elif has_storage(item):
            tensors.append(item)
    return tensors, works


def children(item: Any) -> Iterable[object] | None:
    """What a container holds, or `None` for an object that we cannot look into."""
    if isinstance(item, _COLLECTIONS):
        return None if isinstance(item, _WITHOUT_OBJECTS) else item
    if isinstance(item, torch.nn.Module):
        return [*item.parameters(), *item.buffers()]
    if isinstance(item, types.SimpleNamespace):
        return vars(item).values()
    if isinstance(item, Mapping):
        return item.values()
    if dataclasses.is_dataclass(type(item)):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if type(item) in pytree.SUPPORTED_NODES:
        return list(pytree.tree_leaves(item))
    return None


def _parts(tensor: Any) -> list[object]:
    """The tensors that hold the memory of a wrapper or a sparse tensor."""
    if type(tensor) is not torch.Tensor and is_traceable_wrapper_subclass(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if (inner := torch.func.debug_unwrap(tensor)) is not tensor:  # Under `vmap` or `grad`.
        return [inner]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in _COMPRESSED_ROWS:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _COMPRESSED_COLUMNS:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []
