"""The names that `devstreams` exports."""

import devstreams.collectives as collectives
import devstreams.testing as testing
from devstreams._copies.blocks.copy_blocks import copy_blocks, plan_copy_blocks
from devstreams._copies.blocks.indices import IndexLike
from devstreams._copies.copy import CopyPlan, copy, plan_copy
from devstreams._copies.memcpy import memcpy_2d, memcpy_2d_async
from devstreams._copies.nests.prepared import PreparedCopy, prepare_copy
from devstreams._copies.prefetch import Prefetcher, prefetch
from devstreams._copies.transfer import transfer
from devstreams._core.device import DeviceGuard, current_device, device
from devstreams._core.errors import BackendUnavailableError, DevStreamsError, DriverError, RaceError
from devstreams._core.event import Event
from devstreams._core.foreign import SupportsCudaStream
from devstreams._core.lifetime import record_stream
from devstreams._core.memory import empty_pinned, pin, raw_alloc, raw_delete
from devstreams._core.registry import available_backends, get_backend, register_backend
from devstreams._core.selection import current_stream, default_stream, set_stream, stream
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._fork.branch import Branch, fork
from devstreams._fork.stream_list import StreamList, as_stream_list
from devstreams._races import check_races
from devstreams._timeline.chart import Timeline, timeline
from devstreams._timeline.recorder import Span
from devstreams.backends.base import Backend, DeviceLike, PackedStream

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "Branch",
    "CopyPlan",
    "DevStreamsError",
    "DeviceGuard",
    "DeviceLike",
    "DriverError",
    "Event",
    "IndexLike",
    "PackedStream",
    "Prefetcher",
    "PreparedCopy",
    "RaceError",
    "Span",
    "Stream",
    "StreamLike",
    "StreamList",
    "SupportsCudaStream",
    "Timeline",
    "as_stream",
    "as_stream_list",
    "available_backends",
    "check_races",
    "collectives",
    "copy",
    "copy_blocks",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "empty_pinned",
    "fork",
    "get_backend",
    "memcpy_2d",
    "memcpy_2d_async",
    "pin",
    "plan_copy",
    "plan_copy_blocks",
    "prefetch",
    "prepare_copy",
    "raw_alloc",
    "raw_delete",
    "record_stream",
    "register_backend",
    "set_stream",
    "stream",
    "testing",
    "timeline",
    "transfer",
]
