"""Who comes after whom: a vector clock for each stream, and one for the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import torch

from devstreams._core.stream import Stream
from devstreams._races.model.sites import Site

#: The latest tick of each lane that some point comes after. Never changed once made.
Clock: TypeAlias = "dict[Lane, int]"


class Lane:
    """One stream's place in the order. Each piece of work on it takes the next tick.

    The host has one clock for all threads, because their locks and queues cannot be seen. Work
    that the host knows to be done comes before everything that is queued later, on any lane.
    """

    __slots__ = ("clock", "device", "done", "stream", "tick")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: None until the lane has had work. Before that only its handle is known.
        self.stream: Stream | None = None
        self.tick = 0
        #: The host's clock: the latest tick that it has waited for.
        self.done = 0
        self.clock: Clock = {}

    def step(self, name: str, site: Site) -> Step:
        self.tick += 1
        return Step(self, self.tick, name, site)

    def now(self) -> Clock:
        return {**self.clock, self: self.tick}

    def follow(self, clock: Clock) -> None:
        """Puts later work on this lane after `clock`."""
        before = self.clock
        merged = {lane: tick for lane, tick in before.items() if tick > lane.done}
        for lane, tick in clock.items():
            if tick > merged.get(lane, lane.done):
                merged[lane] = tick
        meanwhile, self.clock = self.clock, merged
        if meanwhile is not before:  # A garbage collection has joined a branch to this lane.
            self.follow(meanwhile)

    def settled_for(self, later: Lane | None) -> int:
        """The latest tick here that comes before new work on `later`, or on the host for None."""
        if later is self:
            return self.tick
        return self.done if later is None else max(self.done, later.clock.get(self, 0))


@dataclass(slots=True)
class Step:
    """One operator, copy or launch. The host's own have no lane, and are over at once."""

    lane: Lane | None
    tick: int
    name: str
    site: Site

    def on_host(self) -> Step:
        return Step(None, 0, self.name, self.site)

    def precedes(self, later: Lane | None) -> bool:
        return self.lane is None or self.tick <= self.lane.settled_for(later)


@dataclass(slots=True, eq=False)
class NodeWork:
    """The work of one node of a backward pass. Whoever takes its gradient waits for all of it."""

    #: The outermost pass.
    root: object
    number: int | None
    lane: Lane
    tick: int


def reach(clock: Clock) -> None:
    """The host has waited for `clock`."""
    for lane, tick in clock.items():
        lane.done = max(lane.done, tick)
