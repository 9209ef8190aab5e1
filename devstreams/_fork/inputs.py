"""The memory that a forked function uses and did not make."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from devstreams._core import private
from devstreams._core.lifetime import Claim, protect
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream

# How many inputs that may be the function's own temporaries are kept without a look.
_UNSURE = 8


class Inputs(Claim):
    """A branch's claim. While the function runs it has no event, and the serial 0.

    A tensor from `from_numpy` or from an extension is not seen being made, and so is taken for an
    input. A loop may make thousands, so those that nobody else has are guarded and let go.
    """

    __slots__ = ("_unsure",)

    def __init__(self) -> None:
        self.event, self.serial, self.objects = None, 0, {}
        # Weak references, because a storage's sentry refers to this.
        self._unsure: collections.deque[Any] = collections.deque()

    def add(self, stream: Stream, storage: torch.UntypedStorage, tensor: torch.Tensor) -> None:
        self.objects[storage] = tensor
        sentry = sentry_of(storage)
        if not sentry.has_running_branch(stream):
            sentry.holds[stream._key], sentry.branches = (stream, self), True
        if (made := sentry.unjoined) is not None:  # Such as a table that a sibling has cached.
            stream._wait_for(made)
        if type(tensor) is not torch.nn.Parameter:
            self._unsure.append(weakref.ref(storage))
            for _ in range(2 if len(self._unsure) > _UNSURE else 0):
                self._look_at(stream, self._unsure.popleft()())

    def _look_at(self, stream: Stream, storage: torch.UntypedStorage) -> None:
        tensor = self.objects[storage]
        if sys.getrefcount(tensor) > _counts()[0] or _use_count(tensor) > 1:
            self._unsure.append(weakref.ref(storage))
            return
        holds = sentry_of(storage).holds
        if holds.get(stream._key) == (stream, self):
            del holds[stream._key]
        protect(stream, {storage: self.objects.pop(storage)})


def _use_count(tensor: torch.Tensor) -> int:
    with private.no_subclasses():
        return int(private.branches.use_count_method_of(tensor)())


def is_named(reference: Callable[[], torch.Tensor | None]) -> bool:
    """Whether Python code can reach the tensor. One that autograd saved is alive either way."""
    tensor = reference()
    return tensor is not None and (
        _use_count(tensor) == 1 or sys.getrefcount(tensor) > _counts()[1]
    )


@functools.cache
def _counts() -> tuple[int, int]:
    """A local name's count for a tensor that one container has, and for one that only C++ has.

    They vary with the releases of Python and of torch.
    """
    with private.branches.no_functions():
        box = [torch.zeros(1, device="cpu")]
        box[0].grad = torch.zeros(1, device="cpu")
        contained, unnamed = box[0], weakref.ref(box[0].grad)()
        return sys.getrefcount(contained), sys.getrefcount(unnamed)
