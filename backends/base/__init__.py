"""The contract between devstreams and a backend.

A backend subclasses `Backend`, and overrides the primitives of `devstreams.Stream` and
`devstreams.Event` where torch's generic calls will not do. It may add a `CopyEngine`, a
`KernelLoader` and a `Tracer`. The other names here are tools for writing those.
"""

from devstreams._core.arguments import flag, integer
from devstreams._core.daemon import Bell, Daemon
from devstreams._core.eager import eager
from devstreams._core.exports import publish
from devstreams._core.finalizers import PerThread, in_finalizer
from devstreams._core.observer import Indexed, Observer, observe
from devstreams._core.pages import LINUX
from devstreams._core.private import PrivateNames, private_or
from devstreams._core.strides import Axis, Layout, addresses
from devstreams.backends.base.backend import Backend, DeviceLike
from devstreams.backends.base.copies import (
    D2D,
    D2H,
    H2D,
    H2H,
    CopyEngine,
    Integers,
    Limits,
    PagedCache,
)
from devstreams.backends.base.driver import Api, Constant, Driver, Prototype
from devstreams.backends.base.elf import check_whole
from devstreams.backends.base.event import EventPrimitives, generic_event_id
from devstreams.backends.base.kernels import Binary, Grid, KernelLoader, LoadedBinary
from devstreams.backends.base.stream import Key, PackedStream, StreamPrimitives
from devstreams.backends.base.tracing import TraceLog, Tracer

__all__ = [
    "D2D",
    "D2H",
    "H2D",
    "H2H",
    "LINUX",
    "Api",
    "Axis",
    "Backend",
    "Bell",
    "Binary",
    "Constant",
    "CopyEngine",
    "Daemon",
    "DeviceLike",
    "Driver",
    "EventPrimitives",
    "Grid",
    "Indexed",
    "Integers",
    "KernelLoader",
    "Key",
    "Layout",
    "Limits",
    "LoadedBinary",
    "Observer",
    "PackedStream",
    "PagedCache",
    "PerThread",
    "PrivateNames",
    "Prototype",
    "StreamPrimitives",
    "TraceLog",
    "Tracer",
    "addresses",
    "check_whole",
    "eager",
    "flag",
    "generic_event_id",
    "in_finalizer",
    "integer",
    "observe",
    "private_or",
]

publish(__name__, {name: globals()[name] for name in __all__})
