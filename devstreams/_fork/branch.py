"""`fork` and `Branch`: overlap that cannot corrupt memory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from devstreams._core.arguments import describe
from devstreams._core.containers import unnest
from devstreams._core.device import DeviceGuard
from devstreams._core.eager import eager
from devstreams._core.lifetime import hold, protect
from devstreams._core.observer import observers
from devstreams._core.scopes import local
from devstreams._core.stream import Stream, StreamLike, as_stream

P = ParamSpec("P")
T = TypeVar("T")
# With their storages, since `tensor.data = ...` frees one although the tensor is held.
Inputs = Sequence[tuple[torch.Tensor, torch.UntypedStorage]]

# `fork` and `join` are written flat, with a short cut for plain tensors, because each Python call
# adds 2% to a pair that already costs little more than its calls into the driver.
_Tensor = torch.Tensor


class Branch(Generic[T]):
    """The work that one `fork` queued. Dropping it joins the stream that it was forked from."""

    __slots__ = ("__weakref__", "_caller", "_inputs", "_mark", "_origin", "_result", "_stream")

    _result: T
    # None for a function that was called in place.
    _stream: Stream | None
    # The current stream of its device at the fork, and that of the current device if it is another.
    _origin: Stream
    _caller: Stream | None
    # The end of the branch. The first join uses it up.
    _mark: Any
    _inputs: Inputs

    @eager
    def join(self) -> T:
        """Makes the current stream wait for the branch, and returns the function's result.

        The result is safe to use and to drop on the current stream.
        """
        stream = self._stream
        if stream is None:
            for work in unnest(self._result)[1]:
                work.wait()
            return self._result
        target, key = self._origin, stream._get(-1)
        if key != target._key:
            backend, index = stream._backend, stream._key[1]
            target = backend.stream_for(key)
            if key[1] != index:
                # Operators on the result use its own device's current stream, so that waits too.
                self._join(stream, backend.current(index))
                target.wait_stream(backend.current(index))
                return self._result
        return self._join(stream, target)

    def _join(self, stream: Stream, target: Stream) -> T:
        mark, inputs = self._mark, self._inputs
        self._mark, self._inputs = None, ()
        if observers:
            for observer in observers:
                observer.stalling(target)
        target._wait_mark(mark or stream._mark(), stream)
        # `target` now comes after the branch, so guarding for it guards for both. For an input
        # that `target` allocated this does nothing, and the block can be reused at once.
        backend = target._backend
        owns, record_stream = backend.owns, backend.record_stream
        others = []
        for tensor, storage in inputs:
            if tensor.untyped_storage() is storage and tensor.get_device() >= 0 and owns(storage):
                record_stream(tensor, target)
            else:
                others.append(tensor)
                if tensor.untyped_storage() is not storage:
                    hold(target, storage)
        if others:
            protect(target, others)
        result: Any = self._result
        if type(result) is _Tensor and not (observers or result.requires_grad):
            try:
                plain = result.get_device() >= 0 and owns(result.untyped_storage())
            except NotImplementedError:
                plain = False
            if plain:
                record_stream(result, target)
                return self._result
        if result is not None or observers:
            self._adopt_result(stream, target, inputs)
        return self._result

    def _adopt_result(self, stream: Stream, target: Stream, inputs: Inputs) -> None:
        outputs, works = unnest(self._result)
        saved = any(output.requires_grad for output in outputs)
        for work in works:
            with target:
                work.wait()
        protect(target, outputs)
        if saved or observers:
            tensors = [tensor for tensor, _ in inputs]
            # The backward pass reads saved inputs on the branch's stream, and then drops them.
            if saved:
                protect(stream, tensors)
            for observer in observers:
                observer.waited(target, self)
                observer.protected(target, tensors + outputs)
                if saved:
                    observer.protected(stream, tensors)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit there is nothing left to order, and torch_npu has already shut down.
        if self._mark is not None and self._stream is not None and not exiting():
            stream, origin = self._stream, self._origin
            outer = local.dropping
            try:
                local.dropping = True
                # A wait cannot cross the edge of a graph capture.
                self._join(stream, origin if origin._capturing() == stream._capturing() else stream)
                if self._caller is not None:
                    self._caller.wait_stream(origin)
            finally:
                local.dropping = outer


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
    branch: Branch[Any] = Branch()
    branch._mark = branch._result = branch._caller = None
    if not isinstance(stream, Stream):
        if stream is None:
            branch._stream, branch._result = None, fn(*args, **kwargs)
            return branch
        stream = as_stream(stream)

    key, select, previous = stream._key, stream._select, stream._get(-1)
    if previous[1] != key[1]:
        return _fork_on_other_device(stream, fn, args, kwargs)
    try:
        origin = stream._backend.streams[previous]
    except KeyError:
        origin = stream._backend.stream_for(previous)

    inputs = []
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if type(argument) is _Tensor:
            try:
                inputs.append((argument, argument.untyped_storage()))
                continue
            except NotImplementedError:  # It is sparse, or under `vmap` or `grad`.
                pass
        for tensor in unnest(argument)[0]:
            inputs.append((tensor, tensor.untyped_storage()))
    branch._inputs, branch._stream, branch._origin = inputs, stream, origin

    stream.wait_stream(origin)
    if observers:
        for observer in observers:
            observer.entered(stream, getattr(fn, "__name__", type(fn).__name__))
    try:
        try:
            select(*key)
            branch._result = fn(*args, **kwargs) if kwargs else fn(*args)  # type: ignore[call-arg]
        finally:
            if observers:
                for observer in observers:
                    observer.left(stream)
                    observer.recorded(stream, branch)
            select(*previous)
            branch._mark = stream._mark()
    except BaseException:
        branch._join(stream, origin)
        raise
    if type(branch._result) is CoroutineType:
        branch._result.close()
        raise TypeError("fn is a coroutine function, whose body would run later, off the stream")
    return branch


def _fork_on_other_device(
    stream: Stream, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Branch[T]:
    backend, caller = stream._backend, stream._backend.current(-1)
    stream.wait_stream(caller)
    try:
        with DeviceGuard(backend, stream.device_index):
            branch = fork(stream, fn, *args, **kwargs)
    except BaseException:
        caller.wait_stream(stream)
        raise
    branch._caller = caller
    return branch
