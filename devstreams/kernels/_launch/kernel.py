"""`load`, and the `Kernel` that it returns."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MethodType
from typing import Any, Protocol, TypeAlias

import torch
from typing_extensions import Self

from devstreams._core import registry
from devstreams._core.arguments import describe
from devstreams._core.device import DeviceGuard
from devstreams._core.eager import eager
from devstreams._core.stream import StreamLike
from devstreams.backends.base import Binary, DeviceLike, Grid, KernelLoader, LoadedBinary
from devstreams.kernels._compile.compiler import loader_of
from devstreams.kernels._formats import catalogue
from devstreams.kernels._formats.files import open_files
from devstreams.kernels._launch.launcher import Launcher

#: One to three integers.
Sizes: TypeAlias = int | Sequence[int]
Argument: TypeAlias = torch.Tensor | float | None

_binaries: dict[object, LoadedBinary] = {}


class Launch(Protocol):
    """What `kernel[grid]` gives: call it with the arguments, and it returns the outputs."""

    def __call__(self, *args: Argument, stream: StreamLike | None = None) -> list[torch.Tensor]: ...


def _no_stored_grid(arguments: dict[str, Any]) -> Sizes:
    raise ValueError("it has no stored grid: launch it as kernel[grid](...)")


class Kernel:
    """A compiled kernel on one device. `load` makes one.

    It has the attributes `name`, `device`, `signature`, `outputs`, `constants` and `grid`.

    `kernel[grid](*args, stream=None)` launches it and returns its outputs; `kernel(*args)` uses the
    stored grid. With `stream=`, it runs there after the work queued on the current stream. The
    tensors stay valid until it is done, whatever the caller drops.
    """

    # `__call__` is a slot, so that a launch with the stored grid passes through no Python method.
    __slots__ = ("__call__", "__dict__", "__weakref__")

    __call__: Launch
    # Otherwise `__getitem__` would make it an endless sequence.
    __iter__ = None

    def __init__(self, launcher: Launcher) -> None:
        description = launcher.description
        self.name: str = description.name
        self.device: torch.device = launcher.device
        #: Triton's type for each argument of a launch, in order.
        self.signature: Mapping[str, str] = {each.name: each.type for each in launcher.parameters}
        self.outputs: tuple[str, ...] = tuple(description.outputs)
        self.constants: Mapping[str, Any] = dict(description.constants)
        self.grid: Grid | None = description.grid
        self._launch = launcher.launch
        self.__call__ = self[self.grid or _no_stored_grid]

    @eager
    def __getitem__(self, grid: Sizes | Callable[[dict[str, Any]], Sizes]) -> Launch:
        """`grid` is one to three sizes, or a function of a dict of the arguments and constants."""
        if grid is None:
            raise TypeError("a grid is one to three integers, not None")
        # The cheapest way to bind a first argument.
        return MethodType(self._launch, grid)

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}: {type_}" for name, type_ in self.signature.items())
        return f"<Kernel {self.name}({parameters}) on {self.device}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self


@eager
def load(
    path: str | os.PathLike[str], name: str | None = None, device: DeviceLike = None
) -> Kernel:
    """The kernel `name`, or the only one, ready to launch on `device`.

    `path` is an archive from `export`, a `.pt2` archive that holds its binaries, or a folder of
    Triton's cache. It is executable code: load only what you trust. Raises `ArchiveError` if it is
    damaged or holds nothing that can be launched on the device.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {describe(name)}")
    backend, index = registry.resolve(device)
    device, loader = backend.devices[index], loader_of(backend)
    with open_files(Path(path)) as files, DeviceGuard(backend, index):
        description = catalogue.describe(files, name, backend.name, loader)
        variants = [
            (variant, _loaded(loader, catalogue.read_binary(files, description, variant), device))
            for variant in catalogue.variants_for(
                description, backend.name, loader.architectures(device)
            )
        ]
        return Kernel(Launcher(description, variants, backend, index))


def _loaded(loader: KernelLoader, binary: Binary, device: torch.device) -> LoadedBinary:
    """A graph may outlive its kernel, so a binary is never unloaded, and is loaded only once."""
    rest = dataclasses.replace(binary, code=b"", launcher=None)
    key = loader, device, binary.code, binary.launcher, repr(rest)
    return _binaries.get(key) or _binaries.setdefault(key, loader.load(binary, device))
