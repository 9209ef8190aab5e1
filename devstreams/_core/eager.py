"""Keeps `torch.compile` out of our calls, so that it cannot move work across a wait."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame
from torch._guards import TracingContext

F = TypeVar("F", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP


def eager(function: F) -> F:
    """Ends the graph at each call of `function`, and runs it and what it calls uncompiled.

    `torch.compiler.disable` does the same, but takes seconds to import and slows every call.
    """
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def refuse_tracing(value: object) -> None:
    """Ends the graph if `torch.compile` is taking in `value`, a stream or an event of ours.

    It would treat one as torch's own: drop its `with` blocks and waits, or move work across them.
    It compares each one that it takes in with itself, which is when `__eq__` calls this.
    """
    if TracingContext.try_get() is not None:
        from torch._dynamo.exc import unimplemented  # Loaded by now, and slow to load otherwise.

        unimplemented(
            gb_type="devstreams object",
            context=repr(value),
            explanation="Streams and events of devstreams order work outside of compiled graphs.",
            hints=["Compile the function that runs on the stream, and pass it to `fork`."],
        )
