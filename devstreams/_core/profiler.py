"""Gives our calls rows in `torch.profiler`, which sees only operators and the runtime's calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from devstreams._core import private

T = TypeVar("T")

is_profiling = private.is_profiling


def in_row(name: str, call: Callable[..., T], *arguments: Any) -> T:
    """Makes the call inside a row named `devstreams::name`. Ask `is_profiling` first."""
    with private.ProfilerRow(f"devstreams::{name}"):
        return call(*arguments)
