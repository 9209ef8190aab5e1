"""The current device, and the guard that changes it."""

from __future__ import annotations

import torch
from typing_extensions import Self

from devstreams._core import registry
from devstreams._core.arguments import integer
from devstreams._core.eager import eager
from devstreams._core.scopes import leave_out_of_order, local
from devstreams.backends.base.backend import Backend, DeviceLike


class DeviceGuard:
    """What `device()` returns. Its state is per thread, so it can be shared and re-entered."""

    __slots__ = ("_backend", "_exchange", "_index", "_restore")

    def __init__(self, backend: Backend, index: int) -> None:
        self._backend = backend
        self._index = index
        self._exchange = backend.exchange_device
        self._restore = backend.restore_device

    def __repr__(self) -> str:
        return f"devstreams.device('{self._backend.devices[self._index]}')"

    @eager
    def __enter__(self) -> Self:
        local.blocks.append((self, self._restore, (self._exchange(self._index),)))
        return self

    @eager
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            owner, undo, arguments = block = local.blocks.pop()
        except IndexError:
            return leave_out_of_order(self, None, error)
        if owner is not self:
            return leave_out_of_order(self, block, error)
        undo(*arguments)

    @eager
    def set_index(self, index: int) -> None:
        """Moves to another device of the same backend. Exit still restores the first one."""
        target = self._backend.index_of(integer("index", index))
        if not any(block[0] is self for block in local.blocks):
            raise RuntimeError(f"set_index was called outside `with {self!r}`")
        self._exchange(target)


# The guard for each index of a backend, since making one costs as much as using it.
_guards: dict[Backend | None, dict[object, DeviceGuard]] = {}


@eager
def device(device: DeviceLike) -> DeviceGuard:
    """A context manager that makes `device` current, and restores the first device on exit."""
    if type(device) is int:
        try:
            return _guards[registry.default][device]
        except KeyError:
            backend, index = registry.resolve(device)
            return _guards.setdefault(backend, {}).setdefault(device, DeviceGuard(backend, index))
    return DeviceGuard(*registry.resolve(device))


@eager
def current_device() -> torch.device:
    """This thread's current accelerator, else the CPU."""
    backend = registry.default or registry.default_backend()
    return backend.devices[backend.get_stream(-1)[1]]
