"""The method that runs our Triton kernels, which address pinned memory directly."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from devstreams._copies.costs import KERNEL_AXES, kernel_programs
from devstreams._copies.methods.dma import Send
from devstreams._copies.planner import MOST_WORDS, Plan
from devstreams._core.stream import Stream
from devstreams._core.strides import WIDEST_WORD, Axis, Layout, addresses
from devstreams.backends.base import D2D, D2H, H2D, Backend, LoadedBinary

# 16 warps are within a program's limit of 1,024 threads where a warp has 64.
_WARPS = 16
_STEP = 2048
# A program moves one range at a time, so it is smaller and there are more.
_RANGE_WARPS, _RANGE_STEP = 8, 512
_RANGE_PROGRAMS = {H2D: 64, D2H: 32}
# A copy this brief waits on the link's latency, and is over before it slows other kernels.
_BRIEF_STEPS, _BRIEF_GRID = 32, 16

_log = logging.getLogger("devstreams")
_functions: dict[object, LoadedBinary | None] = {}
_compiling = threading.Lock()


class _Launches(NamedTuple):
    """The launches for a layout: one at each position along `looped`."""

    looped: tuple[Axis, ...]
    words: int
    most_programs: int
    #: Those that follow the count of words.
    arguments: tuple[int, ...]

    def queue(self, function: LoadedBinary, stream: Stream, words: int, *pointers: int) -> None:
        dst, src, dst_table, src_table = pointers
        steps = -(-words // _STEP)
        most = self.most_programs if steps > _BRIEF_STEPS else max(self.most_programs, _BRIEF_GRID)
        grid = min(steps, most), 1, 1
        for to, source in addresses(self.looped, dst, src) if self.looped else ((dst, src),):
            values = to, source, dst_table, src_table, words, *self.arguments
            function.launch(stream, grid, values)


def _compile_words(backend: Backend, index: int, word: int) -> LoadedBinary:
    from devstreams._copies.methods.triton_source import copy_words

    pointer = "*i64:16" if word == WIDEST_WORD else f"*i{8 * word}"
    signature = dict.fromkeys(copy_words.arg_names[:-3], "i32")
    signature.update(dst=pointer, src=pointer, dst_table="*i32", src_table="*i32")
    for axis in range(KERNEL_AXES):
        signature[f"dst{axis}"] = signature[f"src{axis}"] = "i64"
    constants = {"ELEMENTS": 2 if word == WIDEST_WORD else 1, "STEP": _STEP}
    return _compile(backend, index, copy_words, signature, constants, _WARPS)


def _compile_ranges(backend: Backend, index: int) -> LoadedBinary:
    from devstreams._copies.methods.triton_source import copy_ranges

    signature = {
        "words": "*i64:16",
        "octets": "*i8",
        "table": "*i64",
        "count": "i32",
        "paced": "i32",
    }
    return _compile(backend, index, copy_ranges, signature, {"STEP": _RANGE_STEP}, _RANGE_WARPS)


def _compile(
    backend: Backend,
    index: int,
    source: object,
    signature: dict[str, str],
    constants: dict[str, int],
    warps: int,
) -> LoadedBinary:
    from devstreams.kernels._compile.compiler import compile_function

    fenced = {**constants, "FENCE": backend.copy_engine.fence}
    device = backend.devices[index]
    return compile_function(source, device, signature=signature, constants=fenced, num_warps=warps)


def _function(make: Callable[..., LoadedBinary], *arguments: object) -> LoadedBinary | None:
    if (key := (make, arguments)) not in _functions:
        with _compiling:
            try:
                _functions[key] = _functions[key] if key in _functions else make(*arguments)
            except Exception as error:  # Whatever went wrong, another method gives the same bytes.
                _log.warning("copies will not use their kernel, which did not load: %s", error)
                _functions[key] = None
    return _functions[key]


def _launch(layout: Layout, kind: int, word: int, *, indexed: bool = False) -> _Launches:
    """With `indexed`, the first axis is the one that the tables index."""
    first, rest = layout.axes[:indexed], layout.axes[indexed:]
    extra = max(0, len(layout.axes) - KERNEL_AXES)
    axes = (*first, *rest[extra:]) or (Axis(1, 0, 0),)
    arguments = [int(indexed), int(kind == D2H), layout.width // word]
    for position, axis in enumerate((*axes, *[Axis(1, 0, 0)] * (KERNEL_AXES - len(axes)))):
        arguments += (axis.length, axis.dst // word, axis.src // word)[position == 0 :]
    programs = kernel_programs(kind, word, layout.width if indexed else 0)
    words = Layout(layout.width, axes).nbytes // word
    return _Launches(rest[:extra], words, programs, tuple(arguments))


def _locate(
    backend: Backend, stream: Stream, plan: Plan, dst: int, src: int
) -> tuple[LoadedBinary, int, int] | None:
    """The kernel, and the two addresses as it sees them."""
    function = _function(_compile_words, backend, stream.device_index, plan.word)
    mapped = backend.copy_engine.mapped
    to = dst if plan.kind in (H2D, D2D) else mapped(stream, dst)
    source = src if plan.kind in (D2H, D2D) else mapped(stream, src)
    return None if function is None or to is None or source is None else (function, to, source)


def can_launch(stream: Stream, plan: Plan, dst: torch.Tensor, src: torch.Tensor) -> bool:
    """Whether the kernel has loaded, and reaches both tensors."""
    return _locate(stream._backend, stream, plan, dst.data_ptr(), src.data_ptr()) is not None


def _parts(layout: Layout, most: int, dst: int, src: int) -> Iterator[tuple[Layout, int, int]]:
    """Splits a layout into parts of at most `most` bytes, and gives their addresses."""
    width, axes = layout
    if layout.nbytes <= most:
        yield layout, dst, src
    elif not axes:
        for start in range(0, width, most):
            yield Layout(min(most, width - start)), dst + start, src + start
    else:
        length, dst_stride, src_stride = axes[0]
        count = max(1, most // Layout(width, axes[1:]).nbytes)
        for start in range(0, length, count):
            outer = (Axis(min(count, length - start), dst_stride, src_stride),) if count > 1 else ()
            part = Layout(width, (*outer, *axes[1:]))
            yield from _parts(part, most, dst + start * dst_stride, src + start * src_stride)


def kernel(backend: Backend, plan: Plan) -> Send:
    layout, kind, word = plan.layout, plan.kind, plan.word
    whole = _launch(layout, kind, word)

    def send(stream: Stream, dst: int, src: int) -> bool:
        located = _locate(backend, stream, plan, dst, src)
        if located is None:
            return False
        function, dst, src = located
        if whole.words <= MOST_WORDS:
            whole.queue(function, stream, whole.words, dst, src, 0, 0)
            return True
        for part, to, source in _parts(layout, MOST_WORDS * word, dst, src):
            launch = _launch(part, kind, word)
            launch.queue(function, stream, launch.words, to, source, 0, 0)
        return True

    return send


def indexed_kernel(
    backend: Backend, plan: Plan, steps: Sequence[int]
) -> Callable[[Stream, int, int, int, int], bool]:
    """For blocks of at most `MOST_WORDS` words, in two caches with these strides.

    After the two addresses, the result takes that of a `Table` and its count of blocks.
    """
    block = Layout(plan.layout.width, (Axis(1, *steps), *plan.layout.axes))
    one = _launch(block, plan.kind, plan.word, indexed=True)
    most = MOST_WORDS // one.words

    def send(stream: Stream, dst: int, src: int, table: int, count: int) -> bool:
        located = _locate(backend, stream, plan, dst, src)
        if located is None:
            return False
        function, dst, src = located
        for start in range(0, count, most):
            tables = table + 4 * start, table + 4 * (count + start)
            one.queue(function, stream, min(most, count - start) * one.words, dst, src, *tables)
        return True

    return send


def ranges_kernel(stream: Stream, kind: int) -> Callable[[int, int], None] | None:
    """The result takes the address of a table for `copy_ranges`, and its count of ranges."""
    function = _function(_compile_ranges, stream._backend, stream.device_index)
    if function is None:
        return None

    def launch(table: int, count: int) -> None:
        grid = min(count, _RANGE_PROGRAMS.get(kind, function.max_grid[0])), 1, 1
        function.launch(stream, grid, (0, 0, table, count, int(kind == D2H)))

    return launch
