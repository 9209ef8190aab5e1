"""Launches a loaded kernel with every check spelled out. `_shortcut` is its fast twin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from devstreams._core.device import DeviceGuard
from devstreams._core.observer import observers
from devstreams._core.selection import order_after_current
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams.backends.base.backend import Backend
from devstreams.backends.base.kernels import Function, Grid
from devstreams.kernels._formats.description import Description, Variant, as_grid


class Launcher:
    """A kernel's variants on one device, each with its function, in the order of trial."""

    def __init__(
        self,
        description: Description,
        variants: Sequence[tuple[Variant, Function]],
        backend: Backend,
        index: int,
    ) -> None:
        self.description, self.variants = description, variants
        self.backend, self.index, self.device = backend, index, backend.devices[index]
        #: What a launch passes.
        self.parameters = [
            each for each in description.parameters if each.name not in description.bound
        ]
        #: The pointers for which None has variants of its own. In the others it is a null pointer.
        self.optional = {
            name for each, _ in variants for name, value in each.equal_to.items() if value is None
        }
        x, y, z = map(min, zip(*(function.max_grid for _, function in variants), strict=True))
        self.max_grid = x, y, z
        self.max_programs = min(function.max_programs for _, function in variants)
        try:
            self.bound = self._values(dict(description.bound))
        except TypeError as error:
            raise ValueError(str(error)) from None
        if description.grid is not None:
            self._grid(description.grid)

    def launch(
        self, grid: Any, args: Sequence[Any], stream: StreamLike | None
    ) -> list[torch.Tensor]:
        description = self.description
        try:
            if len(args) != len(self.parameters):
                wanted = ", ".join(map(str, self.parameters))
                raise TypeError(
                    f"takes {len(self.parameters)} arguments ({wanted}), not {len(args)}"
                )
            given = {each.name: arg for each, arg in zip(self.parameters, args, strict=True)}
            for name in description.required:
                if given[name] is None:
                    raise TypeError(f"{name} must be a tensor, not None: the kernel uses it")
            values = {**self.bound, **self._values(given)}
            given.update(description.bound)
            variant, function = self._choose(given, values)
            sizes = self._grid(grid({**description.constants, **given}) if callable(grid) else grid)
            target = self.target(stream)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{description.name} on {self.backend.name}: {error}") from error
        outputs = [given[name] for name in description.outputs]
        if 0 in sizes:
            return outputs

        tensors = {name: arg for name, arg in given.items() if isinstance(arg, torch.Tensor)}
        writes = [tensors[name] for name in description.outputs if name in tensors]
        packed = [
            values[each.name]
            for each in description.parameters
            if each.name not in variant.equal_to
        ]
        if stream is not None:
            order_after_current(target)
        for observer in observers:
            reads = [tensor for name, tensor in tensors.items() if name not in description.outputs]
            observer.began(target, description.name, reads, writes)
        try:
            with DeviceGuard(self.backend, self.index):
                function.launch_holding(target, sizes, packed, list(tensors.values()))
        finally:
            for observer in observers:
                observer.ended(target)
        torch.autograd.graph.increment_version(writes)
        return outputs

    def target(self, stream: StreamLike | None) -> Stream:
        if stream is None:
            return self.backend.current(self.index)
        target = as_stream(stream, self.device if isinstance(stream, int) else None)
        if target._key[1:] != (self.index, self.backend.device_code):
            raise ValueError(f"the stream is {target!r}, but the kernel is on {self.device}")
        return target

    def _values(self, given: dict[str, Any]) -> dict[str, float]:
        """What to pack for each of these arguments."""
        return {
            each.name: each.address(given[each.name], self.device)
            if each.is_pointer
            else each.scalar(given[each.name])
            for each in self.description.parameters
            if each.name in given
        }

    def _grid(self, grid: object) -> Grid:
        sizes = as_grid(grid)
        if any(size > most for size, most in zip(sizes, self.max_grid, strict=True)):
            raise ValueError(f"the grid {sizes} is too large; the limits are {self.max_grid}")
        if math.prod(sizes) > self.max_programs:
            raise ValueError(f"the grid {sizes} has more than {self.max_programs} programs")
        return sizes

    def _choose(self, given: dict[str, Any], values: dict[str, float]) -> tuple[Variant, Function]:
        for variant, function in self.variants:
            objection = self._objection(variant, given, values)
            if objection is None:
                return variant, function
        raise ValueError(f"no stored variant allows these arguments: {objection}")

    def _objection(
        self, variant: Variant, given: dict[str, Any], values: dict[str, float]
    ) -> str | None:
        for name, value in variant.equal_to.items():
            if (given[name] is not None) if value is None else (values[name] != value):
                return f"{name} must be {value}"
        for name in self.optional.difference(variant.equal_to):
            if given[name] is None:
                return f"{name} must be a tensor"
        for name, multiple in variant.multiple_of.items():
            if values[name] % multiple:
                subject = f"the address of {name}" if torch.is_tensor(given[name]) else name
                return f"{subject} must be a multiple of {multiple}, not {values[name]}"
        for name, most in variant.max_storage.items():
            if torch.is_tensor(given[name]) and given[name].untyped_storage().nbytes() > most:
                return f"the storage of {name} must have at most {most} bytes"
        return None
