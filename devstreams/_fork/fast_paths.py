"""Lets torch's attention layers take their fused inference path inside a branch.

They leave it under any function mode, and their results then differ. So our modes step aside for
the one line that asks, which a trace function finds. The fused call itself is still seen.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from devstreams._core import private

_LAYERS = torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder
_FORWARDS = {layer.forward.__code__ for layer in _LAYERS}


def keep(frame: FrameType, ours: type) -> None:
    """Called when `frame` asks for a tensor's `dim`, as each layer does before that line."""
    code = frame.f_code
    if code.co_name != "forward" or code not in _FORWARDS or sys.gettrace() is _ignore:
        return
    if frame.f_locals["self"].training:
        return
    line = _asking_line(code)
    if line is None or frame.f_lineno > line:
        return
    outer, outer_here = sys.gettrace(), frame.f_trace
    aside: list[object] = []

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and frame.f_lineno == line and not aside:
            _step_aside(aside, ours)
        elif aside or event == "return" or frame.f_lineno > line:
            for mode in reversed(aside):
                private.branches.push_mode(mode)
            frame.f_trace = outer_here
            sys.settrace(outer)
            return outer_here and outer_here(frame, event, argument)
        return trace

    frame.f_trace = trace
    sys.settrace(_ignore)


def _ignore(frame: FrameType, event: str, argument: object) -> None:
    """Traces no further frame."""


@functools.cache
def _asking_line(code: CodeType) -> int | None:
    starts = dict(dis.findlinestarts(code))
    line = None
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.argval == "has_torch_function":
            return line
    return None


def _step_aside(aside: list[object], ours: type) -> None:
    while private.branches.mode_count():
        mode = private.branches.pop_mode()
        if not isinstance(mode, ours):
            private.branches.push_mode(mode)
            return
        aside.append(mode)
