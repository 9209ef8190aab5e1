"""`Backend`: one kind of device. Checks, ordering and lifetimes are written once, above it."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Generic, TypeAlias, cast

import torch
from typing_extensions import TypeVar

from devstreams._core.arguments import describe, integer
from devstreams._core.errors import BackendUnavailableError, DevStreamsError
from devstreams._core.waiting import refuse_in_capture
from devstreams.backends.base.copies import CopyEngine
from devstreams.backends.base.event import generic_event_id
from devstreams.backends.base.kernels import KernelLoader
from devstreams.backends.base.stream import Key, PackedStream, StreamPrimitives
from devstreams.backends.base.tracing import Tracer

#: A `torch.device`, a string such as `"cuda:1"`, an index, or None or -1 for the current device.
DeviceLike: TypeAlias = torch.device | str | int | None

S = TypeVar("S", bound=StreamPrimitives, default=Any)

# A multiple of the size of every pool of torch's, so this many draws see all and end as they began.
_FULL_TURNS = 256


class Backend(Generic[S]):
    """One kind of device. `get_backend` returns the only instance.

    Users need `name`, `device_count`, `priority_range` and `synchronize`. The rest is for those
    who write a backend. Its defaults are torch's generic calls, which serve the accelerator that
    torch was built or extended for, so a subclass need only set the four names below.

    The constructor raises `BackendUnavailableError`, with the reason, where it cannot be used.
    An `index` is torch's device index, so the CPU's is -1. The primitives trust their arguments.
    """

    #: What `get_backend` and `--ds-backend` call it.
    name: ClassVar[str]
    #: Torch's name for this kind of device.
    device_type: ClassVar[str]
    #: Subclasses of `devstreams.Stream` and of `devstreams.Event`, or the latter itself.
    stream_class: type[S]
    event_class: Any
    #: Whether the host is the device: its memory is the host's, and host threads do its work.
    is_host: ClassVar[bool] = False
    #: Whether a query or a record can block while a stream's launch queue is full. A wait with a
    #: timeout then leaves those calls to another thread.
    calls_can_block: ClassVar[bool] = False
    #: The module that replays functions compiled with `mode="reduce-overhead"`, if there is one.
    graph_trees: ClassVar[str | None] = None
    #: Whether `register` is worth trying.
    can_register = False
    #: Set in the child of a process that had the device, where nothing may call the driver.
    is_lost = False

    def __init__(self) -> None:
        self.devices = {
            index: torch.device(self.device_type if index < 0 else f"{self.device_type}:{index}")
            for index in self.find_devices()
        }
        #: One stream for each queue seen so far. None of them owns its queue, or is ever freed.
        self.streams: dict[Key, S] = {}
        self.copy_engine = CopyEngine()
        self.kernel_loader: KernelLoader | None = None
        self.tracer = Tracer()
        #: Torch's setting for calls that block the host: 0 allows, 1 warns and 2 raises.
        self.sync_debug_mode: Callable[[], int] = getattr(self.module, "get_sync_debug_mode", int)
        self._default_keys: dict[int, Key] = {}
        self._torch_pools: dict[tuple[Any, ...], list[Key]] = {}
        self._unclaimed: dict[tuple[Any, ...], list[Key]] = {}
        self._raw: dict[int, torch.Tensor] = {}

    @classmethod
    def is_present(cls) -> bool:
        """Whether it is known to be usable without starting its driver, which `os.fork` loses.

        If not, `available_backends` tries the constructor.
        """
        return False

    def __repr__(self) -> str:
        return f"<devstreams backend {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name("devstreams:get_backend"), (self.name,)

    # For users

    def device_count(self) -> int:
        """How many devices of this kind there are. The CPU counts as one."""
        return len(self.devices)

    def priority_range(self, device: DeviceLike = None) -> tuple[int, int]:
        """The least and the greatest priority of a stream. A lower number is more urgent."""
        return self.device_priorities(self.index_of(device))

    def synchronize(self, device: DeviceLike = None) -> None:
        """Waits for every stream of `device`, by default the current one. Ctrl-C ends the wait."""
        index, failures = self.index_of(device), []
        self.current(index).synchronize()  # Torch's tools see this one.
        # The vendor's wait ignores Ctrl-C, so ours come first.
        for stream in list(self.streams.values()):
            if stream.device_index == index and stream._lender is None:
                try:
                    refuse_in_capture(stream, stream._capturing())
                    cast("Any", stream)._finish()
                except DevStreamsError as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]
        self.synchronize_device(index)

    # Lookups

    def index_of(self, device: object) -> int:
        """The index of one of this backend's devices, given in any form that a user may write."""
        number: object = device
        if isinstance(device, str | torch.device):
            kind, colon, digits = str(device).partition(":")
            if kind not in (self.name, self.device_type):
                raise ValueError(f"{str(device)!r} is not a device of the {self.name} backend")
            if colon and not (digits.isascii() and digits.isdigit()):
                raise ValueError(f"{device!r} is not a device: write it like '{kind}:0'")
            number = int(digits) if colon else None
        elif device is not None and not hasattr(device, "__index__"):
            raise TypeError(
                f"a device is a torch.device, a string, an index or None, not {describe(device)}"
            )
        position = -1 if number is None else integer("a device index", number)
        if position == -1:  # As in torch.
            return self.get_device()
        if not 0 <= position < len(self.devices):
            raise ValueError(
                f"there is no device {position}: the {self.name} backend has devices 0 to "
                f"{len(self.devices) - 1}"
            )
        return position if position in self.devices else -1

    def stream_for(self, key: Key) -> S:
        """The stream in `streams` for a valid key."""
        try:
            return self.streams[key]
        except KeyError:
            return self.streams.setdefault((*key,), self.stream_class._view(self, key))

    def current(self, index: int) -> S:
        """This thread's current stream on a device, or for -1 on the current device."""
        key = self.get_stream(index)
        return self.streams.get(key) or self.stream_for(key)

    def default(self, index: int) -> S:
        """The stream that every thread starts with on a device."""
        return self.stream_for(self.default_key(index))

    # Devices

    @functools.cached_property
    def module(self) -> Any:
        """Torch's module for this kind of device, such as `torch.xpu`."""
        return torch.get_device_module(self.device_type)

    @functools.cached_property
    def device_code(self) -> int:
        """Torch's number for this kind of device."""
        return PackedStream(*self.get_stream(-1)).device_type

    def find_devices(self) -> range:
        """The indices of the devices, or `BackendUnavailableError`."""
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or found.type != self.device_type:
            raise BackendUnavailableError(f"torch finds no {self.device_type} device")
        torch.accelerator.current_device_index()  # It raises in the child of a process that had it.
        return range(torch.accelerator.device_count())

    def device_name(self, index: int) -> str:
        """The model of a device."""
        return str(self.module.get_device_name(index))

    def get_device(self) -> int:
        """The index of this thread's current device."""
        return torch.accelerator.current_device_index()

    def has_opened_device(self, index: int | None = None) -> bool:
        """Whether the process has used a device, by default this thread's, for any work."""
        return True

    def exchange_device(self, index: int) -> int:
        """Makes a device current on this thread, and returns the one that was."""
        previous = self.get_device()
        torch.accelerator.set_device_index(index)
        return previous

    def restore_device(self, index: int) -> object:
        """Goes back to the device that `exchange_device` returned."""
        return self.exchange_device(index)

    def synchronize_device(self, index: int) -> None:
        """The vendor's wait for a whole device."""
        torch.accelerator.synchronize(index)

    # Streams

    def get_stream(self, index: int) -> Key:
        """The key of this thread's current stream on a device, or for -1 on the current device."""
        if index >= 0:
            self.default_key(index)  # A device may have no stream until a thread has used it.
        stream = torch.accelerator.current_stream(None if index < 0 else index)
        return stream.stream_id, stream.device_index, stream.device_type

    def select_stream(self, *key: int) -> None:
        """Makes the stream with this key, and its device, current on this thread."""
        torch.accelerator.set_stream(torch.Stream(**PackedStream(*key)._asdict()))

    @contextlib.contextmanager
    def selected(self, key: Key) -> Iterator[None]:
        """Makes a stream current for a call into torch. Unlike `with stream:`, nobody is told."""
        index = PackedStream(*key).device_index
        device = self.exchange_device(index)
        previous = self.get_stream(index)
        try:
            self.select_stream(*key)
            yield
        finally:
            self.select_stream(*previous)
            self.restore_device(device)

    def default_key(self, index: int) -> Key:
        """The key of a device's default stream. Torch has no call for it, so a new thread asks."""
        if index not in self._default_keys:
            with ThreadPoolExecutor(1, "devstreams-default") as thread:
                thread.submit(self.exchange_device, index).result()
                self._default_keys[index] = thread.submit(self.get_stream, -1).result()
        return self._default_keys[index]

    def device_priorities(self, index: int) -> tuple[int, int]:
        """The least and the greatest priority on a device."""
        return 0, 0

    def creation_priority(self, index: int, requested: int) -> int:
        """The priority that `create_stream` is given. Streams are recycled within one value."""
        least, greatest = self.device_priorities(index)
        return max(greatest, min(least, requested))

    def draw_stream(self, index: int, priority: int, **options: Any) -> torch.Stream:
        """The next stream of one of torch's pools, which wrap around."""
        return torch.Stream(self.devices[index], priority=priority)

    def pool_keys(self, index: int, priority: int, **options: Any) -> list[Key]:
        """The streams of one of torch's pools, found by drawing them."""
        pool = index, priority, *options.items()
        if pool not in self._torch_pools:
            ids = {
                self.draw_stream(index, priority, **options).stream_id for _ in range(_FULL_TURNS)
            }
            keys = [(stream_id, index, self.device_code) for stream_id in sorted(ids)]
            self._torch_pools[pool] = [key for key in keys if key != self.default_key(index)]
        return self._torch_pools[pool]

    @property
    def max_streams(self) -> int | None:
        """How many `Stream()`s of one priority can be alive on a device. The suite asks it."""
        return len(self.pool_keys(self.get_device(), 0))

    def create_stream(self, index: int, priority: int, **options: Any) -> Key:
        """A queue that no earlier call returned, or `DevStreamsError` at the limit."""
        keys = self.pool_keys(index, priority, **options)
        try:
            # From the end, because torch gives its other users the first.
            return self._unclaimed.setdefault((index, priority, *options.items()), [*keys]).pop()
        except IndexError:
            raise DevStreamsError(
                f"the {self.name} backend has at most {len(keys)} streams of this kind per device, "
                f"and all those of {self.devices[index]} are alive or current: drop or reuse one"
            ) from None

    def import_stream(self, handle: int, index: int) -> Key:
        """The key for a native handle that is not in `streams`, or `ValueError`."""
        for key in self.own_keys(index):
            if self.stream_for(key)._native == handle:
                return key
        raise ValueError(
            f"handle {handle:#x} is not one of torch's own streams on {self.devices[index]}, and "
            f"the {self.name} backend cannot borrow any other: give the other library a "
            "native_handle instead"
        )

    def own_keys(self, index: int) -> Iterator[Key]:
        """The default stream of a device, and those of torch's pools."""
        yield self.default_key(index)
        least, greatest = (self.creation_priority(index, end) for end in (1 << 30, -1 << 30))
        for priority in range(least, greatest - 1, -1):
            yield from self.pool_keys(index, priority)

    def is_pool_stream(self, key: PackedStream) -> bool:
        """Whether `key`, whose id may be any integer, names a stream of torch's own pools."""
        return key in self.own_keys(key.device_index)

    def is_torch_stream(self, key: PackedStream) -> bool:
        """Whether to trust `key`, which came from one of torch's stream objects."""
        return self.is_pool_stream(key)

    def locate(self, handle: int) -> int | None:
        """The device of another library's live stream, if the driver can tell."""
        return None

    def polling(self) -> contextlib.AbstractContextManager[object]:
        """A context in which this thread's queries cannot break a graph capture elsewhere."""
        return contextlib.nullcontext()

    def collective(
        self, op: str, tensors: Sequence[torch.Tensor], streams: Sequence[Any]
    ) -> Callable[[], object] | None:
        """A call that queues an in-place collective with the vendor's library, if that can do it.

        `op` is `"broadcast"`, from the first tensor, or the reduction of an all-reduce.
        """
        return None

    # Events

    def new_event(
        self, index: int, *, enable_timing: bool, blocking: bool, interprocess: bool, external: bool
    ) -> Any:
        """An event of torch's with these options, or `DevStreamsError` for one that it cannot have.

        With either of the last two, it must be ready to be waited for before any record.
        """
        if interprocess or external:
            option = "interprocess" if interprocess else "external"
            raise DevStreamsError(f"the {self.name} backend has no {option} events")
        return torch.Event(self.devices[index], enable_timing=enable_timing)

    def open_event(self, index: int, handle: bytes) -> Any:
        """Torch's event for another process's `ipc_handle()`, or `ValueError` for a bad handle."""
        raise DevStreamsError(f"the {self.name} backend has no interprocess events")

    def event_handle(self, event: Any) -> int:
        """The driver's handle behind a twin, or behind one of our events that has none."""
        return generic_event_id(event)

    # Memory

    def allocate(self, nbytes: int, handle: int) -> int:
        """The address of new memory on the current device, for the stream with this handle."""
        index = self.get_device()
        with self.selected(self.import_stream(handle, index)):
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.devices[index])
        self._raw[memory.data_ptr()] = memory
        return memory.data_ptr()

    def free(self, address: int) -> None:
        """Frees what `allocate` returned. Work already queued on its stream may still use it."""
        del self._raw[address]

    def memory_limit(self, index: int) -> float:
        """How many bytes torch's allocator may take on a device."""
        total: int = self.module.get_device_properties(index).total_memory
        fraction = getattr(self.module, "get_per_process_memory_fraction", None)
        return total if fraction is None else total * float(fraction(index))

    def owns(self, storage: torch.UntypedStorage) -> bool:
        """Whether a device storage is the allocator's. An imported one cannot be resized."""
        return storage.resizable()

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        """`Tensor.record_stream`, for a tensor that `owns` accepts, on the stream's own device."""
        tensor.record_stream(stream)

    def empty_pinned(self, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
        """Host memory for transfers with the current device."""
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether a host tensor's storage is memory that the device reaches by itself."""
        return tensor.is_pinned()

    def register(self, address: int, nbytes: int) -> bool:
        """Pins host memory for every device. False leaves it pageable, which is only slower."""
        return False

    def unregister(self, address: int) -> None:
        """Undoes `register`, once no work uses the memory."""

    def note_pinned(self, storage: torch.UntypedStorage) -> None:
        """`pin` was given this storage. It is for a backend that has nothing to register."""
