"""Orders the caller's use of a tensor that a branch left behind, such as a table that it cached.

A result cannot be reached before the join, but such a tensor can. So until then it belongs to a
subclass, whose first use waits for the branch and makes it a plain tensor again.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import MethodWrapperType
from typing import Any, TypeAlias

import torch

from devstreams._core import containers, private
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.stream import Stream

Marked: TypeAlias = list[weakref.ref[torch.Tensor]]

_SHAPES = torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel


class Pending(torch.Tensor):
    #: The end of the branch, and the streams that it was forked from.
    _awaits: tuple[Event, tuple[Stream, ...]]

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if type(func) is MethodWrapperType or func in _SHAPES:
            with private.no_subclasses():
                result = func(*args, **(kwargs or {}))
            if not isinstance(result, torch.Tensor):
                return result
        for tensor in containers.tensors_in((args, kwargs)):
            if type(tensor) is Pending:
                done, origins = tensor._awaits
                for stream in {*origins, done._backend.current(done._recorded_on().device_index)}:
                    if stream._capturing() == done._captured:
                        stream._wait_for(done)
                _restore(tensor)
        return func(*args, **(kwargs or {}))


def mark(tensors: Iterable[Any], done: Event, origins: tuple[Stream, ...]) -> Marked:
    marked = []
    for tensor in tensors:
        if type(tensor) is torch.Tensor:
            marked.append(weakref.ref(tensor))
            vars(tensor)["_awaits"], tensor.__class__ = (done, origins), Pending
    return marked


def unmark(marked: Marked) -> None:
    for each in marked:
        if type(tensor := each()) is Pending:
            _restore(tensor)


def _restore(tensor: Any) -> None:
    tensor.__class__ = torch.Tensor
    vars(tensor).pop("_awaits", None)
