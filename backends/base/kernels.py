"""What a backend supplies so that compiled kernels run on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

#: How many programs a launch has along each of three axes.
Grid: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Binary:
    """One compiled variant of a kernel."""

    code: bytes
    launcher: bytes | None
    entry: str
    #: One `struct` character for each of the user's parameters; `P` is a pointer.
    codes: str
    num_warps: int
    warp_size: int | None
    shared: int
    #: What else the compiler said of the binary. It may be empty.
    metadata: Mapping[str, Any]


class LoadedBinary(ABC):
    """A binary that is ready to launch on one device."""

    max_grid: Grid
    max_programs: int
    #: Where not every grid within those limits will do: raises `ValueError` for one that will not.
    check_grid: Callable[[Grid], object] | None = None

    @abstractmethod
    def launch(self, stream: Any, grid: Grid, values: Sequence[float]) -> None:
        """Adds the hidden arguments and queues the kernel. Several threads may call at once.

        The stream's device may not be the current one. The grid is within the limits and not
        empty, and the values fit `Binary.codes`. Ordering and lifetime are the caller's work.
        Where the host is the device, it is called in the stream's turn, and runs the kernel.
        """


class KernelLoader(ABC):
    """Turns a backend's binaries into `LoadedBinary`s, for `kernels.load`."""

    #: How the names of its binaries end, and of the launchers that go with them, if any do.
    suffix: str
    launcher_suffix: str | None = None
    #: What a binary may assume its pointers and integers to be multiples of, if no record says.
    assumed_multiple = 16
    #: Likewise, the most bytes that it may assume a tensor's storage to have.
    assumed_storage: int | None = None
    #: Whether the JIT's binaries differ in how they are launched, so that one alone is refused.
    needs_metadata = False

    def hidden_parameters(self, metadata: Mapping[str, Any]) -> int:
        """How many of the last parameters in the IR the compiler added, for `launch` to fill in."""
        return 0

    @abstractmethod
    def architectures(self, device: torch.device) -> Sequence[str]:
        """The architectures whose binaries run on `device`, best first."""

    @abstractmethod
    def load(self, binary: Binary, device: torch.device) -> LoadedBinary:
        """Loads `binary` on `device`, which is current. `ValueError` if it cannot be launched."""
