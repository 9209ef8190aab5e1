"""Sees calls that never reach torch's dispatcher, such as `Tensor.numpy` and `Event.query`.

A `TorchFunctionMode` would see the first kind, but it changes results: torch's attention layers
leave their fast path under one. So the interpreter reports them. Python 3.12 can do that for
chosen call sites alone. Before it, a thread's profile function hears of every call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import BuiltinMethodType, CodeType, FrameType, MethodDescriptorType
from typing import Any, TypeAlias

from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._races.model.sites import OUR_FOLDER

#: Is given the object that a C method was called on, and a way to call the method again.
MethodHook: TypeAlias = Callable[[Any, Callable[[], Any]], None]
#: Is given the frame of a Python function.
FrameHook: TypeAlias = Callable[[FrameType], None]

MONITORING: Any = getattr(sys, "monitoring", None)
# Python 3.10 copies a frame's variables at each of its events, which keeps a dropped tensor alive.
_COPIES_LOCALS = sys.version_info < (3, 11)
# Those that Python has not set aside for a kind of tool come first.
_TOOL_IDS = (4, 3, 5, 2, 1, 0)


class CallWatch:
    def __init__(self) -> None:
        #: Hooks for methods written in C, by name. They must all be there before `start`.
        self.before: dict[str, MethodHook] = {}
        self.after: dict[str, MethodHook] = {}
        self._starts: dict[CodeType, FrameHook] = {}
        self._returns: dict[CodeType, FrameHook] = {}
        self._function_names: set[str] = set()
        self._method_names: frozenset[str] = frozenset()
        self._tool: int | None = None

    def start(self) -> None:
        self._method_names = frozenset((*self.before, *self.after))
        if MONITORING is None:
            return
        self._tool = next((tool for tool in _TOOL_IDS if MONITORING.get_tool(tool) is None), None)
        if self._tool is None:
            raise DevStreamsError("check_races needs a tool id of sys.monitoring, and none is free")
        MONITORING.use_tool_id(self._tool, "devstreams")
        for event, callback in self._callbacks().items():
            MONITORING.register_callback(self._tool, event, callback)
        MONITORING.set_events(self._tool, MONITORING.events.CALL | MONITORING.events.PY_UNWIND)
        for code in (*self._starts, *self._returns):
            self._monitor(code)

    def stop(self) -> None:
        self._method_names = frozenset()
        if self._tool is not None:
            MONITORING.set_events(self._tool, 0)
            for code in (*self._starts, *self._returns):
                MONITORING.set_local_events(self._tool, code, 0)
            for event in self._callbacks():
                MONITORING.register_callback(self._tool, event, None)
            MONITORING.free_tool_id(self._tool)
            self._tool = None

    def function(
        self, function: Any, *, start: FrameHook | None = None, end: FrameHook | None = None
    ) -> None:
        """Hooks a Python function. `end` is called whether it returns or raises."""
        code = function.__code__
        self._function_names.add(code.co_name)
        for hooks, hook in ((self._starts, start), (self._returns, end)):
            if hook is not None:
                hooks[code] = hook
        self._monitor(code)

    def _monitor(self, code: CodeType) -> None:
        if self._tool is not None:
            events = MONITORING.events
            MONITORING.set_local_events(self._tool, code, events.PY_START | events.PY_RETURN)

    @eager
    def profile(self, frame: FrameType, event: str, argument: Any) -> None:
        """Takes the events of `sys.setprofile`, which stand in for `sys.monitoring`."""
        if not self._method_names:  # The check is over, and nobody else can reach this thread.
            sys.setprofile(None)
        elif event == "call" or event == "return":
            if _COPIES_LOCALS and frame.f_back is not None:
                frame.f_back.f_locals  # noqa: B018 (renews the caller's copy)
            # A name is far cheaper to hash than a code object.
            if frame.f_code.co_name in self._function_names:
                hooks = self._starts if event == "call" else self._returns
                if hook := hooks.get(frame.f_code):
                    hook(frame)
        elif argument.__name__ in self._method_names and event != "c_exception":
            methods = self.before if event == "c_call" else self.after
            self._method(methods, frame.f_code, argument, None)

    def _callbacks(self) -> dict[int, Callable[..., object]]:
        events = MONITORING.events
        return {
            events.CALL: self._calling,
            events.C_RETURN: self._called,
            events.PY_START: self._starting,
            events.PY_RETURN: self._returning,
            events.PY_UNWIND: self._returning,
        }

    @eager
    def _calling(self, code: CodeType, offset: int, target: Any, first: object) -> object:
        if self._method_names.isdisjoint(code.co_names) or code.co_filename.startswith(OUR_FOLDER):
            return MONITORING.DISABLE
        self._method(self.before, code, target, first)
        return None

    @eager
    def _called(self, code: CodeType, offset: int, target: Any, first: object) -> None:
        self._method(self.after, code, target, first)

    @eager
    def _starting(self, code: CodeType, offset: int) -> None:
        if hook := self._starts.get(code):
            hook(sys._getframe(1))

    @eager
    def _returning(self, code: CodeType, offset: int, result: object) -> None:
        if code.co_name in self._function_names and (hook := self._returns.get(code)):
            hook(sys._getframe(1))

    @staticmethod
    def _method(hooks: dict[str, MethodHook], caller: CodeType, target: Any, first: object) -> None:
        kind = type(target)
        if kind is not BuiltinMethodType and kind is not MethodDescriptorType:
            return
        hook = hooks.get(target.__name__)
        if hook is None or caller.co_filename.startswith(OUR_FOLDER):
            return
        if kind is BuiltinMethodType:
            hook(target.__self__, target)
        else:
            hook(first, lambda: target(first))
