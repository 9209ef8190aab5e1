"""Sees which memory a forked function touches, and which of its own memory outlives it."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import MethodWrapperType
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from devstreams._core import containers, private, replays
from devstreams._core.containers import PLAIN, SCALARS, Memory, has_own_memory
from devstreams._core.selection import set_stream
from devstreams._core.stream import Stream
from devstreams._fork import fast_paths
from devstreams._fork.compiled import CompiledGraph, expose_this_graph
from devstreams._fork.inputs import Inputs, is_named

_Tensor, _Parameter, _ref = torch.Tensor, torch.nn.Parameter, weakref.ref
_DIM, _GRAD = torch.Tensor.dim, torch.Tensor.grad
_LOAD: Any = torch.Tensor.module_load
_SPECIAL = _LOAD, torch.Tensor.backward, torch.autograd.backward
_is_traced = torch.compiler.is_dynamo_compiling
_SEQUENCES = frozenset((list, tuple))
_GONE: Any = type(None)  # Calling it gives None, as calling a dead reference does.

#: References to tensors, by id. A dead one's entry is overwritten when its address is used again.
_Tensors: TypeAlias = dict[int, Callable[[], torch.Tensor | None]]


class Watcher(TorchFunctionMode):
    """A storage that the function did not make is an input.

    What it makes is noted only weakly, so that its temporaries are freed as they would be anyway.
    """

    gave_up = False
    saw_a_graph = False
    _made_gradients = False

    def __init__(self, stream: Stream, origin: Stream, autocast: bool) -> None:
        self._stream, self._origin, self._autocast = stream, origin, autocast
        self.inputs = Inputs()
        # The plain tensors that need no more care, and what the function's calls returned.
        self._seen: _Tensors = {}
        self._results: _Tensors = {}
        # The storages of the results. They are asked for only when a new tensor is met.
        self._own: set[weakref.ref[torch.UntypedStorage]] = set()
        self._unasked: _Tensors = {}

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the branch's function. Its stream is current."""
        stream = self._stream
        try:
            if replays.in_use(stream) and torch.is_grad_enabled():
                # Autograd would guard a replay's gradient between streams, and break its pool. It
                # is not even watched, since torch 2.11 can replay wrongly after a recompilation.
                self._give_up()
                return fn(*args, **kwargs)
            try:
                private.branches.push_mode(self)
                return fn(*args, **kwargs)
            finally:
                private.branches.pop_mode()
        finally:
            if self.gave_up:
                stream.wait_stream(stream._backend.current(stream.device_index))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _is_traced():
            expose_this_graph()
            return func(*args, **(kwargs or {}))
        seen = self._seen
        for argument in args:
            if type(argument) not in SCALARS and seen.get(id(argument), _GONE)() is not argument:
                self._meet_argument(func, argument)
        if self._autocast:  # The function may have enabled the cache again.
            torch.set_autocast_cache_enabled(False)
        if not kwargs:
            result = func(*args)
        else:
            self._meet_argument(func, [*kwargs.values()])
            if func in _SPECIAL:
                return self._call_special(func, args, kwargs)
            result = func(*args, **kwargs)
        if type(func) is MethodWrapperType:  # An attribute such as `grad`, which is not new.
            self._meet_attribute(func, args, result)
        elif type(result) is _Tensor:
            key = id(result)
            seen[key] = self._results[key] = self._unasked[key] = _ref(result)
        elif type(result) not in SCALARS:
            self.saw_a_graph |= type(func) is CompiledGraph
            self._note(result)
        elif func is _DIM:
            fast_paths.keep(sys._getframe(1), Watcher)
        return result

    def _call_special(self, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if func is _LOAD:  # A swap follows, which weak references forbid.
            for notes in (self._seen, self._results, self._unasked):
                notes.pop(id(args[0]), None)
            return func(*args, **kwargs)
        # A backward pass adds to gradients and makes them, out of sight.
        self.meet(self._gradients())
        func(*args, **kwargs)
        self._made_gradients = True
        self._note(self._gradients())
        return None

    def _meet_argument(self, func: object, value: Any) -> None:
        if type(value) in _SEQUENCES:
            for item in value:
                if type(item) not in SCALARS and self._seen.get(id(item), _GONE)() is not item:
                    self._meet_argument(func, item)
            return
        if type(value) not in PLAIN and type(func) is not MethodWrapperType:
            with private.no_subclasses():
                for tensor in containers.tensors_in(value):
                    self._give_up_for(tensor)
        self.meet(value)

    def _give_up_for(self, tensor: torch.Tensor) -> None:
        """Autograd does not guard a wrapper's gradient, such as a `DTensor`, between streams."""
        if torch.is_grad_enabled() and tensor.requires_grad and not has_own_memory(tensor):
            self._give_up()

    def _give_up(self) -> None:
        """The function goes on without overlap, on the stream that it was forked from."""
        if self._stream._backend.current(self._stream.device_index) is self._stream:
            self.gave_up = True
            self._origin.wait_stream(self._stream)
            set_stream(self._origin)

    def meet(self, value: Any) -> None:
        """Claims the memory in `value` that is neither claimed yet nor the function's own."""
        while self._unasked and type(value) is not _Parameter:
            if (result := self._unasked.popitem()[1]()) is not None:
                self._own.update(map(_ref, containers.memory_in(result)))
        for storage, tensor in containers.memory_in(value).items():
            if storage in self.inputs.objects:
                continue
            if _ref(storage) in self._own:
                self._note(tensor)
            else:
                self.inputs.add(self._stream, storage, tensor)
        if type(value) in PLAIN:
            self._seen[id(value)] = _reference(value)

    def _meet_attribute(self, func: Any, args: tuple[Any, ...], result: object) -> None:
        if func.__name__ == "__set__":  # After `x.data = y`, only `x` shows that memory.
            self._made_gradients |= func.__self__ is _GRAD
            self._note(args)
        elif isinstance(result, _Tensor):
            self.meet(result)
            self._note(result)

    def _note(self, result: object) -> None:
        for tensor in containers.tensors_in(result):
            # A wrapper may be about to replace a module's weight.
            with private.no_subclasses():
                whole = (
                    type(tensor) in PLAIN or has_own_memory(tensor) or tensor.grad_fn is not None
                )
            for part in (tensor,) if whole else containers.dense_parts(tensor):
                self._results[id(part)] = self._unasked[id(part)] = _reference(part)

    def _gradients(self) -> list[torch.Tensor]:
        with private.no_subclasses():
            leaves = [tensor for tensor in self.inputs.objects.values() if tensor.is_leaf]
            return [leaf.grad for leaf in leaves if leaf.grad is not None]

    def survivors(self, differentiated: bool) -> list[torch.Tensor]:
        """The results of its calls that outlive the function, but not those that it only saved."""
        results = self._results.values()
        wanted = filter(is_named, results) if differentiated else results
        found = [tensor for each in wanted if (tensor := each()) is not None]
        return found + self._gradients() if self._made_gradients else found

    def made(self, tensors: Iterable[torch.Tensor]) -> Memory:
        """The memory of `tensors` that is not an input's."""
        found: Memory = {}
        for tensor in tensors:
            found |= containers.memory_in(tensor)
        for storage in found.keys() & self.inputs.objects.keys():
            del found[storage]
        return found


def _reference(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """`Module.to` may swap a parameter, which it refuses if there is a weak reference to that."""
    return itertools.repeat(tensor).__next__ if type(tensor) is _Parameter else _ref(tensor)


private.skip_frames(Watcher.__torch_function__)
