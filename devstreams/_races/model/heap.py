"""The caching allocator as the checker sees it: dropped memory goes back to its own stream."""

from __future__ import annotations

import collections
from typing import NamedTuple

import torch

from devstreams._races.model.lanes import Lanes
from devstreams._races.model.memory import Allocation, Role
from devstreams._races.model.order import Lane, Step

# How many sizes of dropped allocation a stream remembers.
_SIZES = 256
_DEVICE = Role.DEVICE


class Dropped(NamedTuple):
    """A step on another stream that may still use memory which its own stream can hand out."""

    step: Step
    wrote: bool
    nbytes: int


class Heap:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._allocations: dict[int, Allocation] = {}
        #: A storage can die on any thread, at any point. `bury` deals with it under the lock.
        self.dead: collections.deque[Allocation] = collections.deque()
        # By the lane that made them: the latest step of each other lane on dropped allocations,
        self._in_use: dict[Lane, dict[Lane | None, Dropped]] = {}
        # and its own latest step on a dropped allocation of each size.
        self._spare: dict[Lane, dict[int, Step]] = collections.defaultdict(dict)

    def find(self, storage: torch.UntypedStorage) -> Allocation | None:
        """The allocation that has been met before, unless the storage has been resized since."""
        allocation = self._allocations.get(id(storage))
        if allocation is None or allocation() is not storage:
            return None
        if allocation.address != storage.data_ptr():
            del self._allocations[allocation.key]
            self._release(allocation)
            return None
        return allocation

    def add(self, storage: torch.UntypedStorage) -> Allocation | None:
        device = storage.device
        place = self._lanes.places.get(device) or self._lanes.place(device)
        if place is None:
            return None
        allocation = Allocation(storage, self.dead.append)
        try:
            allocation.describe(storage, place)
        except RuntimeError:  # It has no memory, as autograd's all-zero tensors have none.
            return None
        self._allocations[allocation.key] = allocation
        return allocation

    def bury(self) -> None:
        while self.dead:
            try:
                allocation = self.dead.popleft()
            except IndexError:  # A garbage collection has just joined a branch, and buried it.
                return
            if self._allocations.get(allocation.key) is allocation:
                del self._allocations[allocation.key]
            self._release(allocation)

    def _release(self, allocation: Allocation) -> None:
        home, last, allocation.home = allocation.home, allocation.last, None
        if home is None or last is None or allocation.role is not _DEVICE:
            return
        if last.lane is home:
            spare = self._spare[home]
            if len(spare) >= _SIZES:
                spare.clear()
            spare[allocation.nbytes] = last
            if not allocation.shared:
                return
        for step, wrote in allocation.latest():
            if not any(step.precedes(lane) for lane in (home, *allocation.guards)):
                in_use = self._in_use.setdefault(home, {})
                if step.lane not in in_use or in_use[step.lane].step.tick < step.tick:
                    in_use[step.lane] = Dropped(step, wrote, allocation.nbytes)

    def allocated(self, allocation: Allocation, lane: Lane, *, filled: bool) -> Dropped | None:
        """`lane` has made `allocation`. Returns a step that may still be using that memory."""
        allocation.home = lane
        # Memory of the size just dropped is what the allocator hands out. Its own stream
        # may use it at once, but another must wait for the last owner's work.
        last = self._spare[lane].pop(allocation.nbytes, None)
        if last is not None and not filled:
            step = Step(lane, last.tick, f"{last.name} (on the memory's last owner)", last.site)
            allocation.note(allocation.whole, True, lane, step)
        for dropped in self._in_use.pop(lane).values() if lane in self._in_use else ():
            if not dropped.step.precedes(lane):
                return dropped
        return None
