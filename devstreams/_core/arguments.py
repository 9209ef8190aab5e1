"""Checks on the simple values that public calls take."""

import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch

_NOT_SEQUENCES = (str, bytes, set, frozenset, dict)


def describe(value: object) -> str:
    """A value and its type, short enough for an error message."""
    if isinstance(value, torch.Tensor):  # Its repr would wait for the device.
        return f"a tensor of shape {tuple(value.shape)}"
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def flag(name: str, value: object) -> bool:
    """`value`, if it is a bool. Otherwise a `TypeError` that calls it `name`."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {describe(value)}")
    return value


def integer(name: str, value: object) -> int:
    """`value` as an int, if it is an integer and no bool. Otherwise a `TypeError`."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {describe(value)}")
    return operator.index(value)


def byte_count(name: str, value: object) -> int:
    count = integer(name, value)
    if not 0 <= count < 1 << 63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {count}")
    return count


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {describe(value)}")
    if not float(value) >= 0:  # NaN fails this too.
        raise ValueError(f"{name} must be 0 seconds or more, not {value!r}")
    return float(value)


def entries(name: str, values: object) -> list[Any]:
    if isinstance(values, _NOT_SEQUENCES) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence, not {describe(values)}")
    return list(values)
