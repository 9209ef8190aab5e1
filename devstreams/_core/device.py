"""The current device, and the guard that changes it."""

from __future__ import annotations

import torch
from typing_extensions import Self

from devstreams._core import registry, scopes
from devstreams._core.arguments import integer
from devstreams._core.eager import eager
from devstreams._core.scopes import Scope, local, running_loop
from devstreams.backends.base import Backend, DeviceLike


class DeviceGuard:
    """A context manager that makes a device current. `device()` returns one.

    Its state is per thread, so one guard can be shared and entered again.
    """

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
        previous = self._exchange(self._index)
        scope: Scope = self, self._restore, (previous,), None
        changed = previous != self._index and running_loop() is not None
        local.scopes.append(scopes.in_task(scope) if changed else scope)
        return self

    __exit__ = scopes.leave

    @eager
    def set_index(self, index: int) -> None:
        """Moves to another device of the same backend. Exit still restores the first one."""
        target = self._backend.index_of(integer("index", index))
        if not scopes.is_open(self):
            raise RuntimeError(f"set_index was called outside `with {self!r}`")
        self._exchange(target)


# The guard for each index of a backend, since making one costs as much as using it.
_guards: dict[Backend | None, dict[object, DeviceGuard]] = {}


@eager
def device(device: DeviceLike) -> DeviceGuard:
    """`with device(d):` makes `d` this thread's current device, and restores the first on exit.

    `d` is a `torch.device`, a string, an index of the default backend, or None for no change.
    """
    if type(device) is int and device >= 0:
        try:
            return _guards[registry.default][device]
        except KeyError:
            backend, index = registry.resolve(device)
            return _guards.setdefault(backend, {}).setdefault(device, DeviceGuard(backend, index))
    return DeviceGuard(*registry.resolve(device))


@eager
def current_device() -> torch.device:
    """This thread's current accelerator as a `torch.device`, or the CPU if there is none."""
    backend = registry.default or registry.default_backend()
    return backend.devices[backend.get_device()]
