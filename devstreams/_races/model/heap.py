"""The caching allocator as the checker sees it: dropped memory goes back to its own stream."""

from __future__ import annotations

import collections
from typing import NamedTuple

import torch

from devstreams._races.model.lanes import Lanes
from devstreams._races.model.memory import Block, Role
from devstreams._races.model.order import Lane, Step

# How many sizes of dropped block a stream remembers.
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
        self._blocks: dict[int, Block] = {}
        #: A storage can die on any thread, at any point. `bury` deals with it under the lock.
        self.dead: collections.deque[Block] = collections.deque()
        # By the lane that allocated them: the latest step of each other lane on dropped blocks,
        self._in_use: dict[Lane, dict[Lane | None, Dropped]] = {}
        # and its own latest step on a dropped block of each size.
        self._spare: dict[Lane, dict[int, Step]] = collections.defaultdict(dict)

    def find(self, storage: torch.UntypedStorage) -> Block | None:
        """The block that has been met before, unless the storage has been resized since."""
        block = self._blocks.get(id(storage))
        if block is None or block() is not storage:
            return None
        if block.address != storage.data_ptr():
            del self._blocks[block.key]
            self._release(block)
            return None
        return block

    def add(self, storage: torch.UntypedStorage) -> Block | None:
        device = storage.device
        place = self._lanes.places.get(device) or self._lanes.place(device)
        if place is None:
            return None
        block = Block(storage, self.dead.append)
        try:
            block.describe(storage, place)
        except RuntimeError:  # It has no memory, as autograd's all-zero tensors have none.
            return None
        self._blocks[block.key] = block
        return block

    def bury(self) -> None:
        while self.dead:
            try:
                block = self.dead.popleft()
            except IndexError:  # A garbage collection has just joined a branch, and buried it.
                return
            if self._blocks.get(block.key) is block:
                del self._blocks[block.key]
            self._release(block)

    def _release(self, block: Block) -> None:
        home, last, block.home = block.home, block.last, None
        if home is None or last is None or block.role is not _DEVICE:
            return
        if last.lane is home:
            spare = self._spare[home]
            if len(spare) >= _SIZES:
                spare.clear()
            spare[block.nbytes] = last
            if not block.shared:
                return
        for step, wrote in block.latest():
            if not any(step.precedes(lane) for lane in (home, *block.guards)):
                in_use = self._in_use.setdefault(home, {})
                if step.lane not in in_use or in_use[step.lane].step.tick < step.tick:
                    in_use[step.lane] = Dropped(step, wrote, block.nbytes)

    def allocated(self, block: Block, lane: Lane, *, filled: bool) -> Dropped | None:
        """`lane` has allocated `block`. Returns a step that may still be using that memory."""
        block.home = lane
        # A block of the size just dropped is the one that the allocator hands out. Its own stream
        # may use it at once, but another must wait for the last owner's work.
        last = self._spare[lane].pop(block.nbytes, None)
        if last is not None and not filled:
            step = Step(lane, last.tick, f"{last.name} (on the memory's last owner)", last.site)
            block.note(block.whole, True, lane, step)
        for dropped in self._in_use.pop(lane).values() if lane in self._in_use else ():
            if not dropped.step.precedes(lane):
                return dropped
        return None
