"""Sees which memory a forked function touches, and which of its own memory outlives it."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from types import MethodWrapperType
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from devstreams._core import containers, private, replays
from devstreams._core.containers import PLAIN, SCALARS, Memory, has_own_memory
from devstreams._core.lifetime import Claim
from devstreams._core.selection import set_stream
from devstreams._core.sentries import guard, sentry_of
from devstreams._core.stream import Stream
from devstreams._fork import fast_paths

_Tensor, _ref = torch.Tensor, weakref.ref
_DIM, _DATA_PTR = torch.Tensor.dim, torch.Tensor.data_ptr
_is_traced = torch.compiler.is_dynamo_compiling
_SEQUENCES = frozenset((list, tuple))
_GONE: Any = type(None)  # Calling it gives None, as calling a dead reference does.

#: Tensors by their ids. A dead one's entry is overwritten when its address is used again.
_Tensors: TypeAlias = dict[int, weakref.ref[torch.Tensor]]


class Watcher(TorchFunctionMode):
    """A storage that the function did not make is an input, and goes into `claim`.

    What it makes is noted only weakly, so that its temporaries are freed as they would be anyway.
    """

    #: Whether the function has gone on without overlap, on the stream that it was forked from.
    gave_up = False

    def __init__(self, stream: Stream, origin: Stream, autocast: bool) -> None:
        self._stream, self._origin, self._autocast = stream, origin, autocast
        self.claim = Claim(None, 0, {})
        self._compiled_calls = private.compiled_calls()
        # The plain tensors that need no more care, and what the function's calls returned.
        self._seen: _Tensors = {}
        self._results: _Tensors = {}
        # The storages of the results. They are asked for only when a new tensor is met.
        self._own: set[weakref.ref[torch.UntypedStorage]] = set()
        self._unasked: _Tensors = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _is_traced():  # The compiled code's own calls are seen when it runs.
            return func(*args, **(kwargs or {}))
        seen = self._seen
        for argument in args:
            if type(argument) not in SCALARS and seen.get(id(argument), _GONE)() is not argument:
                self._meet_argument(func, argument, func is _DATA_PTR)
        if self._autocast:  # The function may have enabled the cache again.
            torch.set_autocast_cache_enabled(False)
        if kwargs:
            for name, argument in kwargs.items():
                if type(argument) not in SCALARS:
                    self._meet_argument(func, argument, name == "out")
            result = func(*args, **kwargs)
        else:
            result = func(*args)
        if type(func) is MethodWrapperType:  # An attribute such as `grad`, which is not new.
            self._meet_attribute(func, args, result)
        elif type(result) is _Tensor:
            key = id(result)
            seen[key] = self._results[key] = self._unasked[key] = _ref(result)
        elif type(result) not in SCALARS:
            self._note(result)
        elif func is _DIM:
            fast_paths.keep(sys._getframe(1), Watcher)
        return result

    def _meet_argument(self, func: object, value: Any, may_be_temporary: bool) -> None:
        if type(value) in _SEQUENCES:
            for item in value:
                if type(item) not in SCALARS and self._seen.get(id(item), _GONE)() is not item:
                    self._meet_argument(func, item, may_be_temporary)
            return
        if type(value) not in PLAIN and type(func) is not MethodWrapperType:
            for tensor in containers.tensors_in(value):
                self._give_up_for(tensor)
        self.meet(value, may_be_temporary)

    def _give_up_for(self, tensor: torch.Tensor) -> None:
        """Autograd does not guard a wrapper's gradient, such as a `DTensor`, between streams."""
        if not (torch.is_grad_enabled() and tensor.requires_grad) or has_own_memory(tensor):
            return
        if self._stream._backend.current(self._stream.device_index) is self._stream:
            self.gave_up = True
            self._origin.wait_stream(self._stream)
            set_stream(self._origin)

    def meet(self, value: Any, may_be_temporary: bool = False) -> None:
        """Claims the memory in `value` that is neither claimed yet nor the function's own."""
        while self._unasked and type(value) is not torch.nn.Parameter:
            if (result := self._unasked.popitem()[1]()) is not None:
                self._own.update(map(_ref, containers.memory_in(result)))
        for storage, tensor in containers.memory_in(value).items():
            if storage in self.claim.objects:
                continue
            if _ref(storage) in self._own or (
                (may_be_temporary or self._stream._backend.graph_trees in sys.modules)
                and self._is_settled(tensor, storage, may_be_temporary)
            ):
                self._note(tensor)
            else:
                self._claim(tensor, storage)
        if type(value) in PLAIN:
            self._seen[id(value)] = _ref(value)

    def _is_settled(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, may_be_temporary: bool
    ) -> bool:
        """Compiled code allocates out of sight, so memory that it shows us may be its own."""
        stream = self._stream
        if replays.in_use(stream) and self.ran_compiled_code():
            return True  # The branch will not overlap, and a replay counts who holds its memory.
        # A guard costs a temporary nothing, and is safe for an input.
        unsure = may_be_temporary and self.ran_compiled_code()
        return unsure and guard(stream, storage, sentry_of(storage), tensor)

    def _claim(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
        self.claim.objects[storage] = tensor
        sentry, stream = sentry_of(storage), self._stream
        if not sentry.has_running_branch(stream):
            sentry.holds[stream._key], sentry.branches = (stream, self.claim), True
        if (made := sentry.unjoined) is not None:  # Such as a table that a sibling has cached.
            stream._wait_for(made)

    def _meet_attribute(self, func: Any, args: tuple[Any, ...], result: object) -> None:
        if func.__name__ == "__set__":  # The value lives on where no Python name shows it.
            for storage, tensor in containers.memory_in(args[1]).items():
                self._claim(tensor, storage)
        elif isinstance(result, _Tensor):
            self.meet(result)
            self._note(result)

    def _note(self, result: object) -> None:
        for tensor in containers.tensors_in(result):
            self._results[id(tensor)] = self._unasked[id(tensor)] = _ref(tensor)

    def ran_compiled_code(self) -> bool:
        return self._compiled_calls is None or self._compiled_calls != private.compiled_calls()

    def survivors(self, differentiated: bool) -> list[torch.Tensor]:
        """The results of its calls that outlive the function, but not those that it only saved."""
        results = self._results.values()
        if differentiated:
            return [each() for each in results if _is_named(each, _unnamed_count())]  # type: ignore[misc]
        return [tensor for each in results if (tensor := each()) is not None]

    def made(self, tensors: Iterable[torch.Tensor]) -> Memory:
        """The memory of `tensors` that is not an input's."""
        found: Memory = {}
        for tensor in {id(each): each for each in tensors}.values():
            found |= containers.memory_in(tensor)
        for storage in found.keys() & self.claim.objects.keys():
            del found[storage]
        return found


def _is_named(reference: weakref.ref[torch.Tensor], unnamed_count: int) -> bool:
    """Whether Python code can reach the tensor. One that autograd saved is alive either way."""
    tensor = reference()
    if tensor is None:
        return False
    return (
        private.branches.use_count_method_of(tensor)() == 1
        or sys.getrefcount(tensor) > unnamed_count
    )


@functools.cache
def _unnamed_count() -> int:
    """What `_is_named` counts for a tensor that only C++ has, which varies with the interpreter."""
    owner = torch.zeros(1, device="cpu")
    owner.grad = torch.zeros(1, device="cpu")
    reference = _ref(owner.grad)
    return next((count for count in range(9) if not _is_named(reference, count)), 0)


private.skip_frames(Watcher.__torch_function__)
