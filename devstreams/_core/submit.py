"""`submit`: the steps around every call that queues work."""

from __future__ import annotations

from collections.abc import Callable

import torch

from devstreams._core import containers, private, replays
from devstreams._core.event import Event
from devstreams._core.lifetime import protect
from devstreams._core.observer import Views, observers
from devstreams._core.selection import order_after_current
from devstreams._core.stream import Stream

# How many of its latest copies a stream that is current keeps for another stream's wait.
_UNWAITED = 2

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
) -> Event | None:
    """Orders `stream`, tells the observers, runs `work`, moves version counters and protects.

    `work` queues something on `stream`, and its arguments have been checked. `ordered` is whether
    the user gave `stream=`. `inline` work, such as an operator of torch's, is always called on this
    thread, moves the counters itself, and may take wrappers. `touched` gives the parts of `reads`
    and `writes` that the work uses, if not all. `with_event` returns an event after the work.
    """
    tensors, done = writes + reads, None
    callers = order_after_current(stream) if ordered else ()
    if observers:
        views = (reads, writes) if touched is None else touched()
        for observer in observers:
            observer.began(stream, name, *views)
    try:
        try:
            if inline:
                tensors = tuple(containers.memory_in(tensors))
                work()
            else:
                private.increment_version(writes)
                stream._run(work, tensors)
        finally:
            for observer in observers:
                observer.ended(stream)
        if with_event:
            done = stream.record_event()
    finally:  # Ctrl-C can come when some of the work has been queued.
        _keep(stream, callers, tensors, done)
    return done


def _keep(
    stream: Stream, callers: tuple[Stream, ...], tensors: Tensors, done: Event | None
) -> None:
    if callers and callers[0] is not stream._shared:
        if replays.will_overwrite(stream, (tensor.untyped_storage() for tensor in tensors)):
            for caller in callers:
                caller.wait_stream(stream)
            protect(callers[0], tensors)
        else:
            protect(stream, tensors, done, until_waited=True)
    elif done is None or not stream.stream_id:
        protect(stream, tensors, done)
    else:
        # Under `with stream:` the tensors may be another stream's, which will wait, or its own.
        protect(stream, tensors, done, until_waited=True)
        if older := [*stream._until_waited][:-_UNWAITED]:
            stream._until_waited.release(older[-1].serial, stream)
