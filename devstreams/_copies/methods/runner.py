"""`Route`: runs a plan, by trying its methods in order until the driver takes one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from typing_extensions import Self

from devstreams._copies import planner
from devstreams._copies.methods import dma, operators
from devstreams._copies.methods.kernel import kernel
from devstreams._copies.methods.views import as_words
from devstreams._copies.planner import Content, Plan
from devstreams._core.errors import DriverError
from devstreams._core.stream import Stream
from devstreams._core.strides import WIDEST_WORD, Layout
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base import D2D, D2H, H2D, Backend

#: Queues a copy, given the stream, the destination and the source. False if the driver refuses.
Method: TypeAlias = Callable[..., bool]

#: From here on, wider elements save torch's operators more time than the views take to make.
WIDEN_BYTES = 4 << 20
#: Up to here, a copy on a stream of negative priority overtakes those of other streams.
URGENT_BYTES = 16 << 20

_BY_ADDRESS = {
    "contiguous": dma.contiguous,
    "pitched": dma.pitched,
    "batched": dma.batched,
    "kernel": kernel,
}


class Route:
    """A plan on one backend. Without an `itemsize`, the tensors only say where it starts."""

    def __init__(
        self, backend: Backend, plan: Plan, itemsize: int | None, copy_part: operators.CopyPart
    ) -> None:
        self.backend, self._itemsize, self.copy_part = backend, itemsize, copy_part
        self._adopt(plan)

    def _adopt(self, plan: Plan) -> None:
        self.plan, self.blocking = plan, plan.blocking
        self.tracked = plan.content is Content.TRACKED
        self._names = plan.methods if plan.layout.width or self.tracked else ()
        self._methods: dict[str, Method] = {}

    def _with(self, plan: Plan) -> Self:
        route = copy.copy(self)
        route._adopt(plan)
        for derived in ("_overtaking", "unbounced"):
            vars(route).pop(derived, None)
        return route

    def insisting_on(self, method: object) -> Self:
        """With only the method that the user asked for."""
        return self._with(planner.forced(self.plan, method, self.backend.name))

    def on(self, stream: Stream, count: int = 1) -> Self:
        """DMA knows no priorities, so an urgent stream's small copy takes the kernel if it can."""
        plan = self.plan
        if not stream._is_urgent() or plan.kind == D2D or "kernel" not in plan.methods[1:]:
            return self
        return self if count * plan.layout.nbytes > URGENT_BYTES else self._overtaking

    @functools.cached_property
    def _overtaking(self) -> Self:
        others = (name for name in self.plan.methods if name != "kernel")
        return self._with(self.plan._replace(methods=("kernel", *others)))

    @functools.cached_property
    def unbounced(self) -> Self:
        """For the crossing inside a bounce, which would fall back on bouncing for ever."""
        others = (name for name in self.plan.methods if name != "bounced")
        return self._with(self.plan._replace(methods=(*others,)))

    def emptied(self) -> Self:
        """One that moves nothing."""
        return self._with(self.plan._replace(layout=Layout(0)))

    def run(self, stream: Stream, dst: torch.Tensor, src: torch.Tensor, *indices: Any) -> None:
        failure = None
        for name in self._names:
            method = self._methods.get(name) or self._methods.setdefault(name, self.bind(name))
            try:
                if name in self.plan.waiting:
                    if self._run_waiting(name, method, stream, dst, src, *indices):
                        return
                elif method(stream, dst, src, *indices):
                    return
            except (torch.OutOfMemoryError, DriverError) as error:
                if getattr(error, "code", None) is not None:  # No mere refusal of an inner route.
                    raise
                failure = error.with_traceback(None)
        if self._names:
            names = " or ".join(map(repr, self._names))
            raise failure or DriverError(
                f"the {self.backend.name} backend refused {names} on {stream!r}"
            )

    def _run_waiting(self, name: str, method: Method, stream: Stream, *arguments: Any) -> bool:
        if not self.blocking:  # Otherwise the caller has asked.
            check_host_wait(stream, None, stream._capturing())
        stream._drain()
        done = method(stream, *arguments)
        if done and self.plan.kind == D2H and name not in ("torch", "staged"):
            stream._drain()  # A driver does not promise to be done with pageable memory.
        return done

    def sender(self, name: str) -> dma.Send | None:
        """The method of this name, if it needs only addresses."""
        if name == "contiguous" and self.plan.kind not in self.backend.copy_engine.limits.linear:
            return None
        make = _BY_ADDRESS.get(name)
        return None if make is None else make(self.backend, self.plan)

    def bind(self, name: str) -> Method:
        plan = self.plan
        if (send := self.sender(name)) is not None:
            return lambda stream, dst, src: send(stream, dst.data_ptr(), src.data_ptr())
        word = None if name == "contiguous" else self._word()
        direct = plan.content is Content.BYTES and self.backend.copy_engine.limits.pageable
        queued = plan.kind == D2D or (plan.kind == H2D and direct) or name not in plan.waiting
        buffered = {"bounced": operators.bounced, "staged": operators.staged}.get(name)

        def method(stream: Stream, dst: torch.Tensor, src: torch.Tensor) -> bool:
            if word:
                dst, src = as_words(plan.layout, word, dst, src)
            with operators.selected(stream):
                if buffered is not None:
                    return buffered(plan, self.copy_part, stream, dst, src)
                if name == "contiguous":
                    return operators.by_rows(plan, dst, src)
                return operators.with_copy(self.backend, plan, dst, src, queued)

        return method

    def _word(self) -> int | None:
        """The size of the integers in which torch's operators move bytes, if not as they are."""
        plan, itemsize, exact = self.plan, self._itemsize, self.backend.copy_engine.limits.operators
        if itemsize is None:
            return plan.word if exact else 1
        if not exact or plan.content is not Content.BYTES or plan.word <= itemsize:
            return None
        # The host's operators are quick on wide rows already, and share out work by the element.
        helps = itemsize < 4 if plan.kind == D2D else plan.layout.width <= 4 * WIDEST_WORD
        return plan.word if helps and plan.layout.nbytes >= WIDEN_BYTES else None
