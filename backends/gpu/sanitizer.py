"""Tells torch's CUDA sanitizer of our waits, copies and launches, which go straight to the driver.

Nothing is observed until a program imports the sanitizer, so until then it costs nothing.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from devstreams import Stream
from devstreams.backends.base import Observer, PrivateNames, Tracer, observe

_MODULE = "torch.cuda._sanitizer"
# No real event has this handle.
_WAIT_STREAM = -1


def inform_once_imported(tracer: Tracer) -> None:
    if _MODULE in sys.modules:
        observe(_Informant(tracer))
    else:
        sys.meta_path.insert(0, _ImportWatch(tracer))


class _ImportWatch:
    """A finder that finds nothing."""

    def __init__(self, tracer: Tracer) -> None:
        self._waiting = [tracer]

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == _MODULE and self._waiting:
            observe(_Informant(self._waiting.pop()))


class _Informant(Observer[Stream]):
    def __init__(self, tracer: Tracer) -> None:
        self._key = tracer.event_key

    @functools.cached_property
    def _torch(self) -> PrivateNames:
        handler, trace = f"{_MODULE}:EventHandler", "torch.cuda._gpu_trace"
        return PrivateNames(
            "torch's sanitizer over our calls",
            listeners=f"{trace}:EventRecordCallbacks.callback_list",
            modes="torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
            Handler=handler,
            Mode=f"{_MODULE}:CUDASanitizerDispatchMode",
            Errors=f"{_MODULE}:CUDASanitizerErrors",
            recorded=f"{handler}._handle_event_record",
            waited=f"{handler}._handle_event_wait",
            event_done=f"{handler}._handle_event_synchronization",
            stream_done=f"{handler}._handle_stream_synchronization",
            launched=f"{handler}._handle_kernel_launch",
        )

    def _applies_to(self, subject: Any) -> bool:
        imported = hasattr(sys.modules.get(_MODULE), "cuda_sanitizer")  # Its last line makes this.
        return imported and subject.device.type == "cuda" and self._torch.complete

    def _tell(self, subject: Any, what: str, *handles: int) -> None:
        """Every sanitizer follows the waits, even while it is not enabled."""
        if self._applies_to(subject):
            for listener in self._torch.listeners:
                if isinstance(handler := getattr(listener, "__self__", None), self._torch.Handler):
                    getattr(self._torch, what)(handler, *handles)

    def recorded(self, stream: Stream, event: torch.Event) -> None:
        self._tell(stream, "recorded", self._key(event), stream._native)

    def waited(self, stream: Stream, event: torch.Event) -> None:
        self._tell(stream, "waited", self._key(event), stream._native)

    def followed(self, stream: Stream, other: Stream) -> None:
        self._tell(stream, "recorded", _WAIT_STREAM, other._native)
        self._tell(stream, "waited", _WAIT_STREAM, stream._native)

    def reached(self, awaited: Stream | torch.Event) -> None:
        if isinstance(awaited, Stream):
            self._tell(awaited, "stream_done", awaited._native)
        else:
            self._tell(awaited, "event_done", self._key(awaited))

    def began(self, stream: Stream, name: str, reads: Sequence[Any], writes: Sequence[Any]) -> None:
        if not self._applies_to(stream):
            return
        for mode in self._torch.modes():
            if isinstance(mode, self._torch.Mode):
                read, written = _addresses(reads), _addresses(writes)
                roles = {each: ["input"] for each in read} | {each: ["output"] for each in written}
                access = read - written, written, set[int](), f"devstreams: {name}", roles
                if errors := self._torch.launched(mode.event_handler, stream._native, *access):
                    print(*errors, sep="\n", file=sys.stderr)  # As it does for an operator.
                    raise self._torch.Errors(errors)


def _addresses(views: Sequence[Any]) -> set[int]:
    """The sanitizer knows a tensor by its address, so it is not told of some blocks of one."""
    plain = (view for view in views if type(view) in (torch.Tensor, torch.nn.Parameter))
    dense = (view for view in plain if view.is_cuda and view.layout is torch.strided)
    return {view.data_ptr() for view in dense if view.numel()}
