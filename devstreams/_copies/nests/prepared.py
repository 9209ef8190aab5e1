"""`prepare_copy`: a copy that is checked and planned once, and run many times."""

from __future__ import annotations

import torch

from devstreams._copies.nests.batch import Batch, stream_for
from devstreams._copies.nests.columns import requires_grad
from devstreams._copies.nests.pairs import Nest, Pairs
from devstreams._core import private, replays
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.sentries import Sentry
from devstreams._core.standing import Standing
from devstreams._core.stream import Stream, StreamLike
from devstreams.backends.base import Key

# A loop that makes a stream for each run goes through this many.
_MOST_STREAMS = 32


class _Plan:
    """A batch, and what must stay as it is for that to be right."""

    def __init__(self, pairs: Pairs, stream: Stream) -> None:
        self.batch, self._device = Batch(pairs, stream, reused=True), stream.device
        groups = self.batch.groups
        self._tensors = [tensor for group in groups for tensor in group.dsts + group.srcs]
        self._storages = [*{*map(torch.Tensor.untyped_storage, self._tensors)}]
        self._requires_grad = any(map(requires_grad, self._tensors))
        self._unchanged = private.unchanged(self._tensors)
        self._state = self._read_state()
        # None for a stream that has run it once. Memory that is replaced each time never stands.
        self._standing: dict[Key, list[Standing] | None] = {}

    def _read_state(self) -> object:
        tracked = self._requires_grad and torch.is_grad_enabled()
        modes = torch.is_inference_mode_enabled(), private.dual_level(), private.in_transform()
        addresses = [*map(torch.Tensor.data_ptr, self._tensors)]
        sizes = [*map(torch.UntypedStorage.nbytes, self._storages)]
        return tracked, modes, Sentry.resizes, addresses, sizes

    def holds_for(self, stream: Stream) -> bool:
        return (
            stream.device == self._device
            and self._unchanged()
            and self._read_state() == self._state
            and self.batch.others_are_unchanged(stream)
        )

    def standing(self, stream: Stream) -> list[Standing] | None:
        known, key = self._standing, stream._key
        if stream._capturing() or replays.in_use(stream):
            return None
        if key not in known:
            if len(known) < _MOST_STREAMS:
                known[key] = None
            return None
        known[key] = known[key] or [Standing(stream, group.memory) for group in self.batch.groups]
        return known[key]


class PreparedCopy:
    """What `prepare_copy` returns. Call it, or its `run`, to queue the copy."""

    def __init__(self, dst: Nest, src: Nest) -> None:
        self._pairs = Pairs(dst, src)
        self._plan = _Plan(self._pairs, stream_for(self._pairs, None))

    @eager
    def run(self, stream: StreamLike | None = None) -> Event:
        """Queues the copy as `copy` would, and returns the event that marks its end."""
        target, plan = stream_for(self._pairs, stream), self._plan
        if not plan.holds_for(target):
            plan = self._plan = _Plan(self._pairs, target)
        return plan.batch.queue(target, stream is not None, plan.standing(target))

    __call__ = run


@eager
def prepare_copy(dst: Nest, src: Nest) -> PreparedCopy:
    """Checks and plans `copy(dst, src)` once, and returns a callable, `run(stream=None)`.

    It keeps the tensors alive, but not their containers. If one has been given other memory since,
    `run` checks everything again and follows it.
    """
    return PreparedCopy(dst, src)
