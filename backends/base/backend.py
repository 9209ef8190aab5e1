"""What a backend supplies. Checks, ordering rules and lifetimes are written once, above it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, cast

import torch

from devstreams._core.arguments import describe, integer
from devstreams._core.errors import DevStreamsError
from devstreams._core.observer import observers
from devstreams._core.pool import StreamPool
from devstreams._core.waiting import check_host_wait

if TYPE_CHECKING:
    from devstreams._core.event import Event
    from devstreams._core.stream import Stream
    from devstreams.backends.base.copies import CopyEngine
    from devstreams.backends.base.kernels import KernelLoader

DeviceLike: TypeAlias = torch.device | str | int | None
# Torch's name for a queue: stream id, device index and device type.
Key: TypeAlias = tuple[int, int, int]


def names_an_index(device: DeviceLike) -> bool:
    """False for `None` and `"cuda"`, which mean whichever device is current."""
    return ":" in str(device) if isinstance(device, str | torch.device) else device is not None


def record_on_stream(tensor: torch.Tensor, stream: Stream) -> None:
    if tensor.is_conj() or tensor.is_neg():
        # Torch would record a resolved copy, write that back, and use it after freeing it.
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)  # `new_empty` would clone.
        tensor = empty.set_(tensor.untyped_storage())
    try:
        tensor.record_stream(stream)
    except RuntimeError:
        # `torch.func.functionalize` refuses the operator, even for a tensor that it did not wrap.
        with torch._C._DisableFuncTorch():
            tensor.record_stream(stream)


class Backend(abc.ABC):
    """One kind of device. `get_backend` returns the only instance.

    The constructor raises `BackendUnavailableError`, with the reason, where it cannot be used.
    A device index is torch's, so the CPU's is -1. The primitives trust their arguments.
    """

    name: ClassVar[str]
    #: Torch's name and number for this kind of device.
    device_type: ClassVar[str]
    device_code: ClassVar[int]
    stream_class: ClassVar[type[Stream]]
    event_class: ClassVar[type[Event]]
    #: Where its `kernels` and `copies` modules are, which are imported on first use.
    package: ClassVar[str]
    #: How many `Stream()`s of one priority can be alive on a device, if that is limited.
    max_streams: int | None = None

    # Attributes and not methods, so that hot paths call torch's C functions directly.
    #: The key of this thread's current stream on a device; -1 means the current device.
    get_stream: Callable[[int], Key]
    #: Makes the stream with this key, and its device, current on this thread.
    select_stream: Callable[[int, int, int], None]
    #: Makes a device current on this thread and returns the one that was.
    exchange_device: Callable[[int], int]
    #: Goes back to the device that `exchange_device` returned.
    restore_device: Callable[[int], object]
    #: `allocate(nbytes, native_handle)` on the current device, and `free(pointer)`.
    allocate: Callable[[int, int], int]
    free: Callable[[int], None]
    #: `Tensor.record_stream`, for a tensor and a stream of this backend.
    record_stream: Callable[[torch.Tensor, Stream], None] = staticmethod(record_on_stream)
    #: Whether a device storage came from torch's allocator. An imported one cannot be resized.
    owns: Callable[[torch.UntypedStorage], bool] = staticmethod(torch.UntypedStorage.resizable)
    is_pinned: Callable[[torch.Tensor], bool] = staticmethod(torch.Tensor.is_pinned)

    def __init__(self, indices: range) -> None:
        self.devices = {
            index: torch.device(self.device_type if index < 0 else f"{self.device_type}:{index}")
            for index in indices
        }
        #: One `Stream` per queue seen so far. None of them owns its queue, and none is ever freed.
        self.streams: dict[Key, Stream] = {}
        self.pool = StreamPool(self)
        self._parts: dict[str, object] = {}

    def __repr__(self) -> str:
        return f"<devstreams backend {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from devstreams._core.registry import get_backend  # The registry imports this module.

        return get_backend, (self.name,)

    def device_count(self) -> int:
        return len(self.devices)

    def priority_range(self, device: DeviceLike = None) -> tuple[int, int]:
        """The least and the greatest priority. A lower number is more urgent."""
        return self.device_priorities(self.index_of(device))

    def synchronize(self, device: DeviceLike = None) -> None:
        """Waits for every stream of a device."""
        index = self.index_of(device)
        # The vendor's wait ignores Ctrl-C, so ours come first, on the streams that we know.
        current, failures = self.current(index), []
        check_host_wait(current, None, current._capturing())
        for stream in {current, self.default(index), *self.pool.created}:
            if stream.device_index == index:
                try:
                    stream.synchronize()
                except DevStreamsError as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]
        self.synchronize_device(index)
        for observer in observers:
            observer.synchronized(self.devices[index])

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
        if number is None:
            return self.get_stream(-1)[1]
        position = integer("a device index", number)
        if not 0 <= position < len(self.devices):
            raise ValueError(
                f"there is no device {position}: the {self.name} backend has devices 0 to "
                f"{len(self.devices) - 1}"
            )
        return position if position in self.devices else -1

    def stream_for(self, key: Key) -> Stream:
        try:
            return self.streams[key]
        except KeyError:
            return self.streams.setdefault(key, self.stream_class._view(self, key))

    def current(self, index: int) -> Stream:
        return self.stream_for(self.get_stream(index))

    def default(self, index: int) -> Stream:
        return self.stream_for((0, index, self.device_code))

    # The primitives. Those of one stream or event are private methods of its class.

    @abc.abstractmethod
    def create_stream(self, index: int, priority: int, **options: Any) -> Key:
        """A queue that no earlier call returned, or `DevStreamsError` at `max_streams`."""

    @abc.abstractmethod
    def import_stream(self, handle: int, index: int) -> Key:
        """The key for a native handle that we have not seen, or `ValueError`."""

    @abc.abstractmethod
    def synchronize_device(self, index: int) -> None:
        """The vendor's wait for a whole device."""

    def is_pool_stream(self, key: Key) -> bool:
        """Whether `key`, which may be any integers, names a stream of torch's own pool."""
        return False

    def is_torch_stream(self, key: Key) -> bool:
        """Whether to trust `key`, which came from one of torch's stream objects."""
        return self.is_pool_stream(key)

    def locate(self, handle: int) -> int | None:
        """The device of another library's live stream, if the driver can tell."""
        return None

    def device_priorities(self, index: int) -> tuple[int, int]:
        return 0, 0

    def creation_priority(self, index: int, requested: int) -> int:
        """The priority that `create_stream` is given. Streams are recycled within one value."""
        least, greatest = self.device_priorities(index)
        return max(greatest, min(least, requested))

    def polling(self) -> contextlib.AbstractContextManager[object]:
        """A block in which this thread's queries cannot break a graph capture elsewhere."""
        return contextlib.nullcontext()

    def collective(
        self, op: str, tensors: Sequence[torch.Tensor], streams: Sequence[Stream]
    ) -> bool:
        """Queues an in-place collective with the vendor's library, or returns False if it cannot.

        `op` is `"broadcast"`, from the first tensor, or the reduction of an all-reduce.
        """
        return False

    def empty_pinned(self, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
        """Host memory for transfers with the current device."""
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def kernel_loader(self) -> KernelLoader:
        """What loads and launches this backend's compiled kernels."""
        return cast("KernelLoader", self._part("kernels", "Loader"))

    def copy_engine(self) -> CopyEngine:
        """This backend's ways to move bytes."""
        engine: CopyEngine = self._part("copies", "Engine")
        return engine

    def _part(self, module: str, name: str) -> Any:
        if module not in self._parts:
            part = getattr(import_module(f"{self.package}.{module}"), name)(self)
            self._parts.setdefault(module, part)
        return self._parts[module]

    def device_name(self, index: int) -> str:
        return str(torch.get_device_module(self.device_type).get_device_name(index))
