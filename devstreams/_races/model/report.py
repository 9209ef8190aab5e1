"""The text of a `RaceError`."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Iterable
from types import FrameType
from typing import TypeAlias

import torch

from devstreams._core.errors import RaceError
from devstreams._races.model.heap import Dropped
from devstreams._races.model.order import Lane, Step

#: The user's, innermost first.
Frames: TypeAlias = Iterable[FrameType]

_VERBS = {False: "reads", True: "writes"}
# By whether the earlier and the later access write.
_STREAM_KINDS = {
    (True, False): "unordered read after a write",
    (False, True): "unordered write after a read",
    (True, True): "unordered write after a write",
}
_HOST_KINDS = {
    (True, False): "host read of an unfinished download",
    (False, True): "host write to an unfinished upload's source",
    (True, True): "host write to an unfinished download",
}
_LINE_WIDTH = 100


def unordered(
    frames: Frames, earlier: Step, wrote: bool, later: Step, writes: bool, tensor: torch.Tensor
) -> RaceError:
    first, second = _names(frames, earlier.lane, later.lane)
    if later.lane is None:
        kind = _HOST_KINDS[wrote, writes]
        fix = f"call {first}.synchronize(), or synchronize() on the copy's event, between the two"
    else:
        kind = _STREAM_KINDS[wrote, writes]
        fix = f"call {second}.wait_stream({first}) between the two"
    shape = "a nested" if tensor.is_nested else f"a {tuple(tensor.shape)}"
    subject = f"{shape} {str(tensor.dtype).removeprefix('torch.')} tensor on {tensor.device}"
    return RaceError(
        f"{kind}, in {subject}\n"
        f"{_describe('first', earlier, f'{_VERBS[wrote]} it', first)}\n"
        f"{_describe('then', later, f'{_VERBS[writes]} it', second)}\n"
        f"  fix:   {fix}"
    )


def reused(frames: Frames, dropped: Dropped, allocation: Step) -> RaceError:
    user, owner = _names(frames, dropped.step.lane, allocation.lane)
    return RaceError(
        f"memory reused while in use: a tensor of {dropped.nbytes} bytes was dropped while another "
        "stream may still use it\n"
        f"{_describe('first', dropped.step, f'{_VERBS[dropped.wrote]} it', user)}\n"
        f"{_describe('then', allocation, 'may be given its memory', owner)}\n"
        f"  fix:   call ds.record_stream(tensor, {user}) before dropping it, or "
        f"{owner}.wait_stream({user}) between the two"
    )


def _describe(label: str, step: Step, action: str, name: str) -> str:
    where = "the host" if step.lane is None else repr(step.lane.stream)
    if step.lane is not None and name.isidentifier():
        where = f"{name} = {where}"
    file, line = step.site
    source = f'File "{file}", line {line}' if file else "in no line of Python"
    lines = [f"  {label + ':':7}{step.name} {action} on {where}", f"{'':9}{source}"]
    if code := linecache.getline(file, line).strip():
        lines.append(f"{'':11}{textwrap.shorten(code, _LINE_WIDTH, placeholder=' ...')}")
    return "\n".join(lines)


def _names(frames: Frames, earlier: Lane | None, later: Lane | None) -> tuple[str, str]:
    """The user's variables for two lanes' streams, so that the fix can be pasted."""
    variables: dict[str, object] = {}
    for frame in frames:
        variables = {**frame.f_globals, **frame.f_locals, **variables}

    def name(lane: Lane | None, otherwise: str) -> str:
        stream = None if lane is None else lane.stream
        if stream is None:
            return otherwise
        for variable, value in variables.items():
            # Not `isinstance`, which would wake a lazy proxy.
            if (
                issubclass(type(value), torch.Stream)
                and variable.isidentifier()
                and stream == value
            ):
                return variable
        return otherwise if stream.stream_id else f'ds.default_stream("{stream.device}")'

    return name(earlier, "earlier"), name(later, "later")
