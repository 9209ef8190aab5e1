"""Tools for testing programs that use streams."""

import math

from devstreams._core import arguments
from devstreams._core.eager import eager
from devstreams._core.observer import observers
from devstreams._core.stream import StreamLike, as_stream

__all__ = ["stall"]


@eager
def stall(stream: StreamLike, seconds: float) -> None:
    """Keeps `stream` busy for at least `seconds`, so that a missing wait gives wrong data."""
    duration = arguments.seconds("seconds", seconds)
    if math.isinf(duration):
        raise ValueError("seconds must be finite, not inf")
    target = as_stream(stream)
    for observer in observers:
        observer.began(target, "stall", (), ())
    try:
        target._stall(duration)
    finally:
        for observer in observers:
            observer.ended(target)
