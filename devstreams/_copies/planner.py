"""Chooses how to copy: a pure function of the layout, the kinds of memory and the limits."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from devstreams._copies import costs
from devstreams._copies.packing import link_layout, packing
from devstreams._core.strides import Axis, Layout
from devstreams.backends.base import D2D, H2D, H2H, Limits

METHODS = ("contiguous", "pitched", "batched", "kernel", "bounced", "staged", "torch", "looped")

#: The kernel numbers its words with 32 bits.
MOST_WORDS = 1 << 29
#: The size of a staging buffer.
SLOT_BYTES = 16 << 20
# With no help from the driver, more rows than this move sooner by a method that blocks.
_MOST_TORCH_ROWS = 4096
# Gathering, converting and scattering cost the host as much as copying this many blocks.
_CONVERTED_SINGLY = 3


class Content(enum.IntEnum):
    """What a copy has to do, beyond moving bytes."""

    BYTES = 0
    #: The dtypes differ, or one side is a conjugate view.
    CONVERTED = 1
    #: Only `copy_` can do it, as between two devices or for a vendor's own format.
    OPAQUE = 2
    #: Only `copy_` on the calling thread can do it: autograd or a subclass must see the call.
    TRACKED = 3


class Reach(enum.IntEnum):
    """How the device gets at the two sides of a copy."""

    #: By itself: they are pinned, or on devices that need no help from the host.
    DIRECT = 0
    PAGEABLE = 1
    #: The host's side is only partly pinned, or in several pieces. Drivers take it for neither.
    IN_PIECES = 2


class Plan(NamedTuple):
    #: Best first. A later one runs if the driver refuses those before it.
    methods: tuple[str, ...]
    #: Those of them that make the host wait for the stream.
    waiting: frozenset[str]
    layout: Layout
    kind: int
    word: int
    content: Content
    #: For a bounce, the greatest host stride whose gaps are uploaded too, in bytes.
    cover: int = 1

    @property
    def blocking(self) -> bool:
        return self.methods[0] in self.waiting


def pitched_axis(layout: Layout, limits: Limits) -> Axis | None:
    """The longest axis that a pitched call can take. The host loops over the others."""
    usable = (
        axis
        for axis in layout.axes
        if layout.width <= min(axis.dst, axis.src) and max(axis.dst, axis.src) <= limits.max_pitch
    )
    return max(usable, default=None)


def raw_costs(layout: Layout, kind: int, word: int, limits: Limits) -> dict[str, float]:
    """The time of each method that needs only addresses."""
    times = {}
    # Without the driver's call, `copy_` moves each row.
    if kind in limits.linear or (kind != H2H and layout.rows <= _MOST_TORCH_ROWS):
        times["contiguous"] = costs.contiguous(layout, kind)
    if kind in limits.pitched and (axis := pitched_axis(layout, limits)):
        times["pitched"] = costs.pitched(layout, kind, axis, limits)
    if kind in limits.batch:
        times["batched"] = costs.batched(layout, kind)
    if kind in limits.kernel:
        times["kernel"] = costs.kernel(layout, kind, word)
    return times


def ranked(times: dict[str, float]) -> tuple[str, ...]:
    return tuple(sorted(times, key=times.__getitem__))


def _best_bounce(layout: Layout, kind: int, alignment: int, limits: Limits) -> tuple[float, int]:
    upload = kind == H2D
    strides = layout.strides(of_src=upload)
    options = []
    # A download must leave the gaps alone.
    for cover in {*strides} - {0} if upload else (1,):
        link = link_layout(packing(layout.shape, strides, cover), 1, upload=upload)
        time = min(raw_costs(link, kind, link.word(alignment), limits).values(), default=math.inf)
        options.append((costs.bounced(layout, time, cover), cover))
    return min(options)


def plan(
    layout: Layout,
    kind: int,
    alignment: int,
    content: Content,
    limits: Limits,
    reach: Reach,
    threads: int = 0,
) -> Plan:
    """`alignment` is that of the two first addresses. `threads` are the host's, or 0 for plenty."""
    word, cover, reachable = layout.word(alignment), 1, reach is Reach.DIRECT
    as_bytes, on_host = content is Content.BYTES, H2H in limits.linear
    times = raw_costs(layout, kind, word, limits) if as_bytes and (reachable or on_host) else {}
    waits: tuple[str, ...] = ("torch",)
    if kind == D2D and reachable:
        times["torch"], waits = costs.on_device(layout, word), ()
    elif on_host and content is not Content.TRACKED:
        times["torch"], waits = 0, ()  # It has all the host's threads.
    elif kind != H2H and content is Content.TRACKED and reachable:
        times["torch"], waits = 0, ()
    elif kind != H2H and content <= Content.CONVERTED:
        dma = min(times.get("contiguous", math.inf), times.get("pitched", math.inf))
        if dma <= costs.bounced(layout, costs.crossing(layout), cover):
            # No bounce can win, and the search for the best takes most of the time to plan.
            times["bounced"] = costs.bounced(layout, dma, cover)
        elif reachable and (as_bytes or limits.operators):
            times["bounced"], cover = _best_bounce(layout, kind, alignment, limits)
        times = {name: time for name, time in times.items() if time < math.inf}
        direct = limits._replace(pageable=limits.pageable and as_bytes and reach is Reach.PAGEABLE)
        waits = ranked(costs.pageable(layout, kind, pitched_axis(layout, limits), direct, threads))
        if reach is Reach.IN_PIECES:
            waits = "staged", "torch"
    methods = *ranked(times), *waits
    return Plan(methods, frozenset(waits), layout, kind, word, content, cover)


def forced(plan: Plan, method: object, backend: str) -> Plan:
    """With only the method that the user asked for."""
    methods = plan.methods
    if not isinstance(method, str):
        raise TypeError(f"method must be a string or None, not {type(method).__name__}")
    if method not in methods:
        known = "cannot do this copy" if method in METHODS else "is not a method"
        raise ValueError(
            f"{method!r} {known} on the {backend} backend: choose from {', '.join(methods)}"
        )
    return plan._replace(methods=(method,))


def _block_costs(single: Plan, count: int, length: int, limits: Limits) -> dict[str, float]:
    layout, kind, word = single.layout, single.kind, single.word
    whole = Layout(layout.width, (Axis(count, 0, 0), *layout.axes))
    if (
        single.content is Content.CONVERTED
        and limits.operators
        and (kind != H2H or H2H in limits.linear)
    ):
        return {"looped": count, "bounced": _CONVERTED_SINGLY}
    if single.content is not Content.BYTES or kind == H2H:
        return {"looped": 0}
    if single.blocking:
        each = costs.pageable(layout, kind, pitched_axis(layout, limits), limits)
        times = {"looped": count * (4 + min(each.values()))}
        if layout.nbytes <= SLOT_BYTES:
            times["staged"] = costs.staged_blocks(whole)
    else:
        raw = raw_costs(layout, kind, word, limits)
        times = {"looped": count * min(raw.values(), default=0)}
        if "batched" in raw:
            times["batched"] = costs.batched(whole, kind)
        if "kernel" in raw and length < 1 << 31 and layout.nbytes <= MOST_WORDS * word:
            times["kernel"] = costs.indexed_kernel(whole, kind, word)
    if limits.operators and length < 1 << 31 and (single.blocking or kind == D2D):
        times["torch"] = costs.gathered(whole, kind)
    return times


def plan_blocks(single: Plan, count: int, length: int, limits: Limits, threads: int) -> Plan:
    """For `count` of at most `length` blocks, given the plan for one. It keeps that layout.

    Here "torch" is gather and scatter, "bounced" converts between those two steps, and "looped"
    copies each block as `copy` would.
    """
    if H2H in limits.linear and single.content is Content.BYTES:
        methods = ranked(costs.blocks_on_host(single.layout, count, threads))
    else:
        methods = ranked(_block_costs(single, max(1, count), length, limits))
    waiting = frozenset(methods if single.blocking and count else ())
    layout = single.layout if count else Layout(0)
    return single._replace(methods=methods, waiting=waiting, layout=layout)
