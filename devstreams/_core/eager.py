"""Keeps `torch.compile` out of our calls, so that it cannot move work across a wait."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from devstreams._core import private

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """Ends the graph at each call of `function`, and runs it and what it calls uncompiled.

    `torch.compiler.disable` does the same, but takes seconds to import and slows every call.
    """
    if not private.skip_frames(function):
        return cast("F", torch.compiler.disable(function))  # type: ignore[no-untyped-call]
    private.forbid_inlining(function)
    return function


def refuse_tracing(value: object) -> None:
    """Ends the graph if `torch.compile` is taking in `value`, a stream or an event of ours.

    It would treat one as torch's own: drop its scopes and waits, or move work across them.
    It compares each one that it takes in with itself, which is when `__eq__` calls this.
    """
    if private.tracing_context():
        private.break_graph(
            "devstreams object",
            repr(value),
            "Streams and events of devstreams order work outside of compiled graphs.",
            "Compile the function that runs on the stream, and pass it to `fork`.",
        )
