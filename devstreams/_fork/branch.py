"""`fork` and `Branch`: a function that runs on a side stream, and the wait for it."""

from __future__ import annotations

from collections.abc import Callable
from types import CoroutineType
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from devstreams._core import containers, selection
from devstreams._core.arguments import describe
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.finalizers import finalize
from devstreams._core.lifetime import hold, protect
from devstreams._core.selection import current_streams, order_after_current
from devstreams._core.stream import Stream, StreamLike, as_stream

P = ParamSpec("P")
T = TypeVar("T")

_Collective: Any = torch.distributed.Work if torch.distributed.is_available() else ()


class Branch(Generic[T]):
    """The work that one `fork` queued. Dropping it joins the stream that it was forked from."""

    _result: Any = None
    # None for a function that was called in place.
    _stream: Stream | None = None
    # The streams that it was forked from, until it has been joined.
    _origins: tuple[Stream, ...] = ()
    _done: Event
    # With their storages, since `tensor.data = ...` frees one although the tensor is held.
    _inputs: list[tuple[torch.Tensor, torch.UntypedStorage]]

    @eager
    def join(self) -> T:
        """Makes the current stream wait for the branch, and returns the function's result.

        The result is safe to use and to drop on the current stream. It may be called again.
        """
        if self._stream is None:
            self._wait_for_collectives(None)
        else:
            self._join(self._stream, *current_streams(self._stream))
        result: T = self._result
        return result

    def _join(self, stream: Stream, target: Stream, *others: Stream) -> None:
        inputs, self._inputs, self._origins = self._inputs, [], ()
        self._done.wait(target)
        tensors = [tensor for tensor, _ in inputs]
        if replaced := [old for tensor, old in inputs if tensor.untyped_storage() is not old]:
            hold(target, replaced)
        outputs = containers.memory_in(self._result)
        self._wait_for_collectives(target)
        # `target` now comes after the branch, so protecting for it protects for both.
        protect(target, tensors + outputs)
        if any(output.requires_grad for output in outputs):
            protect(stream, tensors)  # The backward pass reads saved inputs on that stream.
        for other in others:
            other.wait_stream(target)

    def _wait_for_collectives(self, target: Stream | None) -> None:
        for leaf in containers.leaves(self._result):
            if isinstance(leaf, _Collective):
                with selection.stream(target):
                    leaf.wait()

    def __del__(self, finalize: Callable[..., None] = finalize) -> None:
        if self._origins:
            finalize(self._join_origins)

    def _join_origins(self) -> None:
        stream, origins = self._stream, self._origins
        assert stream is not None
        # A wait cannot cross the edge of a graph capture.
        same = origins[0]._capturing() == stream._capturing()
        self._join(stream, *origins if same else (stream,))


@eager
def fork(
    stream: StreamLike | None, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> Branch[T]:
    """Calls `fn` now with `stream` current, ordered after the work on the current stream.

    The tensors nested in the arguments stay valid until the branch is done, so pass every input
    that way. If `fn` raises, the branch is joined first. `stream=None` calls `fn` in place.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {describe(fn)}")
    branch: Branch[T] = Branch()
    if stream is None:
        branch._result = fn(*args, **kwargs)
        return branch
    side = branch._stream = as_stream(stream)
    branch._inputs = [(t, t.untyped_storage()) for t in containers.memory_in((args, kwargs))]
    origins = order_after_current(side)
    try:
        try:
            side.__enter__(getattr(fn, "__name__", type(fn).__name__))
            try:
                branch._result = fn(*args, **kwargs)
            finally:
                side.__exit__(None, None, None)
        finally:
            branch._done, branch._origins = side.record_event(), origins
    except BaseException:
        branch._join(side, *origins)
        raise
    if type(branch._result) is CoroutineType:
        branch._result.close()
        raise TypeError("fn is a coroutine function, whose body would run later, off the stream")
    return branch
