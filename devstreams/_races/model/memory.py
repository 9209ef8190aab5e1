"""What is remembered about one allocation: whose it is, and which work may still be using it."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch

from devstreams._races.model.lanes import Place
from devstreams._races.model.order import Lane, NodeWork, Step
from devstreams._races.model.regions import Region, is_one_run, joined, of_bytes, overlap

#: The latest step that touched each region, oldest first.
Log: TypeAlias = dict[Region, Step]

# The most regions that one stream's reads, or its writes, keep in one allocation.
_LOG_LIMIT = 256


class Role(enum.Enum):
    """Who touches the memory when an ordinary operator is given it."""

    #: The current stream of its device. On the CPU backend, ordinary memory plays this part.
    DEVICE = enum.auto()
    #: The host. An accelerator has used the memory.
    HOST = enum.auto()
    #: The host. It came from the CPU backend's `empty_pinned`.
    PINNED = enum.auto()
    #: The host, which computed it from its own memory, until a CPU stream is given it.
    RESULT = enum.auto()


_DEVICE = Role.DEVICE


class Allocation(weakref.ref[torch.UntypedStorage]):
    """The memory behind one storage, which it does not keep alive."""

    __slots__ = (
        "address",
        "guards",
        "home",
        "key",
        "last",
        "maker",
        "nbytes",
        "place",
        "reads",
        "role",
        "shared",
        "whole",
        "writes",
    )

    def describe(self, storage: torch.UntypedStorage, place: Place) -> None:
        """In place of `__init__`, whose arguments would have to be a weak reference's."""
        self.key = id(storage)
        self.address = storage.data_ptr()
        self.nbytes = storage.nbytes()
        self.whole = of_bytes(0, self.nbytes)
        self.place = place
        self.role = _DEVICE
        #: The lane whose next allocation may get this memory, if it was seen being made.
        self.home: Lane | None = None
        #: The lanes that the allocator waits for before that, as `record_stream` makes it.
        self.guards: list[Lane] = []
        #: The node of a backward pass that made its contents.
        self.maker: NodeWork | None = None
        self.reads: dict[Lane, Log] = {}
        self.writes: dict[Lane, Log] = {}
        #: The latest step, and whether the logs have any of another lane. Most never do.
        self.last: Step | None = None
        self.shared = False

    def guard(self, lane: Lane) -> None:
        if lane not in self.guards:
            self.guards.append(lane)  # In place: a garbage collection may add one meanwhile.

    def conflict(self, region: Region, writes: bool, lane: Lane | None) -> tuple[Step, bool] | None:
        """A step that races with this access on `lane`, and whether that step wrote."""
        for logs in (self.writes, self.reads) if writes else (self.writes,):
            for other in logs:
                if other is lane:
                    continue
                settled = other.settled_for(lane)
                for earlier, step in reversed(logs[other].items()):
                    if step.tick <= settled:
                        break
                    if overlap(region, earlier):
                        return step, logs is self.writes
        return None

    def note(self, region: Region, writes: bool, lane: Lane, step: Step) -> None:
        """Remembers an access that has been checked."""
        last, self.last = self.last, step
        if writes and is_one_run(region, self.nbytes):
            # Whatever races with an older access now races with this one too.
            self.reads, self.writes = {}, {lane: {region: step}}
            self.shared = False
            return
        if last is not None and last.lane is not lane:
            self.shared = True
        logs = self.writes if writes else self.reads
        log = logs.get(lane)
        if log is None:
            logs[lane] = {region: step}
            return
        log.pop(region, None)
        log[region] = step
        if len(log) > _LOG_LIMIT:
            logs[lane] = _shortened(log, lane.done)

    def latest(self) -> Iterator[tuple[Step, bool]]:
        """Each lane's last write and last read, with whether it wrote."""
        for logs in (self.writes, self.reads):
            for log in logs.values():
                yield next(reversed(log.values())), logs is self.writes


@dataclass(slots=True)
class Use:
    """One tensor's part in a step."""

    allocation: Allocation
    region: Region
    writes: bool
    tensor: torch.Tensor


def _shortened(log: Log, done: int) -> Log:
    """Folds the older half of a log into the patterns of its loops, and forgets what is left over.

    A folded entry keeps its oldest step, so it can miss a race but cannot invent one.
    """
    entries = [entry for entry in log.items() if entry[1].tick > done]
    older, newer = entries[: -_LOG_LIMIT // 2], entries[-_LOG_LIMIT // 2 :]
    folded: list[tuple[Region, Step]] = []
    open_runs: dict[object, int] = {}
    for region, step in older:
        position = open_runs.get((step.name, step.site))
        if position is not None and (both := joined(folded[position][0], region)):
            folded[position] = both, folded[position][1]
        else:
            open_runs[step.name, step.site] = len(folded)
            folded.append((region, step))
    # A repeated region keeps its first place in a dictionary, which would break the order.
    latest = dict(folded[-_LOG_LIMIT // 4 :] + newer)
    return dict(sorted(latest.items(), key=lambda entry: entry[1].tick))
