"""Tools for testing programs that use streams."""

import functools
import math

from devstreams._core import arguments
from devstreams._core.eager import eager
from devstreams._core.stream import StreamLike, as_stream
from devstreams._core.submit import submit

__all__ = ["stall"]


@eager
def stall(stream: StreamLike, seconds: float) -> None:
    """Keeps `stream` busy for at least `seconds`, so that a missing wait gives wrong data.

    It does not wait for the current stream, and on an accelerator the host goes on.
    """
    duration = arguments.seconds("seconds", seconds)
    if math.isinf(duration):
        raise ValueError("seconds must be finite, not inf")
    target = as_stream(stream)
    submit(target, "stall", functools.partial(target._stall, duration), inline=True)
