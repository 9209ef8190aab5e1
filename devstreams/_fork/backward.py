"""Keeps the backward pass of a branch in the order that the serial program's would have.

Autograd runs each node on the stream of its forward operator, and orders the gradients that it
passes on. It knows nothing of what hooks do, such as recomputing a checkpoint, uploading an
activation, or gathering and freeing a sharded weight. They assume that there is one stream.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch

from devstreams._core import containers, private
from devstreams._core.eager import eager
from devstreams._core.finalizers import finalize
from devstreams._core.lifetime import lend
from devstreams._core.sentries import Sentry, catch_up
from devstreams._core.stream import Stream

P = ParamSpec("P")
T = TypeVar("T")

# Autograd gives the node that accumulates a leaf's gradient this number.
_LEAF = (1 << 64) - 1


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
        lend(origin, [part.untyped_storage() for part in containers.memory_in(tensor)], side)
        return tensor

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack_there):
            return fn(*args, **kwargs)

    return call


def rejoin(
    origin: Stream, side: Stream, outputs: Iterable[torch.Tensor], numbers: range, alone: bool
) -> None:
    """Makes `origin` wait for the nodes with these `numbers` as soon as they have been queued.

    The engine runs a branch's nodes together, so they still overlap with those that came before.
    They wait for those only if they must run `alone`, or a hook has given a weight new memory.
    """
    resizes = Sentry.resizes

    @eager
    def before(*gradients: object) -> None:
        if alone or Sentry.resizes != resizes:
            _wait(side, origin)

    @eager
    def after(*gradients: object) -> None:
        _wait(origin, side)

    number_of = private.branches.number_method_of
    pending = [node for node in {each.grad_fn for each in outputs} if node is not None]
    pending = [node for node in pending if number_of(node)() in numbers]
    for node in pending:
        node.register_prehook(before)
    seen = set(pending)
    while pending:
        node, leaves_the_branch = pending.pop(), False
        for later, _ in node.next_functions:
            if later is None:
                continue
            number = number_of(later)()
            if number == _LEAF:
                _after_accumulating(later, origin, side)
            if number not in numbers:
                leaves_the_branch = True
            elif later not in seen:
                seen.add(later)
                pending.append(later)
        if leaves_the_branch:
            node.register_hook(after)


def _after_accumulating(node: Any, origin: Stream, side: Stream) -> None:
    """This node may outlive the graph, so it gets one hook however many branches reach it."""
    if "devstreams" not in node.metadata:  # It runs on the stream where it was made.
        origins = node.metadata["devstreams"] = [origin]
        node.register_hook(eager(lambda *gradients: _wait(origins[0], side)))
    node.metadata["devstreams"][0] = origin


def _wait(stream: Stream, other: Stream) -> None:
    finalize(functools.partial(catch_up, stream, other))
