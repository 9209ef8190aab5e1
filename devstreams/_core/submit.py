"""`submit`: the steps around every call that queues work."""

from __future__ import annotations

from collections.abc import Callable

import torch

from devstreams._core import containers, private
from devstreams._core.event import Event
from devstreams._core.lifetime import protect
from devstreams._core.observer import Views, observers
from devstreams._core.selection import order_after_current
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
) -> Event | None:
    """Orders `stream`, tells the observers, runs `work`, moves version counters and protects.

    `work` queues something on `stream`, and its arguments have been checked. `ordered` is whether
    the user gave `stream=`. `inline` work, such as an operator of torch's, is always called on this
    thread, moves the counters itself, and may take wrappers. `touched` gives the parts of `reads`
    and `writes` that the work uses, if not all. `with_event` returns an event after the work.
    """
    tensors, done = writes + reads, None
    if ordered:
        order_after_current(stream)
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
        protect(stream, tensors, done)
    return done
