"""The rules: which stream, or the host, touches which bytes, and whether that is ordered."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
import torch

from devstreams._core.containers import dense_parts
from devstreams._core.errors import RaceError
from devstreams._core.observer import Indexed
from devstreams._races.model import report
from devstreams._races.model.backward import Autograd, in_backward
from devstreams._races.model.heap import Heap
from devstreams._races.model.lanes import Lanes, Place
from devstreams._races.model.memory import Allocation, Role, Use
from devstreams._races.model.order import Lane, Step, reach
from devstreams._races.model.regions import of_entries, of_view
from devstreams._races.model.sites import UNKNOWN, Site


class Checker:
    """Callers hold `lanes.lock`, by way of `with checker:`."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.heap = Heap(lanes)
        self.autograd = Autograd(lanes)
        #: The first race on a thread that nobody may be listening to.
        self.deferred: RaceError | None = None

    def __enter__(self) -> None:
        self.lanes.lock.acquire()
        if self.heap.dead:
            try:
                self.heap.bury()
            except BaseException:
                self.lanes.lock.release()
                raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.lanes.lock.release()

    # Who and what

    def lane(self, lane: Lane) -> Lane:
        """`lane`, unless a backward pass on the CPU is taken to run elsewhere."""
        run = self.autograd.running() if self.autograd.passes else None
        return lane if run is None else self.autograd.lane_for(lane, run)

    def step(
        self, place: Place, name: str, site: Site, uses: Sequence[Use], lane: Lane | None = None
    ) -> Step | None:
        """The next step of `lane`, by default the current one, after any waits of autograd's.

        None in a graph capture: the work does not run now, and a replay does not say what it is.
        """
        autograd, lane = self.autograd, lane or self.lanes.current(place)
        if lane.stream is not None and lane.stream._capturing():
            return None
        run = autograd.running() if autograd.passes else None
        if run is None:
            autograd.forward(lane)
            return lane.step(name, site)
        if lane is run.on_cpu:
            lane = autograd.lane_for(lane, run)
        step = lane.step(name, run.site if site is UNKNOWN else site)
        autograd.forward(lane)
        autograd.enter(run, place, lane, uses)
        return step

    def uses(self, values: Iterable[Any], writes: bool) -> list[Use]:
        """One for each dense tensor with memory in `values`, tensors or some of their entries."""
        uses: list[Use] = []
        for value in values:
            if type(value) is Indexed:
                uses += [self._narrowed(use, value) for use in self.uses([value.tensor], writes)]
                continue
            for tensor in dense_parts(value):
                allocation = self.heap.find(tensor.untyped_storage()) or self._meet(tensor)
                if allocation is None:
                    continue
                if tensor.nbytes == allocation.nbytes and tensor.is_contiguous():
                    uses.append(Use(allocation, allocation.whole, writes, tensor))
                elif tensor.numel():
                    uses.append(Use(allocation, of_view(tensor), writes, tensor))
        return uses

    def _meet(self, tensor: torch.Tensor) -> Allocation | None:
        """For a tensor that was not seen being made."""
        allocation = self.heap.add(tensor.untyped_storage()) if tensor.numel() else None
        if (
            allocation is not None
            and allocation.place.is_cpu
            and allocation.place.backend.is_pinned(tensor)
        ):
            allocation.role = Role.PINNED
        return allocation

    def _narrowed(self, use: Use, indexed: Indexed) -> Use:
        if use.tensor is not indexed.tensor or use.tensor.is_nested:
            return use
        positions, thread = indexed.positions, self.lanes.thread
        read: Any
        if callable(positions):
            read = positions
        elif not isinstance(positions, torch.Tensor):
            read = numpy.array(positions).ravel().tolist
        elif positions.is_cpu:
            read = positions.flatten().clone().tolist
        else:
            stream = use.allocation.place.backend.current(use.allocation.place.number)
            if stream._capturing():
                return use
            copy = positions.clone()

            def read() -> list[int]:
                stream._drain()
                return copy.flatten().tolist()

        def read_unseen() -> list[int]:
            thread.hidden += 1  # The program has not made this wait.
            try:
                return [*read()]
            finally:
                thread.hidden -= 1

        use.region = of_entries(use.tensor, indexed.dim, read_unseen)
        return use

    def give_to_accelerator(self, allocation: Allocation) -> None:
        """An accelerator is handed CPU memory, which from now on is clearly the host's."""
        if allocation.role is not Role.HOST:
            allocation.role = Role.HOST
            # The operators on the current CPU stream have in truth run on this thread.
            reach(self.lane(self.lanes.current(allocation.place)).now())

    # Verdicts

    def check(self, use: Use, step: Step, *, on_host: bool = False) -> None:
        """`on_host` blames the host for an access that its stream makes while the host waits."""
        found = use.allocation.conflict(use.region, use.writes, step.lane)
        if found is None:
            return
        earlier, wrote = found
        later = step.on_host() if on_host else step
        error = report.unordered(self._frames(), earlier, wrote, later, use.writes, use.tensor)
        # The program goes on as if it had waited, so that one mistake is reported once.
        assert earlier.lane is not None
        (reach if step.lane is None else step.lane.follow)({earlier.lane: earlier.tick})
        self._fail(error)

    def allocated(self, allocation: Allocation, step: Step, *, filled: bool) -> None:
        assert step.lane is not None
        if self.autograd.passes and (run := self.autograd.running()) is not None:
            allocation.maker = run.node
        if (dropped := self.heap.allocated(allocation, step.lane, filled=filled)) is not None:
            self._fail(report.reused(self._frames(), dropped, step))

    def _frames(self) -> report.Frames:
        run = self.autograd.running()
        for top in (sys._getframe(), run and run.root.frame):
            for frame, _ in traceback.walk_stack(top) if top else ():
                if self.lanes.sites.is_users(frame.f_code.co_filename):
                    yield frame

    def _fail(self, error: RaceError) -> None:
        thread = self.lanes.thread
        # Autograd's own threads pass an error on to whoever called `backward`.
        if thread.checks or (in_backward() and not thread.checked):
            raise error
        self.deferred = self.deferred or error
