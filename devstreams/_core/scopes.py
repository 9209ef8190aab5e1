"""Each thread's stack of scopes: the open `with` statements of streams and of device guards."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from devstreams._core.eager import eager
from devstreams._core.finalizers import PerThread
from devstreams._core.observer import observers
from devstreams.backends.base import StreamPrimitives

#: A call that puts some state back: the function and its arguments.
Undo: TypeAlias = tuple[Callable[..., object], tuple[Any, ...]]
#: The object that was entered, how to leave it, and what is kept alive meanwhile. It is a bare
#: tuple, because a named one would add a third to the time of `with stream:`.
Scope: TypeAlias = tuple[Any, Callable[..., object], tuple[Any, ...], object]
#: The lease of the stream that `set_stream` selected, then that of one which a scope of torch's own
#: had replaced at the time, and will go back to.
_Leases: TypeAlias = tuple[Any, Any]


#: The event loop that this thread is running, or None.
running_loop = asyncio._get_running_loop

_NO_AWAIT = (
    "The current stream and device belong to the thread, so other tasks would run on them: pass "
    "stream=, or use fork"
)


class _InTask(NamedTuple):
    """What a scope keeps if it was opened under an event loop, and changed something."""

    task: object
    kept: object


class _ThreadScopes(threading.local):
    #: The loop that will call `_close_suspended` at its next turn.
    checking: object = None

    @PerThread
    def suspended(self) -> list[object]:
        """What was entered by the scopes that `_close_suspended` has closed."""
        return []

    @PerThread
    def scopes(self) -> list[Scope]:
        return []

    @PerThread
    def leases(self) -> dict[object, _Leases]:
        """What `set_stream` keeps for each device."""
        return {}


local = _ThreadScopes()


def in_turn(*steps: Undo) -> None:
    """Runs every step, even if one raises."""
    with contextlib.ExitStack() as stack:
        for undo, arguments in reversed(steps):
            stack.callback(undo, *arguments)


def is_open(entered: object) -> bool:
    return any(owner is entered for owner, *_ in local.scopes)


@eager
def leave(entered: Any, kind: object, error: object, traceback: object) -> None:
    """Ends the scope, and puts back the stream and the device that were current before it."""
    try:
        owner, undo, arguments, _ = scope = local.scopes.pop()
    except IndexError:
        return _leave_out_of_order(entered, error)
    if owner is not entered:
        local.scopes.append(scope)
        return _leave_out_of_order(entered, error)
    if observers and isinstance(entered, StreamPrimitives):
        for observer in observers:
            observer.left(entered)
    undo(*arguments)


def in_task(scope: Scope) -> Scope:
    """Sees to it that the scope is closed if it is still open when the loop takes its next turn."""
    loop = asyncio.get_running_loop()
    if local.checking is not loop:
        loop.call_soon(_close_suspended)
        local.checking = loop
    entered, undo, arguments, kept = scope
    return entered, undo, arguments, _InTask(asyncio.current_task(), kept)


def refuse_await() -> None:
    for entered, _, _, kept in local.scopes:
        if type(kept) is _InTask and kept.task is asyncio.current_task():
            raise RuntimeError(f"a task cannot await inside `with {entered!r}`. {_NO_AWAIT}")


def _close_suspended() -> None:
    """Gives the other tasks their stream back. The task at fault is told when it leaves."""
    local.checking, scopes = None, local.scopes
    while any(type(kept) is _InTask for *_, kept in scopes):
        entered, *_ = scopes[-1]
        local.suspended.append(entered)
        leave(entered, None, None, None)


def _leave_out_of_order(entered: object, error: object) -> None:
    scopes, suspended = local.scopes, local.suspended
    for position, owner in enumerate(suspended):
        if owner is entered:
            del suspended[position]
            if error is None:
                raise RuntimeError(f"a task awaited inside `with {entered!r}`. {_NO_AWAIT}")
            return
    for position in reversed(range(len(scopes) - 1)):
        owner, undo, arguments, kept = scopes[position]
        if owner is not entered:
            continue
        if isinstance(error, KeyboardInterrupt):  # It came as an inner scope began or ended.
            steps = [(undo, arguments) for _, undo, arguments, _ in reversed(scopes[position:])]
            del scopes[position:]
            in_turn(*steps)
            return
        # The next scope would restore this one's state, so it inherits the way back.
        inner, inner_undo, inner_arguments, inner_kept = scopes.pop(position + 1)
        both = (inner_undo, inner_arguments), (undo, arguments)
        scopes[position] = inner, in_turn, both, (kept, inner_kept)
        raise RuntimeError(
            f"`with {entered!r}` ended while `with {inner!r}`, which began later, was still "
            "open. The current stream and device belong to the thread, so do not `await` or "
            "`yield` inside such a statement: pass stream=, or use fork"
        )
    if not isinstance(error, BaseException):
        raise RuntimeError(f"{entered!r} was left, but this thread has not entered it")


def _keep(device: object, leases: _Leases) -> None:
    local.leases[device] = leases


def select_until_scope_ends(stream: StreamPrimitives, lease: object) -> None:
    """Makes `stream` current and keeps its `lease`, until a scope of its backend's undoes both."""
    backend, device, scopes = stream._backend, stream.device, local.scopes
    current = backend.current(stream.device_index)
    selected, outer = before = local.leases.get(device, (None, None))
    for position in reversed(range(len(scopes))):
        owner, undo, arguments, kept = scopes[position]
        if not isinstance(owner, StreamPrimitives) or owner._backend is not backend:
            continue
        steps = arguments if undo is in_turn else ((undo, arguments),)
        if not any(call is _keep and device in given for call, given in steps):
            reselect = backend.select_stream, current._key
            steps = reselect, *steps, (_keep, (device, before))
            scopes[position] = owner, in_turn, steps, kept
        break
    _keep(device, (lease, outer if selected is None or selected.stream is current else selected))
    backend.select_stream(*stream._key)


def release_unselected(current: StreamPrimitives) -> None:
    """Gives up this thread's leases on a device, where torch's own calls have selected another."""
    if not local.scopes:
        leases = local.leases.get(current.device, ())
        _keep(current.device, (next((x for x in leases if x and x.stream is current), None), None))
