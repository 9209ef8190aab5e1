"""Guards the tensors of launches, and spares those that come again and again.

`record_stream` costs more than all other checks of a tensor, but it cannot simply be remembered:
`resize_` gives a storage a new block, at the same address, that nobody has recorded. So a frequent
tensor is held for a few milliseconds, and recorded when it is let go, after its last launch.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable

import torch

from devstreams._core.lifetime import hold
from devstreams._core.stream import Stream
from devstreams.backends.base.backend import Key
from devstreams.kernels._formats.parameters import ALIGNMENT

# Temporaries are rarely launched this often, so their blocks are still reused in stream order.
_FREQUENT = 8
# The most that one stream holds, and so the most that dropped tensors can add to memory in use.
_MAX_BYTES, _MAX_TENSORS = 64 << 20, 1024


class NotPlainError(Exception):
    """The launch needs the launcher: to refuse it, to hold its tensors or to tell an observer."""


class _Held:
    """The frequent tensors of a stream."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.nbytes = 0
        self.tensors: list[tuple[torch.Tensor, torch.UntypedStorage]] = []

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        self.guards.tensors.clear()
        stream = self.guards.stream
        for tensor, storage in () if exiting() else self.tensors:
            if tensor.untyped_storage() is not storage:
                tensor = torch.empty(0, dtype=torch.uint8, device=stream.device).set_(storage)
            if storage.nbytes():
                stream._backend.record_stream(tensor, stream)


class _Owner:
    """Only the monitor refers to it, until its next sweep.

    A weak reference to the `_Held` itself would still find it while its `__del__` runs, and a
    tensor added then would count as held for ever.
    """

    def __init__(self, held: _Held) -> None:
        self.held = held


class Guards:
    """`tensors[address]` is the `id` of the held tensor there, or `~id` if it is not aligned."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.tensors: dict[int, int] = {}
        self._owner: Callable[[], _Owner | None] = lambda: None
        self._device = stream.device
        self._record = stream._backend.record_stream
        self._owns = stream._backend.owns

    def add(self, tensor: torch.Tensor, address: int) -> bool:
        """Guard `tensor`, whose address is given, and say whether that is unaligned."""
        unaligned = address % ALIGNMENT != 0
        if unaligned and self.tensors.get(address) == ~id(tensor):
            return True
        storage = tensor.untyped_storage()
        # An imported storage is unknown to the allocator.
        if not (address and storage.nbytes() and self._owns(storage)):
            raise NotPlainError
        if tensor.device != self._device or tensor.is_neg():
            raise NotPlainError
        self._record(tensor, self.stream)
        notes = storage.__dict__
        notes["_launches"] = launches = notes.get("_launches", 0) + 1
        if launches % _FREQUENT == 0:
            self._hold(tensor, storage, address, ~id(tensor) if unaligned else id(tensor))
        return unaligned

    def _hold(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, address: int, token: int
    ) -> None:
        # A tensor with a history would keep its whole graph alive.
        if storage.nbytes() > _MAX_BYTES or tensor.grad_fn is not None or self.stream._capturing():
            return
        owner = self._owner()
        if owner is None:
            owner = _Owner(_Held(self))
            self._owner = weakref.ref(owner)
            hold(self.stream, owner)
        held = owner.held
        if held.nbytes + storage.nbytes() <= _MAX_BYTES and len(held.tensors) < _MAX_TENSORS:
            held.nbytes += storage.nbytes()
            held.tensors.append((tensor, storage))
            self.tensors[address] = token


_guards: dict[Key, Guards] = {}


def guards_of(stream: Stream) -> Guards:
    if stream._key not in _guards:
        _guards.setdefault(stream._key, Guards(stream._shared))
    return _guards[stream._key]
