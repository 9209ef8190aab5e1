"""Judges one call of an operator: where it runs, and when it touches each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from devstreams._core.containers import memory_in
from devstreams._races.capture.effects import Effects
from devstreams._races.model.checker import Checker
from devstreams._races.model.lanes import Place
from devstreams._races.model.memory import Allocation, Role, Use
from devstreams._races.model.order import Lane, Step, reach
from devstreams._races.model.regions import is_one_run
from devstreams._races.model.sites import Site

_DEVICE = Role.DEVICE


class OperatorCall:
    """The arguments are judged before the operator runs, and the results after.

    That order matters: a collective records its events while it runs, and they must cover it.
    """

    __slots__ = (
        "_checker",
        "_effects",
        "_noted",
        "_others",
        "_place",
        "_queued",
        "_site",
        "_step",
        "_waits",
    )

    def __init__(
        self, checker: Checker, effects: Effects, site: Site, args: Sequence[Any], kwargs: Any
    ) -> None:
        self._checker = checker
        self._effects = effects
        self._site = site
        self._step: Step | None = None
        self._waits = effects.waits(args, kwargs)
        self._queued = effects.copies and bool(effects.argument("non_blocking", args, kwargs))
        # What its stream goes on using, and the current lanes of any other devices involved.
        self._noted: Sequence[Use] = ()
        self._others: tuple[Lane, ...] = ()
        reads, writes = effects.operands(args, kwargs)
        with checker:
            uses = checker.uses(reads, False)
            if writes:
                uses += checker.uses(writes, True)
            place = self._place = self._locate(uses, kwargs)
            if writes and place is not None and place.is_cpu and _assigns_number(uses):
                place = self._place = None
            if place is not None:
                self._begin(place, uses)
            elif uses:
                step = self._step = Step(None, 0, effects.name, site)
                for use in uses:
                    checker.check(use, step)

    def _locate(self, uses: list[Use], kwargs: Any) -> Place | None:
        """Where it runs, or None for the host. A copy between devices runs on the source's."""
        cpu = None
        for use in uses:
            allocation = use.allocation
            if not allocation.place.is_cpu:
                return allocation.place
            if allocation.role is _DEVICE:
                cpu = allocation.place
        device = kwargs.get("device") if kwargs else None
        target = self._checker.lanes.place(device) if isinstance(device, torch.device) else None
        return cpu if target is None or (target.is_cpu and uses) else target

    def _begin(self, place: Place, uses: list[Use]) -> None:
        checker = self._checker
        step = self._step = checker.step(place, self._effects.name, self._site, uses)
        if step is None or (lane := step.lane) is None:
            return
        noted = self._noted = []
        for use in uses:
            allocation = use.allocation
            at_home = allocation.place is place and allocation.role is _DEVICE
            if at_home or self._is_queued(place, lane, step, use, uses):
                noted.append(use)
        for use in noted:
            last = use.allocation.last
            if last is not None and (last.lane is not lane or use.allocation.shared):
                checker.check(use, step)
        for use in noted:
            use.allocation.note(use.region, use.writes, lane, step)

    def _is_queued(self, place: Place, lane: Lane, step: Step, use: Use, uses: list[Use]) -> bool:
        """Whether the stream uses this memory, the host's or another device's, after the call.

        An access that is over when the call returns is checked here.
        """
        checker, allocation, effects = self._checker, use.allocation, self._effects
        if not allocation.place.is_cpu:
            other = checker.lanes.current(allocation.place)
            if other is not lane:  # Torch puts a barrier on each side of such a copy.
                lane.follow(other.now())
                checker.autograd.bridged(lane, other)
                self._others += (other,)
            return True
        if not place.is_cpu:
            checker.give_to_accelerator(allocation)
        elif allocation.role in (Role.RESULT, _DEVICE):
            allocation.role = _DEVICE
            return True
        transfer = effects.copies and (allocation.role is Role.PINNED or not place.is_cpu)
        # Torch moves any other host view through a temporary, which the host fills or empties.
        direct = is_one_run(use.region) and _laid_out_alike(uses)
        if transfer and self._queued and direct and place.backend.is_pinned(use.tensor):
            return True
        self._waits |= transfer and not self._queued
        # A custom operator may well hand host memory to its stream.
        if (transfer and (direct or use.writes)) or not (effects.is_torchs or place.is_cpu):
            checker.check(use, step, on_host=True)
        else:
            checker.check(use, step.on_host())
        return False

    def finish(self, result: object) -> None:
        step = self._step
        if step is None and self._place is not None:
            return  # It is not to be judged.
        outputs = memory_in(result).values()
        with self._checker:
            if step is not None and (lane := step.lane) is not None:
                if self._waits:
                    reach(lane.now())
                if step.tick <= lane.done and outputs and not self._effects.copies:
                    # It waited to learn a size, and queued the rest of its work after that.
                    step = self._step = lane.step(step.name, step.site)
                    for use in self._noted:
                        use.allocation.note(use.region, use.writes, lane, step)
                for other in self._others:
                    other.follow(lane.now())
            for tensor in outputs:
                self._produced(tensor)

    def _produced(self, tensor: torch.Tensor) -> None:
        checker, effects, storage = self._checker, self._effects, tensor.untyped_storage()
        if checker.heap.find(storage) is not None or not storage.nbytes():
            return
        if self._step is None:  # Only the result tells where this factory ran.
            place = self._place = checker.lanes.place(storage.device)
            self._step = place and checker.step(place, effects.name, self._site, ())
        step = self._step
        if step is None or (allocation := checker.heap.add(storage)) is None:
            return
        if step.lane is None:
            allocation.role = Role.RESULT
            return
        if allocation.place is not self._place and allocation.place.device != step.lane.device:
            step = self._arrived(allocation, step.lane, step)
        if step is None or step.lane is None:
            return
        if effects.fills:
            allocation.note(allocation.whole, True, step.lane, step)
        if storage.resizable():  # Any other was imported, and is not the allocator's.
            checker.allocated(allocation, step, filled=not effects.leaves_empty)

    def _arrived(self, allocation: Allocation, lane: Lane, step: Step) -> Step | None:
        """A result is on another device than the work. Returns the step that made it there."""
        if not allocation.place.is_cpu:
            target = self._checker.lanes.current(allocation.place)
            lane.follow(target.now())
            target.follow(lane.now())
            self._checker.autograd.bridged(lane, target)
            return target.step(step.name, step.site)
        allocation.role = Role.HOST
        if self._queued:
            allocation.note(allocation.whole, True, lane, step)
        elif self._effects.copies:
            reach(lane.now())
        return None


def _assigns_number(uses: list[Use]) -> bool:
    """Whether this is `pinned[i] = 1`, for which torch has put the number in a new tensor."""
    if len(uses) < 2 or uses[-1].allocation.role is not Role.PINNED:
        return False
    value = uses[-2]
    return (
        not value.tensor.dim()
        and value.allocation.home is not None
        and value.allocation.last is None
    )


def _laid_out_alike(uses: list[Use]) -> bool:
    tensors = [use.tensor for use in uses]
    return all(tensor.is_contiguous() for tensor in tensors) or all(
        not tensor.is_nested and tensor.stride() == tensors[0].stride() for tensor in tensors
    )
