"""Chooses the binary for a launch: the first whose assumptions the arguments meet."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devstreams.backends.base import LoadedBinary
from devstreams.kernels._formats.description import Variant

_MOST_PATTERNS = 4096


class Choice(NamedTuple):
    binary: LoadedBinary
    #: For each value, whether the binary takes it. It does not take one that was compiled in.
    takes: list[bool]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but the result is a tuple however few the positions are."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return (lambda items: (items[positions[0]],)) if positions else lambda items: ()


class Chooser:
    """It is given each parameter's argument, and the value that would be packed, as in `names`."""

    def __init__(self, names: list[str], loaded: Sequence[tuple[Variant, LoadedBinary]]) -> None:
        self._names, self._loaded = names, loaded
        moduli: dict[str, int] = {}
        constants: dict[str, dict[int, int]] = {}
        limits: set[tuple[int, int]] = set()
        #: The pointers for which None has variants of its own. In the others it is a null pointer.
        self._optional: set[str] = set()
        for variant, _ in loaded:
            for name, multiple in variant.multiple_of.items():
                moduli[name] = math.lcm(multiple, moduli.get(name, 1))
            for name, value in variant.equal_to.items():
                if value is None:
                    self._optional.add(name)
                else:
                    constants.setdefault(name, {})[value] = value
            limits.update((names.index(name), most) for name, most in variant.max_storage.items())
        self._moduli, self._constants, self._limits = (
            [*moduli.values()],
            [*constants.values()],
            limits,
        )
        self._aligned, self._compiled_in, self._may_be_none = (
            picker([names.index(name) for name in group])
            for group in (moduli, constants, self._optional)
        )
        self._choices: dict[tuple[object, ...], Choice] = {}

    def choose(self, given: Sequence[Any], values: Sequence[Any]) -> Choice:
        """Arguments with one pattern get one binary, so the search is made once for each."""
        pattern: tuple[object, ...] = (
            *map(math.gcd, self._aligned(values), self._moduli),
            *map(dict.get, self._constants, self._compiled_in(values)),
            *map(operator.is_, self._may_be_none(given), itertools.repeat(None)),
        )
        for position, most in self._limits:
            pattern += (_is_larger(given[position], most),)
        choice = self._choices.get(pattern)
        if choice is None:
            if len(self._choices) >= _MOST_PATTERNS:
                self._choices.clear()
            named = (dict(zip(self._names, each, strict=True)) for each in (given, values))
            choice = self._choices[pattern] = self._search(*named)
        return choice

    def _search(self, given: dict[str, Any], values: dict[str, Any]) -> Choice:
        for variant, binary in self._loaded:
            objection = self._objection(variant, given, values)
            if objection is None:
                return Choice(binary, [name not in variant.equal_to for name in self._names])
        raise ValueError(f"no stored variant allows these arguments: {objection}")

    def _objection(
        self, variant: Variant, given: dict[str, Any], values: dict[str, Any]
    ) -> str | None:
        for name, value in variant.equal_to.items():
            if (given[name] is not None) if value is None else (values[name] != value):
                return f"{name} must be {value}"
        for name in self._optional.difference(variant.equal_to):
            if given[name] is None:
                return f"{name} must be a tensor"
        for name, multiple in variant.multiple_of.items():
            if values[name] % multiple:
                subject = f"the address of {name}" if hasattr(given[name], "data_ptr") else name
                return f"{subject} must be a multiple of {multiple}, not {values[name]}"
        for name, most in variant.max_storage.items():
            if _is_larger(given[name], most):
                return f"the storage of {name} must have at most {most} bytes"
        return None


def _is_larger(tensor: Any, most: int) -> bool:
    return tensor is not None and bool(tensor.untyped_storage().nbytes() > most)
