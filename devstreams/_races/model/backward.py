"""What autograd does about streams, for backends where it does nothing or cannot be seen.

On an accelerator, each node runs on the stream of its forward operator. The pass starts after the
caller's stream, a gradient is waited for and guarded where it changes streams, and the caller's
stream then waits for the pass. The CPU backend is judged as if it did the same.
"""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterable
from types import FrameType

import torch

from devstreams._core import private
from devstreams._core.finalizers import PerThread
from devstreams._races.model.lanes import Lanes, Place
from devstreams._races.model.memory import Use
from devstreams._races.model.order import Lane, NodeWork
from devstreams._races.model.sites import UNKNOWN

_next_node_number = private.checker.next_node_number
_running_node = private.checker.running_node
_running_task = private.checker.running_task

# How many changes of stream are remembered between a forward operator and its backward.
_CHANGES = 4096


def in_backward() -> bool:
    return bool(_running_task() != -1)


def _number_of(node: object) -> int:
    return int(private.checker.number_method_of(node)())


class _Forward(threading.local):
    """Where this thread's nodes were made. Torch numbers them in order, thread by thread."""

    @PerThread
    def next_number(self) -> int:
        return int(_next_node_number())

    @PerThread
    def firsts(self) -> list[int]:
        return []

    @PerThread
    def lanes(self) -> list[Lane]:
        return []


class Pass:
    """One call of the autograd engine."""

    def __init__(self, lanes: Lanes, frame: FrameType, outer: Pass | None) -> None:
        #: The caller's. An accelerator's nodes run on a thread that has none of the user's frames.
        self.frame: FrameType | None = frame
        self.thread = threading.get_ident()
        self.root: Pass = self if outer is None else outer.root
        self.site = lanes.sites.here() or UNKNOWN
        if self.site is UNKNOWN and outer is not None:
            self.site = outer.site
        self.callers = {
            place.device: lanes.current(place) for place in lanes.places.values() if place
        }
        self.on_cpu = self.callers.get(torch.device("cpu"))
        self.clocks = [lane.now() for lane in self.callers.values()]
        #: How many scopes of that stream a hook has open, in which it means that very stream.
        self.selections = 0
        self.lanes: set[Lane] = set()
        self.node: NodeWork | None = None

    def finish(self) -> None:
        """The caller's streams wait for those that the pass used."""
        self.frame = None
        for lane in self.lanes:
            if (caller := self.callers.get(lane.device)) is not None:
                caller.follow(lane.now())


class Autograd:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._forward = _Forward()
        self._forward.next_number = _next_node_number()  # An operator's node is made before it.
        #: The lanes on which autograd has recorded operators, and so will run backward ones.
        self._differentiated: set[Lane] = set()
        #: For a lane, the other device's that its last copy involved, until its nodes are made.
        self._peers: dict[Lane, Lane] = {}
        self.passes: list[Pass] = []

    def forward(self, lane: Lane) -> None:
        """An operator runs on `lane`. So did the nodes that were made since the last one."""
        forward, number, peer = self._forward, _next_node_number(), self._peers.pop(lane, None)
        if number == forward.next_number:
            return
        if peer is not None:
            self._differentiated.add(peer)
        if not forward.lanes or forward.lanes[-1] is not lane:
            self._differentiated.add(lane)
            forward.firsts.append(forward.next_number)
            forward.lanes.append(lane)
            if len(forward.lanes) > 2 * _CHANGES:
                del forward.firsts[:_CHANGES], forward.lanes[:_CHANGES]
        forward.next_number = number

    def bridged(self, lane: Lane, other: Lane) -> None:
        """A copy on `lane` involves `other`, of another device. Autograd then uses both."""
        self._peers[lane] = other
        if lane in self._differentiated:
            self._differentiated.add(other)
        if (run := self.running()) is not None and lane in run.root.lanes:
            run.root.lanes.add(other)

    def running(self) -> Pass | None:
        """The pass that this thread works for."""
        if not self.passes or _running_task() == -1:
            return None
        for run in reversed(self.passes):
            if run.thread == threading.get_ident():
                return run
        return self.passes[-1]  # This is one of the engine's own threads.

    def selected(self, lane: Lane, change: int) -> None:
        """A scope of `lane` begins, or for -1 ends."""
        if (run := self.running()) is not None and lane is run.on_cpu:
            run.selections += change

    def lane_for(self, lane: Lane, run: Pass) -> Lane:
        """The lane that an accelerator would have made current, where the CPU has `lane`."""
        if lane is not run.on_cpu or run.selections > 0:
            return lane  # It is an accelerator's, or a hook has selected it.
        node, forward = _running_node(), self._forward
        if node is None:
            return lane
        number = _number_of(node)
        if number >= forward.next_number:  # A leaf's node, which has no number of its own.
            found = lane if run.node is None else run.node.lane
        else:
            position = bisect.bisect_right(forward.firsts, number)
            found = forward.lanes[position - 1] if position else lane
        # The host's side of an accelerator's copy stays on the host.
        return found if found.device == lane.device else lane

    def enter(self, run: Pass, place: Place, lane: Lane, uses: Iterable[Use]) -> None:
        """Adds the waits and guards that the engine puts before a node's work."""
        if self._differentiated and lane not in self._differentiated:
            return  # It is the stream of a hook, which must make its own.
        infer = not place.tracer.sees_autograd
        if infer and lane not in run.lanes:
            run.lanes.add(lane)
            run.root.lanes.add(lane)
            for clock in run.clocks:
                lane.follow(clock)
        if len(self._differentiated) == 1 and run.node is not None:
            return  # No gradient can change streams.
        running = _running_node()
        number = None if running is None else _number_of(running)
        if run.node is None or (run.node.number, run.node.lane) != (number, lane):
            run.node = NodeWork(run.root, number, lane, lane.tick)
        run.node.tick = lane.tick
        for use in uses:
            allocation, maker = use.allocation, use.allocation.maker
            # Compiled code makes gradients in memory that it allocates out of sight, or reuses.
            if use.writes or allocation.last is None:
                allocation.maker = run.node
            if maker is None or maker.root is not run.root:
                continue
            allocation.guard(lane)
            if not infer:
                continue
            # The engine may also have added other gradients to this one, in place.
            added = [(step.lane, step.tick) for step, _ in allocation.latest()]
            for other, tick in [(maker.lane, maker.tick), *added]:
                if other is not None and other is not lane and other in run.root.lanes:
                    lane.follow({**other.clock, other: tick})

    def start(self, frame: FrameType) -> None:
        with self._lanes.lock:
            self.passes.append(Pass(self._lanes, frame, self.running()))

    def end(self, frame: FrameType) -> None:
        with self._lanes.lock:
            run = next((run for run in self.passes if run.frame is frame), None)
            if run is None:  # It began before the check did.
                return
            self.passes.remove(run)
            run.finish()
