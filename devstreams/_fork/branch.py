"""`fork` and `Branch`: a function that runs on a side stream, and the wait for it."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Generator, Sequence
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from devstreams._core import containers, private, replays, selection
from devstreams._core.arguments import describe
from devstreams._core.containers import SCALARS
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.finalizers import finalize
from devstreams._core.holds import serials
from devstreams._core.lifetime import Claim, lend, protect
from devstreams._core.observer import observers
from devstreams._core.profiler import in_row, is_profiling
from devstreams._core.selection import current_streams, order_after_current
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._fork import backward, pending
from devstreams._fork.watcher import Watcher

P = ParamSpec("P")
T = TypeVar("T")

_Collective: Any = torch.distributed.Work if torch.distributed.is_available() else ()
_LAZY = frozenset((CoroutineType, GeneratorType, AsyncGeneratorType))
_torch = private.branches
_CAN_WATCH = _torch.complete


class Branch(Generic[T]):
    """The work that one `fork` or `transfer` queued, and its result. It can be awaited.

    It keeps what the function used until it is joined. Dropping it joins the stream that it was
    forked from.
    """

    _result: Any = None
    # None for a function that was called in place.
    _stream: Stream | None = None
    # The streams that it was forked from, until it has been joined.
    _origins: tuple[Stream, ...] = ()
    _done: Event
    _inputs: Claim
    # The memory that the function made and left behind.
    _outputs: Sequence[weakref.ref[torch.UntypedStorage]] = ()
    _marked: pending.Marked | None = None
    _collectives: Sequence[Any] = ()

    @eager
    def join(self) -> T:
        """Makes the current stream wait for the branch, and returns the function's result.

        On an accelerator the host does not wait. Whatever the function made is then safe to use and
        to drop on the current stream. It also waits for a `torch.distributed.Work` in the result,
        and may be called again, on any stream.
        """
        if self._stream is None:
            for leaf in containers.leaves(self._result):
                if isinstance(leaf, _Collective):
                    leaf.wait()
        else:
            self._join(self._stream, *current_streams(self._stream))
        result: T = self._result
        return result

    def __await__(self) -> Generator[Any, None, T]:
        """Gives the result once the work is done, without blocking the asyncio loop."""
        if self._stream is not None:
            yield from self._done.__await__()
        result = self.join()
        if self._stream is None or self._collectives:  # Their work is now the current stream's.
            yield from selection.current_stream().record_event().__await__()
        return result

    def _join(self, stream: Stream, target: Stream, *others: Stream) -> None:
        target._wait_for(self._done)
        self._origins = ()
        if self._marked:
            pending.unmark(self._marked)
        for collective in self._collectives:
            with selection.stream(target):
                collective.wait()
        inputs = self._inputs
        if (memory := inputs.objects) is not None:
            protect(target, memory)
            inputs.event = inputs.objects = None
        if self._outputs:
            outputs = [storage for each in self._outputs if (storage := each()) is not None]
            for storage in outputs:
                sentry_of(storage).unjoined = None
            lend(stream, outputs, target)
        for other in others:
            other.wait_stream(target)

    def _end(
        self, side: Stream, origins: tuple[Stream, ...], watcher: Watcher, nodes: range, ran: bool
    ) -> None:
        """The function is over. It made the autograd `nodes`, and perhaps `ran` compiled code."""
        inputs = self._inputs = watcher.inputs
        inputs.serial = next(serials)  # Later work on the stream is not the branch's.
        inputs.event = self._done = side.record_event()
        self._origins = origins
        results = watcher.survivors(differentiated=bool(nodes))
        if results or type(self._result) not in SCALARS:
            results = self._hand_over(side, watcher, results)
        alone = (ran and not watcher.saw_a_graph) or (
            replays.in_use(side) and (ran or replays.will_overwrite(side, inputs.objects))
        )
        if nodes:
            # The backward pass reads the inputs on this stream, and then drops them.
            protect(side, inputs.objects)
            results += inputs.objects.values()  # It may have written to one.
            with private.no_subclasses():
                rejoin = backward.Rejoin(origins[0], side._shared, alone or watcher.gave_up)
                rejoin.attach(results, nodes)
        if alone:
            for origin in origins:
                origin._wait_for(self._done)

    def _hand_over(
        self, side: Stream, watcher: Watcher, survivors: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Prepares what the function returned or left behind for the caller, and lists it."""
        result = self._result
        leaves = [result] if type(result) is torch.Tensor else containers.leaves(result)
        returned = {}
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                returned[id(leaf)] = leaf
            elif isinstance(leaf, _Collective):
                self._collectives = (*self._collectives, leaf)
        hidden = [tensor for tensor in survivors if id(tensor) not in returned]
        tensors = [*returned.values(), *hidden]
        outputs = watcher.made(tensors)
        protect(side, outputs)  # The function may have used a third stream.
        self._outputs = [*map(weakref.ref, outputs)]
        for storage in outputs:
            sentry_of(storage).unjoined = self._done
        if hidden:
            new = (each for each in hidden if outputs.keys() & containers.memory_in(each).keys())
            self._marked = pending.mark(new, self._done, self._origins)
        return tensors

    @eager
    def __del__(self, finalize: Callable[..., None] = finalize) -> None:
        if self._origins:
            finalize(self._join_origins)

    def _join_origins(self) -> None:
        stream, origins = self._stream, self._origins
        if stream is not None and not stream._backend.is_lost:
            # A wait cannot cross the edge of a graph capture.
            same = origins[0]._capturing() == self._done._captured
            self._join(stream, *origins if same else (stream,))


@eager
def fork(
    stream: StreamLike | None, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> Branch[T]:
    """Calls `fn(*args, **kwargs)` now, with `stream` current and ordered after the current stream.

    `join()` on the result makes the current stream wait, and returns what `fn` returned. Whatever
    `fn` touches stays valid for as long as the branch needs it, the backward pass included. Until
    the join, do not write to what `fn` uses, nor read what it changes in place.

    If `fn` raises, the branch is joined first. `stream=None` calls `fn` in place, with no overlap.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {describe(fn)}")
    branch: Branch[T] = Branch()
    side = stream if stream is None or isinstance(stream, Stream) else as_stream(stream)
    if side is None or not _CAN_WATCH:
        branch._result = fn(*args, **kwargs)
    elif is_profiling():
        in_row("fork", _run_on, side, branch, fn, args, kwargs)
    else:
        _run_on(side, branch, fn, args, kwargs)
    if type(branch._result) in _LAZY:
        _refuse_lazy(fn, branch._result)
    return branch


def _run_on(side: Stream, branch: Branch[T], fn: Callable[..., T], args: Any, kwargs: Any) -> None:
    branch._stream = side
    torch.autocast_increment_nesting()
    in_autocast = torch.autocast_decrement_nesting() > 0
    origins = order_after_current(side)
    watcher = Watcher(side._shared, origins[0], in_autocast)
    # They are claimed even if only an extension uses them, whose calls are not seen.
    for argument in (*args, *kwargs.values()) if kwargs else args:
        watcher.meet(argument)
    call = fn
    if in_autocast:
        call = _without_cached_casts(call)
    if (hooks := _torch.saved_tensor_hooks(False)) is not None:
        call = backward.unpacking_on(origins[0], side._shared, call, *hooks)
    first_node, compiled_calls = _torch.next_node_number(), private.compiled_calls()
    try:
        try:
            side.__enter__(getattr(fn, "__name__", type(fn).__name__) if observers else "")
            try:
                branch._result = watcher.run(call, args, kwargs)
            finally:
                side.__exit__(None, None, None)
        finally:
            nodes = range(first_node, _torch.next_node_number())
            ran = compiled_calls is None or compiled_calls != private.compiled_calls()
            branch._end(side, origins, watcher, nodes, ran)
    except BaseException:
        if branch._origins:
            branch._join(side, *origins)
        raise


def _without_cached_casts(fn: Callable[P, T]) -> Callable[P, T]:
    """Autocast's cache would hand one stream a cast that another has yet to make, or frees."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        enabled = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            return fn(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(enabled)

    return call


def _refuse_lazy(fn: Any, result: Any) -> None:
    body = getattr(fn, "forward", fn)
    if type(result) is GeneratorType and not inspect.isgeneratorfunction(body):
        return  # The function has run, and returned a generator.
    if type(result) is CoroutineType:
        result.close()
    raise TypeError(
        "fn is a generator or coroutine function, whose body would run later, off the stream"
    )
