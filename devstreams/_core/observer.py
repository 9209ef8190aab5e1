"""The one hook through which tools watch streams. While no tool is on, `observers` is empty."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch

S = TypeVar("S", bound=torch.Stream)


class Indexed(NamedTuple):
    """The entries of `tensor` at `positions` along `dim`, for work that touches only those."""

    tensor: torch.Tensor
    dim: int
    #: Not negative. Anything that `numpy.asarray` takes, or a function that gives a list, and
    #: may wait for the device to do so.
    positions: object


Views: TypeAlias = Sequence[torch.Tensor | Indexed]


class Observer(Generic[S]):
    """Each method is called on the caller's thread, by the code that does what it describes.

    What a backend does beyond a call's promise, such as the CPU's drain, is not reported.
    """

    def entered(self, stream: S, label: str) -> None:
        """A scope or a forked function began on `stream`."""

    def left(self, stream: S) -> None:
        """The latest scope that this thread entered on `stream` ends."""

    def began(
        self,
        stream: S,
        name: str,
        reads: Views,
        writes: Views,
    ) -> None:
        """A copy or a launch is about to be queued.

        The operators, scopes and host waits of this thread until `ended` are its implementation.
        """

    def ended(self, stream: S) -> None:
        """The copy or launch has been queued, or has raised."""

    def recorded(self, stream: S, event: torch.Event) -> None:
        """`event` now stands for the work queued on `stream` so far."""

    def stalling(self, stream: S) -> None:
        """A wait is about to be queued on `stream`. `waited` or `followed` comes next."""

    def waited(self, stream: S, event: torch.Event) -> None:
        """Later work on `stream` comes after `event`."""

    def followed(self, stream: S, other: S) -> None:
        """Later work on `stream` comes after the work queued on `other` so far."""

    def reached(self, awaited: S | torch.Event) -> None:
        """This thread has learnt that an event or a stream is done."""

    def resized(self, storage: torch.UntypedStorage) -> None:
        """A storage that our work has used was given other memory, through its `resize_`."""

    def pinned(self, storage: torch.UntypedStorage) -> None:
        """`pin` was given this storage."""

    def protected(self, stream: S, storages: Iterable[torch.UntypedStorage]) -> None:
        """The memory of `storages` will not be reused while `stream` may still use it."""


# Changed in place, so that `from devstreams._core.observer import observers` stays valid.
observers: list[Observer[Any]] = []


def observe(observer: Observer[Any]) -> None:
    """Tells `observer` of every call from now on."""
    observers.append(observer)
