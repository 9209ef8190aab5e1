"""What a backend supplies so that compiled kernels run on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devstreams._core.lifetime import protect
from devstreams._core.stream import Stream

Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Binary:
    """One compiled variant of a kernel."""

    code: bytes
    launcher: bytes | None
    entry: str
    codes: str
    """One `struct` character for each of the user's parameters; `P` is a pointer."""
    num_warps: int
    warp_size: int | None
    shared: int
    metadata: Mapping[str, Any]
    """What else the compiler said of the binary. It may be empty."""


class Function(ABC):
    """A binary that is loaded on one device."""

    max_grid: Grid
    max_programs: int

    @abstractmethod
    def launch(self, stream: Stream, grid: Grid, values: Sequence[float]) -> None:
        """Add the hidden arguments and queue the kernel. Several threads may call at once.

        The stream's device is current, the grid is within the limits and not empty, and the values
        fit `Binary.codes`. Ordering and lifetime are the caller's work.
        """

    def launch_holding(
        self, stream: Stream, grid: Grid, values: Sequence[float], tensors: Sequence[torch.Tensor]
    ) -> None:
        """`launch`, and keep the memory of `tensors` valid until the kernel is done."""
        self.launch(stream, grid, values)
        protect(stream, tensors)


#: Memory that describes a launch, and the driver's call on that memory, which returns its status.
Frame = tuple[bytearray, Callable[[], int]]


class FramedFunction(Function):
    """A function whose launch is one `pack` and one driver call, which a hot path may inline.

    The driver's call releases the GIL, so each launch in progress has a frame of its own.
    """

    #: `pack(memory, 0, *grid, block, native_handle, *values)`. It checks the range of integers.
    pack: Callable[..., None]
    block: bytes
    idle_frames: list[Frame]

    @abstractmethod
    def recover(self, frame: Frame) -> None:
        """The frame's call failed: make it again if that can help, or raise."""


class KernelLoader(ABC):
    """Turns a backend's binaries into functions."""

    suffix: str
    launcher_suffix: str | None = None
    assumed_multiple = 16
    """What a binary may assume of its pointers and integers when no record says what it does."""
    assumed_storage: int | None = None
    """Likewise, the most bytes that it may assume a tensor's storage to have."""
    current_queue: Callable[[int], Hashable] | None = None
    """A cheaper `Backend.get_stream(-1)`, if any: it must tell queues and devices apart."""

    @abstractmethod
    def architectures(self, device: torch.device) -> Sequence[str]:
        """The architectures whose binaries run on `device`, best first."""

    @abstractmethod
    def load(self, binary: Binary, device: torch.device) -> Function:
        """Load `binary` on `device`, which is current. `ValueError` if it cannot be launched."""
