"""Keeps a copy between two devices off the current stream of the one that `stream=` is not on.

Torch runs such a copy on the source's current stream, and has each device's current stream wait
for the other's. So for the copy a side stream, the *partner*, is current on the other device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from devstreams._core.errors import DevStreamsError
from devstreams._core.event import Event
from devstreams._core.selection import order_after_current
from devstreams._core.stream import Stream
from devstreams._core.submit import Tensors, submit

# By the owner's lease, or by its backend if it has none, and then by device and priority. A stream
# keeps its partners, since the allocator caches a copy's buffers for the stream that made them.
_partners: weakref.WeakKeyDictionary[object, dict[tuple[int, int], Stream | None]]
_partners = weakref.WeakKeyDictionary()


def _partner_of(stream: Stream, index: int) -> Stream | None:
    """None if the backend had no stream to spare."""
    backend, key = stream._backend, (index, stream.priority)
    known = _partners.setdefault(stream._find_lease() or backend, {})
    if key not in known:
        try:
            known[key] = backend.stream_class(*key)
        except DevStreamsError:
            known[key] = None
    return known[key]


def submit_with_partner(
    stream: Stream,
    name: str,
    work: Callable[[], object],
    reads: Tensors,
    writes: Tensors,
    **options: Any,
) -> Event:
    """`submit` for a copy between two devices. It follows the current streams of both."""
    [index] = {tensor.device.index for tensor in reads + writes} - {stream.device_index}
    current = stream._backend.current(index)
    partner = _partner_of(stream, index) or current
    order_after_current(stream)
    if current._capturing() or not stream._capturing():  # A graph cannot wait for older work.
        stream.wait_stream(current)
    partner.wait_stream(stream)

    def work_and_join() -> None:
        try:
            work()
        finally:
            stream.wait_stream(partner)  # The last step may have run on either device.

    with partner:
        done = submit(stream, name, work_and_join, reads, writes, **options)
    assert done is not None
    done._peer = index
    return done
