"""The one rule for containers: what each kind holds, how it is rebuilt, and its tensors."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import dataclasses
import logging
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, TypeAlias

import torch

from devstreams._core import private

#: What a container holds, and a function that makes one like it from as many other items.
Opened: TypeAlias = tuple[list[Any], Callable[[list[Any]], object]]
#: Storages, each with one dense tensor in it.
Memory: TypeAlias = dict[torch.UntypedStorage, torch.Tensor]

#: A *plain* tensor is of one of these types, and of no subclass.
PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
SCALARS = frozenset((type(None), type(...), bool, int, float, complex, str, bytes, slice))
SCALARS |= {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}

_WITHOUT_OBJECTS = (str, bytes, bytearray, memoryview, range, array.array, collections.UserString)
# Their attributes lead to the whole program.
_CODE = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.Stream, torch.Event)
_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)


def opened(item: Any) -> Opened | None:
    """None for anything that is not a container."""
    kind = type(item)
    if isinstance(item, dict | collections.UserDict):
        return list(item.values()), lambda new: _changed(item, operator.setitem, item, new)
    if isinstance(item, list | collections.deque | collections.UserList):
        return list(item), lambda new: _changed(item, operator.setitem, range(len(new)), new)
    if isinstance(item, Mapping):
        return list(item.values()), lambda new: _remade(kind, dict(zip(item, new, strict=True)))
    if isinstance(item, Sequence | Set | ValuesView) and not isinstance(item, _WITHOUT_OBJECTS):
        old, make = list(item), getattr(item, "_make", kind)
        # A set may be refilled, so even one that stays the same is copied.
        frozen = not isinstance(item, set)
        return old, lambda new: item if frozen and _same(old, new) else _remade(make, new)
    if isinstance(item, types.SimpleNamespace) or dataclasses.is_dataclass(kind):
        fields = vars(item) if isinstance(item, types.SimpleNamespace) else _fields(item)
        return list(fields.values()), lambda new: _changed(item, object.__setattr__, fields, new)
    if (node := private.pytree_nodes.get(kind)) is not None:
        items, context = node.flatten_fn(item)
        return list(items), lambda new: node.unflatten_fn(new, context)
    return None


def keys_of(container: Any) -> list[Any] | None:
    """The keys or the field names of what `opened` lists. None if it only has positions."""
    if isinstance(container, Mapping):
        return [*container]
    if isinstance(container, types.SimpleNamespace):
        return [*vars(container)]
    return [*_fields(container)] if dataclasses.is_dataclass(type(container)) else None


def _fields(record: Any) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _same(old: list[Any], new: list[Any]) -> bool:
    return all(map(operator.is_, old, new))


def _changed(item: Any, put: Callable[..., None], keys: Iterable[Any], values: list[Any]) -> Any:
    twin = copy.copy(item)
    for key, value in zip(keys, values, strict=True):
        put(twin, key, value)
    return twin


def _remade(make: Callable[[Any], object], contents: object) -> object:
    try:
        return make(contents)
    except TypeError:  # Its constructor takes something else.
        return contents


def rebuilt(
    value: Any, change: Callable[[Any], object], is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> Any:
    """The same containers, new, with `change` applied to each item for which `is_leaf` holds."""
    found: list[Any] = []
    return taken_apart(value, is_leaf, found)(map(change, found))


def taken_apart(
    value: Any, is_leaf: Callable[[Any], bool], found: list[Any]
) -> Callable[[Iterator[Any]], Any]:
    """Appends the leaves to `found`. The result makes the same containers from as many others."""
    if is_leaf(value):
        found.append(value)
        return next
    if type(value) in SCALARS or (container := opened(value)) is None:
        return lambda others: value
    items, make = container
    parts = [taken_apart(item, is_leaf, found) for item in items]
    return lambda others: make([part(others) for part in parts])


def leaves(value: object, *, attributes: bool = False) -> list[Any]:
    """All that `value` holds at any depth, once each and in order, but scalars and containers.

    A module counts as a container of its parameters and buffers. With `attributes`, the search also
    goes through the attributes of every other object, modules included.
    """
    found: list[Any] = []
    pending = [value]
    seen: dict[int, object] = {}  # Keeps temporaries alive, so that an id is not met twice.
    while pending:
        item = pending.pop()
        if type(item) in SCALARS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, torch.nn.Module) and not attributes:
            pending += [*item.parameters(), *item.buffers()]
        elif (container := opened(item)) is not None:
            pending += reversed(container[0])
        else:
            found.append(item)
            if attributes and not isinstance(item, _CODE):
                pending += _attributes(item)
    return found


def _attributes(item: object) -> list[object]:
    slots = [
        slot
        for kind in type(item).__mro__
        if "__slots__" in vars(kind)
        for slot in vars(kind).values()
        if isinstance(slot, types.MemberDescriptorType)
    ]
    found = [*getattr(item, "__dict__", {}).values()]
    for slot in slots:
        with contextlib.suppress(AttributeError):  # It has not been set.
            found.append(slot.__get__(item))
    return found


def tensors_in(value: object, *, attributes: bool = False) -> list[torch.Tensor]:
    """The tensors among the `leaves` of `value`."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in leaves(value, attributes=attributes) if isinstance(leaf, torch.Tensor)]


def memory_in(value: Any, *, attributes: bool = False) -> Memory:
    """The storages that hold the data of the tensors in `value`."""
    if type(value) in PLAIN and has_own_memory(value):
        return {value.untyped_storage(): value}
    tensors = tensors_in(value, attributes=attributes)
    with private.no_subclasses():
        return {part.untyped_storage(): part for each in tensors for part in dense_parts(each)}


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False if the storage is missing or a stand-in: a sparse or meta tensor's, or a wrapper's."""
    # Torch warns when one of these is asked for its address.
    if private.is_functional(tensor) or (type(tensor) not in PLAIN and _is_fake(tensor)):
        return False
    try:
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr()) or not storage.nbytes()
    except (RuntimeError, ValueError):  # The second is for a lazy module's parameter.
        return False


def _is_fake(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "fake_device")


def dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The tensor itself, or the tensors that hold the data of a wrapper or of a sparse tensor."""
    if type(tensor) in PLAIN and has_own_memory(tensor):
        return [tensor]
    with private.no_subclasses():  # One may refuse these questions, or take them for a use.
        return _parts_inside(tensor)


def _parts_inside(tensor: Any) -> list[torch.Tensor]:
    parts: object
    if torch.nn.parameter.is_lazy(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif (inner := torch.func.debug_unwrap(tensor)) is not tensor:  # Under `vmap` or `grad`.
        parts = inner
    elif tensor.layout is torch.sparse_coo:
        parts = private.sparse_parts.indices(tensor), private.sparse_parts.values(tensor)
    elif tensor.layout in _COMPRESSED_ROWS:
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    elif tensor.layout in _COMPRESSED_COLUMNS:
        parts = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    elif tensor.is_meta or _is_fake(tensor):
        return []
    elif has_own_memory(tensor):
        return [tensor]
    else:  # A wrapper that does not say which of its attributes it wraps.
        parts = [part for part in tensors_in(vars(tensor)) if part is not tensor]
    return [part for inner in tensors_in(parts) for part in dense_parts(inner)]
