"""`submit`: the steps around every copy, launch, stall and vendor's collective that we queue."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from devstreams._core import containers, private, replays
from devstreams._core.containers import Memory
from devstreams._core.event import Event
from devstreams._core.lifetime import UNWAITED, protect
from devstreams._core.observer import Views, observers
from devstreams._core.profiler import in_row, is_profiling
from devstreams._core.selection import order_after_current
from devstreams._core.standing import Standing
from devstreams._core.stream import Stream

Tensors = tuple[torch.Tensor, ...]


def submit(
    stream: Stream,
    name: str,
    work: Callable[[], object],
    reads: Tensors = (),
    writes: Tensors = (),
    *,
    ordered: bool = False,
    with_event: bool = False,
    inline: bool = False,
    touched: Callable[[], tuple[Views, Views]] | None = None,
    memory: Memory | None = None,
    standing: Standing | None = None,
) -> Event | None:
    """Orders `stream`, tells the observers, moves version counters, runs `work` and protects.

    `work` queues something on `stream`, and its arguments have been checked. `ordered` is whether
    the user gave `stream=`. `inline` work, such as an operator of torch's, is always called on this
    thread, moves the counters itself, and may take wrappers. `touched` gives the parts of `reads`
    and `writes` that the work uses, if not all. `with_event` returns an event after the work.
    `memory` is what to protect, if the caller has listed it, and `standing` has it from earlier.
    """
    done = None
    if memory is None and inline:
        memory = containers.memory_in(writes + reads)
    elif memory is None:
        memory = {tensor.untyped_storage(): tensor for tensor in writes + reads}
    callers = order_after_current(stream) if ordered else ()
    if observers:
        _begin(stream, name, *((reads, writes) if touched is None else touched()))
    try:
        try:
            if not inline:
                private.increment_version(writes)
            if is_profiling():
                in_row(name, *(work,) if inline else (stream._run, work, memory))
            elif inline:
                work()
            else:
                stream._run(work, memory)
        finally:
            for observer in observers:
                observer.ended(stream)
        if with_event:
            done = stream.record_event()
    finally:  # Ctrl-C can come when some of the work has been queued.
        if standing is not None:
            standing.renew(done or stream._mark())
        elif callers and callers[0] is not stream._shared:
            _protect_for(callers, stream, memory, done)
        elif done is not None and stream.stream_id:
            _protect_for_a_waiter(stream, memory, done)
        else:
            protect(stream, memory, done)
    return done


def _begin(stream: Stream, name: str, reads: Views, writes: Views) -> None:
    """An observer that finds a race raises, and the work is then over for those before it."""
    with contextlib.ExitStack() as told:
        for observer in observers:
            observer.began(stream, name, reads, writes)
            told.callback(observer.ended, stream)
        told.pop_all()


def _protect_for(
    callers: tuple[Stream, ...], stream: Stream, memory: Memory, done: Event | None
) -> None:
    if replays.will_overwrite(stream, memory):
        for caller in callers:
            caller.wait_stream(stream)
        protect(callers[0], memory)
    else:
        protect(stream, memory, done, until_waited=True)


def _protect_for_a_waiter(stream: Stream, memory: Memory, done: Event) -> None:
    """Under `with stream:` the memory may be another stream's, which will wait, or its own."""
    protect(stream, memory, done, until_waited=True)
    if older := [*stream._until_waited][:-UNWAITED]:
        stream._until_waited.release(older[-1].serial, stream)
