"""The race checker. Nothing but this file is imported until it is used."""

from contextlib import AbstractContextManager

from devstreams._core.eager import eager


@eager
def check_races() -> AbstractContextManager[None]:
    """A block in which unordered access to memory raises `RaceError`, on any backend.

    It judges by the waits that the program makes, never by timing. Threads that start inside the
    block are checked too, and their races are raised when it ends. Blocks may nest.
    """
    from devstreams._races.capture.session import checking

    return checking()
