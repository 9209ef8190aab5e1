"""The errors of this package. Bad input raises Python's own `TypeError` and `ValueError`."""


class DevStreamsError(RuntimeError):
    """The base of every error that devstreams defines."""


class BackendUnavailableError(DevStreamsError):
    """A backend cannot be used on this machine. The message gives the reason."""


class DriverError(DevStreamsError):
    """A vendor's driver refused a call. `code` is the status that it returned."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class RaceError(DevStreamsError):
    """`check_races` found an unordered access to memory."""
