"""Checks the arguments of a launch, and submits it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._core.submit import submit
from devstreams.backends.base import Backend, Grid, LoadedBinary
from devstreams.kernels._formats.description import Description, Variant, as_grid
from devstreams.kernels._launch.variants import Chooser, picker


class Launcher:
    """A kernel's variants on one device, each with its binary, in the order of trial."""

    def __init__(
        self,
        description: Description,
        variants: Sequence[tuple[Variant, LoadedBinary]],
        backend: Backend[Stream],
        index: int,
    ) -> None:
        self.description = description
        self.backend, self.index, self.device = backend, index, backend.devices[index]
        every, bound = description.parameters, description.bound
        #: What a launch passes. The file gives the values of the others.
        self.parameters = [each for each in every if each.name not in bound]
        self._names = names = [each.name for each in every]
        self._bound = tuple(bound.values())
        passed_then_bound = [*(each.name for each in self.parameters), *bound]
        self._in_order = picker([passed_then_bound.index(name) for name in names])
        self._converters: list[Callable[[Any], float]] = [
            each.pointer(self.device, required=each.name in description.required)
            if each.is_pointer
            else each.scalar()
            for each in every
        ]
        self._outputs = picker([names.index(name) for name in description.outputs])
        inputs = [each.is_pointer and each.name not in description.outputs for each in every]
        self._inputs = picker([position for position, wanted in enumerate(inputs) if wanted])
        self._chooser = Chooser(names, variants)
        x, y, z = map(min, zip(*(binary.max_grid for _, binary in variants), strict=True))
        self._max_grid = x, y, z
        self._max_programs = min(binary.max_programs for _, binary in variants)
        try:
            for name, value in bound.items():
                self._converters[names.index(name)](value)
        except TypeError as error:
            raise ValueError(str(error)) from None
        if description.grid is not None:
            self._grid(description.grid)

    @eager
    def launch(self, grid: Any, *args: Any, stream: StreamLike | None = None) -> list[torch.Tensor]:
        description = self.description
        try:
            if len(args) != len(self.parameters):
                wanted = ", ".join(map(str, self.parameters))
                raise TypeError(
                    f"takes {len(self.parameters)} arguments ({wanted}), not {len(args)}"
                )
            given = self._in_order(args + self._bound) if self._bound else args
            values = [convert(each) for convert, each in zip(self._converters, given)]  # noqa: B905
            binary, takes = self._chooser.choose(given, values)
            if callable(grid):
                grid = grid({**description.constants, **dict(zip(self._names, given, strict=True))})
            sizes = self._grid(grid)
            if binary.check_grid is not None and 0 not in sizes:
                binary.check_grid(sizes)
            target = self.backend.current(self.index) if stream is None else self._target(stream)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{description.name} on {self.backend.name}: {error}") from error
        outputs = self._outputs(given)
        if 0 not in sizes:
            packed = [*itertools.compress(values, takes)]
            work = functools.partial(binary.launch, target._shared, sizes, packed)
            if self.backend.is_host:
                work = _unless_moved(work, given)
            submit(
                target,
                description.name,
                work,
                _tensors(self._inputs(given)),
                _tensors(outputs),
                ordered=stream is not None,
            )
        return [*outputs]

    def _target(self, stream: StreamLike) -> Stream:
        target = as_stream(stream, self.device if isinstance(stream, int) else None)
        if target.device_index != self.index or target.device_type != self.backend.device_code:
            raise ValueError(f"the stream is {target!r}, but the kernel is on {self.device}")
        return target

    def _grid(self, grid: object) -> Grid:
        x, y, z = sizes = as_grid(grid)
        most_x, most_y, most_z = self._max_grid
        if x > most_x or y > most_y or z > most_z:
            raise ValueError(f"the grid {sizes} is too large; the limits are {self._max_grid}")
        if math.prod(sizes) > self._max_programs:
            raise ValueError(f"the grid {sizes} has more than {self._max_programs} programs")
        return sizes


def _unless_moved(work: Callable[[], None], given: Sequence[object]) -> Any:
    """For work that a host thread runs later, with the addresses that the tensors have now."""
    storages = [each.untyped_storage() for each in given if isinstance(each, torch.Tensor)]
    addresses = [storage.data_ptr() for storage in storages]

    def checked() -> None:
        if addresses != [storage.data_ptr() for storage in storages]:
            raise DevStreamsError("a tensor's storage was resized while the work was queued")
        work()

    return checked


def _tensors(pointers: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    for pointer in pointers:
        if pointer is None:
            return tuple(each for each in pointers if each is not None)
    return pointers
