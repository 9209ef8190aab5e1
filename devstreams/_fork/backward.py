"""Keeps the backward pass of a branch in the order that the serial program's would have.

Autograd runs each node on the stream of its forward operator, and orders the gradients that it
passes on. It knows nothing of what hooks do, such as recomputing a checkpoint, uploading an
activation, or gathering and freeing a sharded weight. They assume that there is one stream.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch

from devstreams._core import containers, private
from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.finalizers import finalize
from devstreams._core.lifetime import lend
from devstreams._core.sentries import Sentry, catch_up
from devstreams._core.stream import Stream

P = ParamSpec("P")
T = TypeVar("T")

# Autograd gives the node that accumulates a leaf's gradient this number.
_LEAF = (1 << 64) - 1
_KEY = "devstreams"
_torch = private.branches


def unpacking_on(
    origin: Stream,
    side: Stream,
    fn: Callable[P, T],
    pack: Callable[[Any], Any],
    unpack: Callable[[Any], Any],
) -> Callable[P, T]:
    """`fn` under the same saved-tensor hooks, but what it saves is unpacked on `origin`.

    One unpacking may make tensors for the nodes of both streams, as a checkpoint's does.
    """

    @eager
    def unpack_there(packed: object) -> Any:
        _wait(origin, side)
        with origin:
            tensor = unpack(packed)
        _wait(side, origin)
        lend(origin, containers.memory_in(tensor), side)
        return tensor

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack_there):
            return fn(*args, **kwargs)

    return call


class Rejoin:
    """Makes `origin` wait for a branch's nodes as soon as they have been queued.

    The engine runs them together, so they still overlap with those that came before. They wait for
    those only if they must run `alone`, or a hook has given a weight new memory.
    """

    def __init__(self, origin: Stream, side: Stream, alone: bool) -> None:
        self._origin, self._side, self._alone = origin, side, alone
        self._resizes = Sentry.resizes

    def attach(self, outputs: Iterable[torch.Tensor], numbers: range) -> None:
        """`numbers` are those of the nodes that the branch's function made."""
        nodes = set(map(_maker, outputs))
        pending = [node for node in nodes if node is not None and _number(node) in numbers]
        seen = set(pending)
        for node in pending:
            _run_before(node, self._before)
        for node in pending:
            edges = [(later, later and _number(later)) for later, _ in node.next_functions]
            for later, number in edges:
                if number == _LEAF:
                    self._follow_accumulation(later)
                elif later is not None and number in numbers and later not in seen:
                    seen.add(later)
                    pending.append(later)
            if any(later is not None and number not in numbers for later, number in edges):
                to_leaves = [number == _LEAF for _, number in edges]
                node.register_hook(functools.partial(self._after, to_leaves))

    def _follow_accumulation(self, node: Any) -> None:
        """This node may outlive the graph, so it gets one hook however many branches reach it."""
        if _KEY not in node.metadata:  # It runs on the stream where it was made.
            node.metadata[_KEY] = [self._origin, self._side]
            node.register_hook(functools.partial(_after_accumulating, node.metadata[_KEY]))
        node.metadata[_KEY][0] = self._origin

    def _before(self) -> None:
        if reason := self._side._loses_gradients(self._origin):
            raise DevStreamsError(reason)
        if self._alone or Sentry.resizes != self._resizes:
            _wait(self._side, self._origin)

    @eager
    def _after(self, to_leaves: list[bool], gradients: Any, received: object) -> None:
        _wait(self._origin, self._side)
        # Autograd guards a gradient for the next node's stream. A leaf's goes on to the caller.
        lend(
            self._side,
            containers.memory_in([*itertools.compress(gradients, to_leaves)]),
            self._origin,
        )
        if torch.is_grad_enabled():  # A second pass frees what this one leaves, in any order.
            self._alone = True
            for gradient in containers.tensors_in(gradients):
                if gradient.grad_fn is not None:
                    _run_before(gradient.grad_fn, self._before)


def _maker(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # It is a view whose base was written, and which autograd cannot use.
        return None


def _number(node: Any) -> int:
    return int(_torch.number_method_of(node)())


def _run_before(node: Any, hook: Callable[[], None]) -> None:
    """An outer branch adds its hook after an inner one, and must wait first."""
    if _KEY not in node.metadata:
        node.metadata[_KEY] = []
        node.register_prehook(functools.partial(_run_in_reverse, node.metadata[_KEY]))
    node.metadata[_KEY].append(hook)


@eager
def _run_in_reverse(hooks: list[Callable[[], None]], gradients: object) -> None:
    for hook in reversed(hooks):
        hook()


@eager
def _after_accumulating(pair: list[Stream], *gradients: object) -> None:
    _wait(*pair)


def _wait(stream: Stream, other: Stream) -> None:
    finalize(functools.partial(catch_up, stream, other))
