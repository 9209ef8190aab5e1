"""The rules: which stream, or the host, touches which bytes, and whether that is ordered."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
import torch

from devstreams._core.containers import unnest
from devstreams._core.errors import RaceError
from devstreams._core.observer import Selection
from devstreams._races.model import report
from devstreams._races.model.backward import Autograd, in_backward
from devstreams._races.model.footprint import of_selection, of_view
from devstreams._races.model.heap import Heap
from devstreams._races.model.lanes import Lanes, Place
from devstreams._races.model.memory import Block, Role, Use
from devstreams._races.model.order import Lane, Step, reach
from devstreams._races.model.sites import UNKNOWN, Site

PLAIN = torch.Tensor, torch.nn.Parameter
_STRIDED = torch.strided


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
        """One for each dense tensor with memory in `values`, which are tensors and selections."""
        uses: list[Use] = []
        for value in values:
            if type(value) in PLAIN and value.layout is _STRIDED:
                tensors: Sequence[torch.Tensor] = (value,)
            elif isinstance(value, Selection):
                uses += [self._narrowed(use, value) for use in self.uses(value[:1], writes)]
                continue
            else:
                tensors = dense_parts(value)
            for tensor in tensors:
                block = self.heap.find(tensor.untyped_storage()) or self._meet(tensor)
                if block is None:
                    continue
                if tensor.nbytes == block.nbytes and tensor.is_contiguous():
                    uses.append(Use(block, block.whole, writes, tensor))
                elif tensor.numel():
                    uses.append(Use(block, of_view(tensor), writes, tensor))
        return uses

    def _meet(self, tensor: torch.Tensor) -> Block | None:
        """The block of a tensor whose allocation was not seen."""
        block = self.heap.add(tensor.untyped_storage()) if tensor.numel() else None
        if block is not None and block.place.is_cpu and block.place.backend.is_pinned(tensor):
            block.role = Role.PINNED
        return block

    def _narrowed(self, use: Use, selection: Selection) -> Use:
        if use.tensor is not selection.tensor or use.tensor.is_nested:
            return use
        positions, thread = selection.positions, self.lanes.thread
        if not isinstance(positions, torch.Tensor):
            read = numpy.array(positions).ravel().tolist
        elif positions.is_cpu:
            read = positions.flatten().clone().tolist
        else:
            stream = use.block.place.backend.current(use.block.place.number)
            if stream._capturing():
                return use
            copy = positions.clone()

            def read() -> list[int]:
                thread.hidden += 1  # The program has not made this wait.
                try:
                    stream._drain(math.inf)
                    return copy.flatten().tolist()
                finally:
                    thread.hidden -= 1

        use.footprint = of_selection(use.tensor, selection.dim, read)
        return use

    def give_to_accelerator(self, block: Block) -> None:
        """An accelerator is handed CPU memory, which from now on is plainly the host's."""
        if block.role is not Role.HOST:
            block.role = Role.HOST
            # The operators on the current CPU stream have in truth run on this thread.
            reach(self.lane(self.lanes.current(block.place)).now())

    # Verdicts

    def check(self, use: Use, step: Step, *, on_host: bool = False) -> None:
        """`on_host` blames the host for an access that its stream makes while the host waits."""
        found = use.block.conflict(use.footprint, use.writes, step.lane)
        if found is None:
            return
        earlier, wrote = found
        later = step.on_host() if on_host else step
        error = report.unordered(self._frames(), earlier, wrote, later, use.writes, use.tensor)
        # The program goes on as if it had waited, so that one mistake is reported once.
        assert earlier.lane is not None
        (reach if step.lane is None else step.lane.follow)({earlier.lane: earlier.tick})
        self._fail(error)

    def allocated(self, block: Block, step: Step, *, filled: bool) -> None:
        assert step.lane is not None
        if self.autograd.passes and (run := self.autograd.running()) is not None:
            block.maker = run.node
        if (dropped := self.heap.allocated(block, step.lane, filled=filled)) is not None:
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
        if thread.blocks or (in_backward() and not thread.checked):
            raise error
        self.deferred = self.deferred or error


def dense_parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """The tensors with storages of their own that hold the data of `tensor`."""
    if type(tensor) in PLAIN and tensor.layout is _STRIDED:
        return (tensor,)
    return [
        part
        for part in unnest(tensor)[0]
        if part.layout is torch.strided
        and type(part).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    ]
