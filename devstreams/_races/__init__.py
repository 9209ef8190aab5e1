"""The race checker. Nothing but this file is imported until it is used."""

from contextlib import AbstractContextManager

from devstreams._core import private
from devstreams._core.eager import eager


@eager
def check_races() -> AbstractContextManager[None]:
    """Inside `with check_races():`, unordered access to memory raises `RaceError`, on any backend.

    It judges by the waits that the program makes, never by timing, so it needs no accelerator.
    Threads that start inside are checked too, and their races are raised when it ends. It may nest.
    """
    private.checker.require()
    from devstreams._races.capture.session import checking

    return checking()
