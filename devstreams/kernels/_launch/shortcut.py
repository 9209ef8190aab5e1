"""Writes a launch function for one signature: the checks of `Launcher`, unrolled.

Loops and calls would cost several times the driver's launch; benchmarks/kernels.py times both. The
function accepts only what is plainly right, and hands all else to `Launcher.launch`, which finds
the words for an error. No text from an archive enters its source: only positions and numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any

import torch

from devstreams._core.eager import eager
from devstreams._core.observer import observers
from devstreams._core.selection import order_after_current
from devstreams._core.stream import Stream, StreamLike
from devstreams.backends.base.kernels import FramedFunction, Function
from devstreams.kernels._formats.description import Variant
from devstreams.kernels._formats.parameters import ALIGNMENT, Parameter
from devstreams.kernels._launch.guards import NotPlainError, guards_of
from devstreams.kernels._launch.launcher import Launcher

# Parameter `i` has the argument `a<i>`, and if that is not what gets packed, the value `v<i>`.
_TEMPLATE = """
def launch(grid, {declared}/, *extra, stream=None):
    try:
        if observers or extra: raise NotPlain
        target, handle, seen, guard = lanes[current(-1)] if stream is None else lane_of(stream)
        if type(grid) is FunctionType: grid = grid({{**constants, {named}}})
        if type(grid) is not tuple:
            x = grid
            y = z = 1
        elif len(grid) == 1:
            x = grid[0]
            y = z = 1
        else:
            x, y, z = grid if len(grid) == 3 else (*grid, 1)
            if not (type(y) is type(z) is int and 0 < y <= {y} and 0 < z <= {z}): raise NotPlain
        if type(x) is not int or x <= 0 or x > {x}{too_many}: raise NotPlain
        unaligned = False
        {checks}
        {choice}
        else: raise NotPlain
    except Exception:
        pass
    else:
        if stream is not None: order_after_current(target)
        {queue}
        outputs = [{outputs}]
        increment_version(outputs)
        return outputs
    return detour(grid, ({arguments}*extra,), stream)
"""
_MISSING = object()
_NEW_LINE = "\n        "
_QUEUE = ("function.launch(target, (x, y, z), values)",)
_QUEUE_FRAME = ("if frame[1](): function.recover(frame)", "function.idle_frames.append(frame)")

# A stream, its native handle, and `tensors.get` and `add` of its `Guards`.
_Lane = tuple[Stream, int, Callable[[int], object], Callable[[torch.Tensor, int], bool]]


def build(launcher: Launcher) -> Callable[..., list[torch.Tensor]]:
    """The function `launch(grid, *args, stream=None)`."""
    backend = launcher.backend
    current = backend.kernel_loader().current_queue or backend.get_stream
    # The streams of the kernel's device that were met so far, by what `current` calls them.
    lanes: dict[Hashable, _Lane] = {}

    def lane(stream: Stream) -> _Lane:
        guards = guards_of(stream)
        return guards.stream, stream._native, guards.tensors.get, guards.add

    def lane_of(stream: StreamLike) -> _Lane:
        # Work that a host thread runs later must hold its tensors, which only the launcher does.
        if backend.device_type == "cpu" or current(-1) not in lanes:
            raise NotPlainError
        return lane(launcher.target(stream))

    def detour(grid: Any, args: tuple[Any, ...], stream: StreamLike | None) -> list[torch.Tensor]:
        selected = backend.current(-1)
        if selected.device_index == launcher.index:
            lanes[current(-1)] = lane(selected)
        return launcher.launch(grid, [each for each in args if each is not _MISSING], stream)

    scope: dict[str, Any] = {
        "NotPlain": NotPlainError,
        "missing": _MISSING,
        "FunctionType": FunctionType,
        "constants": launcher.description.constants,
        "observers": observers,
        "current": current,
        "lanes": lanes,
        "lane_of": lane_of,
        "detour": detour,
        "address_of": torch.Tensor.data_ptr,
        "order_after_current": order_after_current,
        "increment_version": torch._C._increment_version,
    }
    exec(compile(_Writer(launcher, scope).source(), "<kernel launch>", "exec"), scope)
    launch: Callable[..., list[torch.Tensor]] = eager(scope["launch"])
    return launch


class _Writer:
    """Writes the function's source, and puts the objects that it names into `scope`."""

    def __init__(self, launcher: Launcher, scope: dict[str, Any]) -> None:
        self.launcher, self.scope = launcher, scope
        self.is_framed = all(isinstance(each, FramedFunction) for _, each in launcher.variants)
        self.parameters = {each.name: each for each in launcher.description.parameters}
        self.argument: dict[str, str] = {}
        self.value: dict[str, str] = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            is_converted = parameter.is_pointer or parameter.type == "bf16"
            self.argument[name] = f"a{index}"
            self.value[name] = f"v{index}" if is_converted else f"a{index}"
        for name, value in launcher.bound.items():
            scope[self.argument[name]] = launcher.description.bound[name]
            scope[self.value[name]] = value

    def source(self) -> str:
        launcher = self.launcher
        x, y, z = launcher.max_grid
        too_many = math.prod(launcher.max_grid) > launcher.max_programs
        arguments = [self.argument[each.name] for each in launcher.parameters]
        choice = []
        for number, (variant, function) in enumerate(launcher.variants):
            condition = " and ".join(self._conditions(variant)) or "True"
            choice.append(f"{'elif' if number else 'if'} {condition}:")
            choice += [f"    {line}" for line in self._preparation(variant, function)]
        return _TEMPLATE.format(
            declared="".join(f"{each}=missing, " for each in arguments),
            arguments="".join(f"{each}, " for each in arguments),
            named=", ".join(f"{self._name(name)}: {each}" for name, each in self.argument.items()),
            x=x,
            y=y,
            z=z,
            too_many=f" or x * y * z > {launcher.max_programs}" if too_many else "",
            checks=_NEW_LINE.join(
                line for each in launcher.parameters for line in self._checks(each)
            ),
            choice=_NEW_LINE.join(choice),
            queue=_NEW_LINE.join(_QUEUE_FRAME if self.is_framed else _QUEUE),
            outputs=", ".join(self.argument[name] for name in launcher.description.outputs),
        )

    def _name(self, obj: object) -> str:
        name = f"_{len(self.scope)}"
        self.scope[name] = obj
        return name

    def _checks(self, parameter: Parameter) -> Iterator[str]:
        argument, value = self.argument[parameter.name], self.value[parameter.name]
        if parameter.is_pointer:
            description = self.launcher.description
            is_null = parameter.name not in (*description.outputs, *description.required)
            wrong = f"is not {self._name(parameter.dtypes[0])}"
            if len(parameter.dtypes) > 1:
                wrong = f"not in {self._name(parameter.dtypes)}"
            yield f"if {argument} is None: " + (f"{value} = 0" if is_null else "raise NotPlain")
            yield f"elif {argument}.dtype {wrong}: raise NotPlain"
            yield f"elif seen({value} := address_of({argument})) != id({argument}):"
            yield f"    unaligned |= guard({argument}, {value})"
            return
        convert = f"{value} = {self._name(parameter.scalar)}({argument})"
        if not self.is_framed or value != argument:
            yield convert
        elif parameter.dtypes[0].is_floating_point:
            largest = torch.finfo(parameter.dtypes[0]).max
            within = f"{-largest!r} <= {argument} <= {largest!r}"
            yield f"if not (type({argument}) is float and {within}): {convert}"
        else:
            plain = "int" if parameter.is_integer else "bool"
            yield f"if type({argument}) is not {plain}: {convert}"

    def _conditions(self, variant: Variant) -> Iterator[str]:
        argument, value = self.argument, self.value
        for name, constant in variant.equal_to.items():
            yield (
                f"{argument[name]} is None"
                if constant is None
                else f"{value[name]} == {constant:d}"
            )
        for name in self.launcher.optional.difference(variant.equal_to):
            yield f"{argument[name]} is not None"
        usual = []
        for name, multiple in variant.multiple_of.items():
            if multiple != ALIGNMENT:
                yield f"not {value[name]} % {multiple:d}"
            elif self.parameters[name].is_pointer:
                usual.append(value[name])
            else:
                yield f"not {value[name]} & {ALIGNMENT - 1}"
        if usual:
            yield f"not (unaligned and ({' | '.join(usual)}) & {ALIGNMENT - 1})"
        for name, most in variant.max_storage.items():
            yield f"{argument[name]}.untyped_storage().nbytes() <= {most:d}"

    def _preparation(self, variant: Variant, function: Function) -> Iterator[str]:
        values = "".join(
            f"{self.value[name]}, " for name in self.value if name not in variant.equal_to
        )
        yield f"function = {self._name(function)}"
        if self.is_framed and isinstance(function, FramedFunction):
            pack, block = self._name(function.pack), self._name(function.block)
            yield "frame = function.idle_frames.pop()"
            yield f"{pack}(frame[0], 0, x, y, z, {block}, handle, {values})"
        else:
            yield f"values = ({values})"
