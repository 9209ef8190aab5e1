"""The one hook through which tools watch streams. While no tool is on, `observers` is empty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    from devstreams._core.stream import Stream


class Selection(NamedTuple):
    """The entries of `tensor` at `positions` along `dim`, for work that touches only those."""

    tensor: torch.Tensor
    dim: int
    #: Not negative. Anything that `numpy.asarray` takes.
    positions: object


class Observer:
    """Each method is called on the caller's thread, and says what the call promises.

    What a backend does beyond the promise, such as the CPU's drain, is not reported.
    """

    def entered(self, stream: Stream, label: str) -> None:
        """A `with` block or a forked function began on `stream`."""

    def left(self, stream: Stream) -> None:
        """The latest block that this thread entered on `stream` ends."""

    def began(
        self,
        stream: Stream,
        name: str,
        reads: Sequence[torch.Tensor | Selection],
        writes: Sequence[torch.Tensor | Selection],
    ) -> None:
        """A copy or a launch is about to be queued. It keeps its tensors alive.

        The operators, blocks and host waits of this thread until `ended` are its implementation.
        """

    def ended(self, stream: Stream) -> None:
        """The copy or launch has been queued, or has raised."""

    def recorded(self, stream: Stream, point: object) -> None:
        """`point`, an event or a branch, now stands for the work queued on `stream` so far."""

    def stalling(self, stream: Stream) -> None:
        """A wait is about to be queued on `stream`. `waited` or `followed` comes next."""

    def waited(self, stream: Stream, point: object) -> None:
        """Later work on `stream` comes after `point`."""

    def followed(self, stream: Stream, other: Stream) -> None:
        """Later work on `stream` comes after the work queued on `other` so far."""

    def reached(self, point: object) -> None:
        """This thread has learnt that `point`, an event or a stream, is done."""

    def synchronized(self, device: torch.device) -> None:
        """This thread has waited for every stream of `device`."""

    def protected(self, stream: Stream, tensors: Sequence[torch.Tensor]) -> None:
        """The memory of `tensors` will not be reused while `stream` may still use it."""


# Changed in place, so that `from devstreams._observer import observers` stays valid.
observers: list[Observer] = []
