"""How long each method takes, in microseconds. Only their order matters.

The constants were fitted to a sweep on an H200 with a PCIe 5 link. Rates are in bytes per
microsecond. A time leaves out what every method spends on checks and on its event.
"""

from __future__ import annotations

from devstreams._core.strides import Axis, Layout
from devstreams.backends.base import D2D, D2H, H2D, Limits

#: The kernel takes this many axes in one launch.
KERNEL_AXES = 4

_LINK, _KERNEL_LINK, _DEVICE = 54e3, 50.5e3, 1700e3
# The words that a kernel moves within the device.
_WORDS = 450e3
# The shortest time between two packets on the link, and what a short row in a new page adds.
_PACKET, _PAGE = 0.0015, 0.002
# One host thread's rate, and the bytes that are worth a thread.
_HOST, _GRAIN = 10e3, 1 << 18


def kernel_programs(kind: int, word: int, indexed_width: int = 0) -> int:
    """The fewest programs that fill the link. More slow other kernels, most of all by writing."""
    if kind == D2D:
        return 1 << 30
    # With narrow blocks, a step waits on several indices and address translations.
    if kind != D2H:
        return min(32, max(6 if indexed_width >= 1 << 14 else 8, 64 // word))
    widths = (1 << 17, 1 << 12, 1 << 11)
    more = sum(indexed_width < width for width in widths) if indexed_width else 1
    return min(32, (2 + more) * 16 // word)


def _rate(kind: int) -> float:
    return _DEVICE if kind == D2D else _LINK


def _in_turn(calls: int, on_host: float, on_device: float) -> float:
    """The host queues each call while the device runs the one before."""
    return on_host + on_device + (calls - 1) * max(on_host + 2, on_device + 3)


def contiguous(layout: Layout, kind: int) -> float:
    return _in_turn(layout.rows, 3.5, layout.width / _rate(kind))


def pitched(layout: Layout, kind: int, axis: Axis, limits: Limits) -> float:
    width, pitch = layout.width, axis.dst if kind == D2H else axis.src
    if kind == D2D:
        rate = 800e3 if width >= 4096 else 380e3 if (width | pitch) % 4 else 1300e3
        row = max(0.0002 if width > 2 else 0.0006, width / rate)
    else:
        row = max(_PACKET, width / _LINK) + (_PAGE if pitch >= 4096 and width <= 512 else 0)
        if width % 64 or pitch % 64:
            row += _PACKET / 2 if width > 64 else 0
        if kind == H2D:
            row = max(row, 0.024 / pitch)  # Rows that share a cache line are read one by one.
            row *= 60 if axis.dst % limits.fast_pitch or pitch % limits.fast_pitch else 1
    return _in_turn(layout.rows // axis.length, 4, axis.length * row)


def batched(layout: Layout, kind: int) -> float:
    """The host needs a microsecond to queue an entry, and the link idles between two."""
    return 20 + layout.rows * max(4 if kind == D2D else 1.2, 0.45 + layout.width / _rate(kind))


def _host_runs(layout: Layout, kind: int) -> tuple[int, float]:
    """The length of the contiguous runs on the host's side, and the distance between them."""
    run = layout.width
    for axis in reversed(layout.axes):
        stride = axis.src if kind == H2D else axis.dst
        if stride == run:
            run *= axis.length
        elif stride:
            return run, stride
    return run, float("inf")


def kernel(layout: Layout, kind: int, word: int) -> float:
    launches = Layout(1, layout.axes[:-KERNEL_AXES]).rows
    nbytes, words = layout.nbytes, layout.nbytes / word
    if kind == D2D:
        # Where rows are single words, `copy_` does as well, and it needs no compiling.
        rate = _DEVICE if word >= 4 and layout.width > word else min(1000e3, word * _WORDS)
        return _in_turn(launches, 6, nbytes / rate / launches)
    run, pitch = _host_runs(layout, kind)
    moved = run if run % 64 == pitch % 64 == 0 else run + 48
    each = max(_PACKET, moved / _KERNEL_LINK)
    if kind == H2D:
        each = min(each, pitch / _KERNEL_LINK)  # Whole sectors are read, gaps and all.
    elif run <= 32 and pitch < 64:
        each = 0.0021 * min(1, pitch / 8)
    # A warp asks for 32 words at a time, and a program has one step in flight.
    steps = words / 1600 / kernel_programs(kind, word)
    time = max(nbytes / max(1, run) * each, words / 32 * _PACKET, steps)
    return _in_turn(launches, 8, time / launches)


def on_device(layout: Layout, word: int) -> float:
    """Torch's `copy_` within a device."""
    return 5 + layout.nbytes / (min(1100e3, word * _WORDS) if layout.axes else _DEVICE)


def crossing(layout: Layout) -> float:
    """The least time on the link. A broadcast element crosses once."""
    return Layout(layout.width, tuple(axis for axis in layout.axes if axis.src)).nbytes / _LINK


def bounced(layout: Layout, link: float, cover: int) -> float:
    return 30 + link * (1 if cover == 1 else 1.08) + layout.nbytes / 600e3


def pageable(
    layout: Layout, kind: int, axis: Axis | None, limits: Limits, threads: int = 0
) -> dict[str, float]:
    """Drivers and `copy_` stage pageable memory with one thread, and we use them all."""
    nbytes = layout.nbytes
    dense = _host_runs(layout, kind)[0] >= nbytes
    rate = 16e3 if kind == H2D else 9e3
    # One thread of ours is slower than the driver's, which does not pass through the cache.
    ours = min(22e3, threads * (10e3 if kind == H2D else 4e3)) if threads and dense else 22e3
    times = {
        "staged": 27 + nbytes / ours,
        "torch": (16 if layout.axes else 6) + nbytes / rate + (0 if dense else nbytes / 7e3),
    }
    if limits.pageable:
        times["contiguous"] = layout.rows * (5 + layout.width / rate)
        if axis is not None:
            regular = layout.width % 64 == 0 or layout.width <= 16 or layout.width == 32
            row = layout.width / 12e3 + (0.015 if regular else 0.5)
            times["pitched"] = layout.rows // axis.length * (8 + axis.length * row)
    return times


def indexed_kernel(layout: Layout, kind: int, word: int) -> float:
    return 15 + kernel(layout, kind, word)


def gathered(layout: Layout, kind: int) -> float:
    """`index_select` and `index_copy_`, with `copy_` between them if they are on two sides."""
    return 70 + layout.nbytes * (2 / _DEVICE if kind == D2D else 1 / 2e3)


def staged_blocks(layout: Layout) -> float:
    return 90 + layout.nbytes / 22e3


def are_columns(block: Layout) -> bool:
    """Whether blocks share the host's cache lines, so that it is best to cross them row by row."""
    return block.width <= 8 and bool(block.axes)


def blocks_on_host(block: Layout, count: int, threads: int) -> dict[str, float]:
    """Only torch's operators use several threads, and only if each gets enough to do."""
    if are_columns(block):
        return {"torch": 0, "batched": 1, "looped": 2}
    nbytes, rows = count * block.nbytes, count * block.rows
    # How many times quicker the threads make `copy_` of one block, and indexing of them all.
    copying = max(1, min((threads + 1) / 2, 2 * block.nbytes / _GRAIN))
    indexing = max(1, min((threads + 1) / 2, nbytes / _GRAIN))
    return {
        "batched": 3 + rows * min(0.4, 0.004 + block.width / 2 / _HOST) + nbytes / _HOST,
        "looped": 10 + count * 2.5 + nbytes / _HOST / copying,
        "torch": 20 + rows * 0.008 / threads + 2 * nbytes / _HOST / indexing,
    }
