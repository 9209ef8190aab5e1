"""The dispatch mode. It sees torch's operators below autograd, backward ones included."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from devstreams._core.eager import eager
from devstreams._core.stream import as_stream
from devstreams._races.capture.calls import MONITORING
from devstreams._races.capture.plans import COMPOSITE, Kind, Plan
from devstreams._races.capture.work import Work
from devstreams._races.model.checker import PLAIN, Checker

_private: Any = torch._C
_plans: dict[int, Plan] = {}  # By id, because an operator hashes in Python.
_NO_KEYWORDS: Mapping[str, Any] = {}
_NOTHING, _WORK = Kind.NOTHING, Kind.WORK


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, checker: Checker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: None once the check is over. A thread may have the mode for a little longer.
        self.checker: Checker | None = checker
        self.thread = checker.lanes.thread

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a function first called under the check is never compiled.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `eager` does it, without the seconds that importing dynamo takes.

    # `with mode:` also saves and restores process-wide flags, which two threads would garble.

    def push_here(self) -> None:
        _private._push_on_torch_dispatch_stack(self)

    def pop_here(self) -> bool:
        """Takes the mode off this thread, unless another is on top of it."""
        depth = _private._len_torch_dispatch_stack()
        if not depth or _private._get_dispatch_stack_at(depth - 1) is not self:
            return False
        _private._pop_torch_dispatch_stack(None)
        return True

    @eager
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        plan = _plans.get(id(func)) or _plans.setdefault(id(func), Plan(func))
        checker = self.checker
        if plan.kind is _NOTHING or checker is None or self.thread.hidden:
            return plan.run(*args, **kwargs)
        if plan.kind is not _WORK:
            return self._other(checker, plan, args, kwargs)
        # A profile function would hear of each call that the checker makes. Putting it back also
        # undoes its removal by Python, which follows any exception that it raises.
        profile = self.thread.profile
        if profile is None and MONITORING is None:  # One of autograd's threads, which never end.
            profile = self.thread.profile = checker.lanes.calls.profile
        if profile is not None:
            sys.setprofile(None)
        try:
            site = checker.lanes.sites.here()
            work = site and Work(checker, plan, site, args, kwargs)
            result = plan.run(*args, **kwargs)
            if work:
                work.finish(result)
        finally:
            if profile is not None:
                sys.setprofile(self.thread.profile)
        return result

    def _other(self, checker: Checker, plan: Plan, args: Sequence[Any], kwargs: Any) -> Any:
        first = args[0]
        if plan.kind is Kind.GUARD:
            result = plan.operator(*args, **kwargs)
            with checker:
                lane = checker.lanes.of(as_stream(args[1]))
                for use in checker.uses([first], False):
                    use.block.guard(lane)
            return result
        if type(first) not in PLAIN or first.is_nested or first.layout is not torch.strided:
            return plan.operator(*args, **kwargs)
        self.push_here()
        try:
            return plan.operator._op_dk(COMPOSITE, *args, **kwargs)
        finally:
            self.pop_here()
