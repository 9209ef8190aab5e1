"""Judges our own calls, and the few of torch's that are not operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from devstreams._core import private
from devstreams._core.containers import PLAIN, has_own_memory
from devstreams._core.finalizers import in_finalizer
from devstreams._core.observer import Observer, Views
from devstreams._core.stream import Stream, as_stream
from devstreams._races.capture.python_calls import CallWatch
from devstreams._races.model.backward import in_backward
from devstreams._races.model.checker import Checker
from devstreams._races.model.memory import Role
from devstreams._races.model.order import Lane, Step, reach
from devstreams._races.model.sites import UNKNOWN, Site


class CallObserver(Observer[Stream]):
    def __init__(self, checker: Checker, calls: CallWatch) -> None:
        self._checker = checker
        self._lanes = checker.lanes
        self._watch_torch(calls)

    def _lane(self, stream: Stream) -> Lane:
        lane = self._lanes.of(stream)
        # Our own bookkeeping names the stream that it means, even in a backward pass on the CPU.
        return lane if in_finalizer() else self._checker.lane(lane)

    def entered(self, stream: Stream, label: str) -> None:
        with self._checker:
            self._checker.autograd.selected(self._lanes.of(stream), 1)

    def left(self, stream: Stream) -> None:
        with self._checker:
            self._checker.autograd.selected(self._lanes.of(stream), -1)

    def resized(self, storage: torch.UntypedStorage) -> None:
        self._resized(storage, None)

    def pinned(self, storage: torch.UntypedStorage) -> None:
        with self._checker:
            allocation = self._checker.heap.find(storage)
            if allocation is not None and allocation.role is not Role.HOST:
                self._checker.give_to_accelerator(allocation)
                allocation.role = Role.PINNED

    def _site(self) -> Site:
        return self._lanes.sites.here() or UNKNOWN

    def began(
        self,
        stream: Stream,
        name: str,
        reads: Views,
        writes: Views,
    ) -> None:
        thread = self._lanes.thread
        thread.hidden += 1
        try:
            if thread.hidden == 1:
                with self._checker:
                    self._queue(stream, name, reads, writes)
        except BaseException:
            thread.hidden -= 1
            raise

    def _queue(self, stream: Stream, name: str, reads: Any, writes: Any) -> None:
        checker, place = self._checker, self._lanes.place(stream.device)
        if place is None:
            return
        # Inside a saved-tensor hook, a node has been made whose operator has yet to run.
        checker.autograd.forward(checker.lane(self._lanes.current(place)))
        uses = checker.uses(reads, False) + checker.uses(writes, True)
        step = checker.step(place, name, self._site(), uses, self._lanes.of(stream))
        if step is None or (lane := step.lane) is None:
            return
        # A copy between two devices is torch's, which puts a barrier on each side of it.
        peers = {
            self._lanes.current(use.allocation.place)
            for use in uses
            if not use.allocation.place.is_cpu and use.allocation.place.device != place.device
        }
        for peer in peers:
            lane.follow(peer.now())
            checker.autograd.bridged(lane, peer)
        for use in uses:
            if use.allocation.place.is_cpu and not place.is_cpu:
                checker.give_to_accelerator(use.allocation)
            elif use.allocation.role is Role.RESULT:
                use.allocation.role = Role.DEVICE
            checker.check(use, step)
        for use in uses:
            allocation = use.allocation
            # No device can reach pageable memory, so the call is done with it when it returns.
            if place.is_cpu or not allocation.place.is_cpu or place.backend.is_pinned(use.tensor):
                allocation.note(use.region, use.writes, lane, step)
        for peer in peers:
            peer.follow(lane.now())

    def ended(self, stream: Stream) -> None:
        # The call may have begun before the check did.
        self._lanes.thread.hidden = max(0, self._lanes.thread.hidden - 1)
        with self._checker:  # A copy that autograd tracks has made its nodes by now.
            self._checker.autograd.forward(self._lane(stream))

    def recorded(self, stream: Stream, event: torch.Event) -> None:
        with self._checker:
            lane = self._lane(stream)
            self._lanes.record(self._lanes.key(event), lane)

    def waited(self, stream: Stream, event: torch.Event) -> None:
        with self._checker:
            lane = self._lane(stream)
            self._lanes.wait(self._lanes.key(event), lane)

    def followed(self, stream: Stream, other: Stream) -> None:
        # A wait for memory that is being freed comes before the allocator hears of that.
        with self._lanes.lock if in_finalizer() else self._checker:
            self._lane(stream).follow(self._lane(other).now())

    def reached(self, awaited: Stream | torch.Event) -> None:
        with self._checker:
            if isinstance(awaited, Stream):
                self._lanes.lane_done(self._lane(awaited))
            else:
                self._lanes.event_done(self._lanes.key(awaited))

    def protected(self, stream: Stream, storages: Iterable[torch.UntypedStorage]) -> None:
        with self._checker:
            for storage in storages:
                if (allocation := self._checker.heap.find(storage)) is not None:
                    allocation.guard(self._lane(stream))

    # Torch's own calls

    def _watch_torch(self, calls: CallWatch) -> None:
        autograd = self._checker.autograd
        calls.function(private.checker.run_backward, start=autograd.start, end=autograd.end)
        calls.before["numpy"] = lambda tensor, _: self._read(tensor, "Tensor.numpy")
        calls.before["tolist"] = lambda tensor, _: self._read(tensor, "Tensor.tolist")
        calls.before["cpu"] = self._moving_to_host
        calls.after["query"] = self._queried
        calls.after["resize_"] = self._resized

        def reader(name: str, *, device_too: bool = True) -> Callable[[FrameType], None]:
            return lambda frame: self._read(frame.f_locals["self"], name, device_too=device_too)

        calls.function(torch.Tensor.__repr__, start=reader("print"))
        calls.function(torch.Tensor.__reduce_ex__, start=reader("pickling"))
        # These leave a device's memory on the device.
        calls.function(torch.Tensor.__deepcopy__, start=reader("deepcopy", device_too=False))
        calls.function(torch.Tensor.__dlpack__, start=reader("DLPack", device_too=False))

    def _is_listening(self) -> bool:
        thread = self._lanes.thread
        return (thread.checked or in_backward()) and not thread.hidden

    def _moving_to_host(self, tensor: object, again: object) -> None:
        # On an accelerator it is an operator. On the CPU it does nothing, and stands for that.
        if isinstance(tensor, torch.Tensor) and type(tensor) in PLAIN and tensor.is_cpu:
            self._read(tensor, "Tensor.cpu", host_too=False)

    def _read(
        self, tensor: object, name: str, *, host_too: bool = True, device_too: bool = True
    ) -> None:
        """The host reads a tensor. For device memory, it first waits for the current stream."""
        if not isinstance(tensor, torch.Tensor) or not self._is_listening():
            return
        if not has_own_memory(tensor) and tensor.layout is torch.strided:
            return  # A wrapper of `torch.func`.
        with self._checker:
            self._judge_read(tensor, name, host_too, device_too)

    def _judge_read(
        self, tensor: torch.Tensor, name: str, host_too: bool, device_too: bool
    ) -> None:
        checker = self._checker
        for use in checker.uses([tensor], False):
            on_device = use.allocation.role is Role.DEVICE
            if not (device_too if on_device else host_too):
                continue
            if on_device:
                step = checker.step(use.allocation.place, name, self._site(), [use])
            else:
                step = Step(None, 0, name, self._site())
            if step is not None:
                checker.check(use, step)
                if step.lane is not None:
                    reach(step.lane.now())

    def _queried(self, subject: object, again: Callable[[], Any]) -> None:
        # The interpreter does not say what a C function returned. What was done is still done.
        if not isinstance(subject, torch.Event | torch.Stream):
            return
        if self._lanes.places.get(subject.device) and subject.device.type != "cpu" and again():
            self.reached(as_stream(subject) if isinstance(subject, torch.Stream) else subject)

    def _resized(self, subject: object, again: object) -> None:
        """Offloaders free and allocate memory this way."""
        if not isinstance(subject, torch.UntypedStorage | torch.Tensor) or not self._is_listening():
            return
        checker = self._checker
        with checker:
            if isinstance(subject, torch.Tensor):
                if has_own_memory(subject):
                    checker.uses([subject], False)  # If it has moved, its old memory is dropped.
                return
            storage = subject
            if checker.heap.find(storage) or not storage.nbytes():
                return
            allocation = checker.heap.add(storage)
            step = allocation and checker.step(
                allocation.place, "UntypedStorage.resize_", self._site(), ()
            )
            if allocation and step:
                checker.allocated(allocation, step, filled=False)
