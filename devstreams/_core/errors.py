"""The errors of this package. Bad input raises Python's own `TypeError` and `ValueError`."""

from devstreams._core.exports import publish


class DevStreamsError(RuntimeError):
    """The base of every error that devstreams defines.

    It is raised itself for a wait that cannot work, such as one for an event that was never
    recorded, and for queued work that failed on the CPU backend.
    """


class BackendUnavailableError(DevStreamsError):
    """A backend cannot be used on this machine. The message gives the reason."""


class DriverError(DevStreamsError):
    """A vendor's driver refused a call. `code` is the status that it returned, if it gave one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class RaceError(DevStreamsError):
    """`check_races` found an unordered access to memory.

    The message names both accesses, with their source lines, and the wait that would order them.
    """


# A subpackage can raise one of these before the top package has loaded its names.
_ALL = DevStreamsError, BackendUnavailableError, DriverError, RaceError
publish("devstreams", {error.__name__: error for error in _ALL})
