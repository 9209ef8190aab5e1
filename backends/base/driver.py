"""Calls a vendor's driver through ctypes, from tables that can be checked against its headers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from devstreams._core.errors import BackendUnavailableError, DriverError


class Prototype(NamedTuple):
    """A C function: its exported symbol, and the ctypes of its parameters and result."""

    symbol: str
    argtypes: tuple[Any, ...]
    restype: Any = ctypes.c_int


class Constant(NamedTuple):
    """A macro or an enumerator of a vendor's header, and its value."""

    name: str
    value: int


class Api(NamedTuple):
    """Part of one vendor's C interface. Functions and constants are keyed by our names for them."""

    vendor: str
    functions: Mapping[str, Prototype]
    constants: Mapping[str, Constant] = {}
    #: Keyed by the C type's name.
    structs: Mapping[str, type[ctypes.Structure]] = {}


class Driver:
    """A driver library. `explain(driver, status)` gives the vendor's text for a status."""

    def __init__(self, path: str, explain: Callable[[Driver, int], str]) -> None:
        try:
            self._releasing = ctypes.CDLL(path)
            self._holding = ctypes.PyDLL(path)
        except OSError as error:
            raise BackendUnavailableError(f"its driver did not load: {error}") from None
        self.path = path
        self._explain = explain

    def has(self, function: Prototype) -> bool:
        """Whether this release of the library exports the function."""
        return hasattr(self._releasing, function.symbol)

    def bare(self, function: Prototype, *, keep_gil: bool = False) -> Any:
        """For hot paths: converts no argument, so pointers and sizes must be ctypes objects."""
        if not self.has(function):
            raise DriverError(f"{self.path} has no {function.symbol}")
        call = (self._holding if keep_gil else self._releasing)[function.symbol]
        call.restype = function.restype
        return call

    def typed(self, function: Prototype) -> Any:
        """Converts its arguments, and returns the status."""
        call = self.bare(function)
        call.argtypes = function.argtypes
        return call

    def checked(self, function: Prototype) -> Callable[..., None]:
        """Converts its arguments, and raises `DriverError` unless the status is 0."""
        call = self.typed(function)

        def checked_call(*arguments: object) -> None:
            if status := call(*arguments):
                raise self.error(function, status)

        return checked_call

    def error(self, function: Prototype, status: int) -> DriverError:
        """The error to raise for a status that the function returned."""
        text = self._explain(self, status)
        return DriverError(f"{function.symbol} failed with {status}: {text}", status)
