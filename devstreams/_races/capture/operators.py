"""The dispatch mode. It sees torch's operators below autograd, backward ones included."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devstreams._core import private
from devstreams._core.containers import PLAIN
from devstreams._core.eager import eager
from devstreams._core.stream import as_stream
from devstreams._races.capture.effects import Effects, Kind
from devstreams._races.capture.judging import OperatorCall
from devstreams._races.capture.python_calls import MONITORING, CallWatch
from devstreams._races.model.checker import Checker

_native = private.checker
_effects: dict[int, Effects] = {}  # By id, because an operator hashes in Python.
_NO_KEYWORDS: Mapping[str, Any] = {}
_NOTHING, _WORK = Kind.NOTHING, Kind.WORK


class OperatorMode(_native.DispatchMode):  # type: ignore[misc, name-defined]
    supports_higher_order_operators = True

    def __init__(self, checker: Checker, calls: CallWatch) -> None:
        super().__init__()
        #: None once the check is over. A thread may have the mode for a little longer.
        self.checker: Checker | None = checker
        self.thread = checker.lanes.thread
        self._calls = calls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a function first called under the check is never compiled.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `eager` does it, without the seconds that importing dynamo takes.

    # `with mode:` also saves and restores process-wide flags, which two threads would garble.

    def push_here(self) -> None:
        _native.push_mode(self)

    def pop_here(self) -> bool:
        """Takes the mode off this thread, unless another is on top of it."""
        depth = _native.mode_count()
        if not depth or _native.mode_at(depth - 1) is not self:
            return False
        _native.pop_mode(None)
        return True

    @eager
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        effects = _effects.get(id(func)) or _effects.setdefault(id(func), Effects(func))
        checker = self.checker
        if effects.kind is _NOTHING or checker is None or self.thread.hidden:
            return effects.run(*args, **kwargs)
        if effects.kind is not _WORK:
            return self._other(checker, effects, args, kwargs)
        # A profile function would hear of each call that the checker makes. Putting it back also
        # undoes its removal by Python, which follows any exception that it raises.
        profile = self.thread.profile
        if profile is None and MONITORING is None:  # One of autograd's threads, which never end.
            profile = self.thread.profile = self._calls.profile
        if profile is not None:
            sys.setprofile(None)
        try:
            site = checker.lanes.sites.here()
            call = site and OperatorCall(checker, effects, site, args, kwargs)
            result = effects.run(*args, **kwargs)
            if call:
                call.finish(result)
        finally:
            if profile is not None:
                sys.setprofile(self.thread.profile)
        return result

    def _other(self, checker: Checker, effects: Effects, args: Sequence[Any], kwargs: Any) -> Any:
        first = args[0]
        if effects.kind is Kind.GUARD:
            result = effects.operator(*args, **kwargs)
            with checker:
                lane = checker.lanes.of(as_stream(args[1]))
                for use in checker.uses([first], False):
                    use.allocation.guard(lane)
            return result
        if type(first) not in PLAIN or first.is_nested or first.layout is not torch.strided:
            return effects.operator(*args, **kwargs)
        self.push_here()
        try:
            return _native.call_at_key_of(effects.operator)(_native.composite_key, *args, **kwargs)
        finally:
            self.pop_here()
