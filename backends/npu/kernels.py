"""Loads and launches the binaries that triton-ascend compiles."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from typing import TYPE_CHECKING

import torch

from devstreams import DeviceGuard, Stream
from devstreams.backends.base import Binary, Grid, KernelLoader, LoadedBinary
from devstreams.backends.npu.api import API, LoadOption, LoadOptions, LoadValue

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

_MAX_PROGRAMS = 65535

# Kernels for every other chip take the address of its cores' FFTS synchronisation registers first.
_CHIPS_WITHOUT_FFTS = ("Ascend910A", "Ascend310B4", "Ascend910_95", "Ascend950")

# The compiler's records of what a launch would have to supply, and that we do not.
_UNSUPPORTED = {
    "lock_num": "locks between blocks",
    "sync_block_lock_layout": "locks between blocks",
    "is_pure_simt": "SIMT mode",
    "force_simt_only": "SIMT mode",
    "enable_auto_blockify": "automatic mapping of programs to cores",
}


def _check_supported(binary: Binary) -> None:
    needs = [need for key, need in _UNSUPPORTED.items() if binary.metadata.get(key)]
    if "simt" in str(binary.metadata.get("parallel_mode")):
        needs.append("SIMT mode")
    # triton-ascend's launcher and torch_npu's disagree on where such a scalar goes.
    if any(struct.calcsize(code) < 4 for code in binary.codes):
        needs.append("a scalar parameter narrower than 32 bits")
    if needs:
        raise ValueError(f"{binary.entry} needs {needs[0]}, which the npu backend cannot launch")


def _symbol_and_core(binary: Binary) -> tuple[str, str]:
    """triton-ascend appends the kind of core to the name, after a space or an underscore."""
    symbol, _, core = binary.entry.partition(" ")
    if core:
        return symbol, core
    core = str(binary.metadata.get("mix_mode", ""))
    return symbol.removesuffix(f"_{core}") if core else symbol, core


class NpuBinary(LoadedBinary):
    max_grid = (_MAX_PROGRAMS, _MAX_PROGRAMS, _MAX_PROGRAMS)
    max_programs = _MAX_PROGRAMS

    def __init__(
        self, backend: NpuBackend, handle: c_void_p, binary: Binary, ffts: tuple[int, ...]
    ) -> None:
        self._backend = backend
        self._handle = handle
        self._ffts = ffts
        self._workspace = max(0, int(binary.metadata.get("workspace_size") or 0))
        # Then the lock and the workspace, the user's values, the grid, and C's final padding.
        self._layout = struct.Struct(f"{len(ffts)}P2P{binary.codes}3i0P")
        self._launch = backend.driver.checked(API.functions["launch"])

    def launch(self, stream: Stream, grid: Grid, values: Sequence[float]) -> None:
        with DeviceGuard(self._backend, stream.device_index):
            self._launch_here(stream, grid, values)

    def _launch_here(self, stream: Stream, grid: Grid, values: Sequence[float]) -> None:
        backend, programs = self._backend, math.prod(grid)
        size = self._workspace * programs
        workspace = backend.allocate(size, stream._native) if size else 0
        try:
            packed = self._layout.pack(*self._ffts, 0, workspace, *values, *grid)
            queue = stream.native_handle
            self._launch(self._handle, programs, queue, None, packed, len(packed), None, 0)
        finally:
            if workspace:
                backend.free(workspace)  # Only later work on this stream can be given it.


class NpuKernelLoader(KernelLoader):
    suffix = ".npubin"

    def __init__(self, backend: NpuBackend) -> None:
        self._backend = backend

    def architectures(self, device: torch.device) -> Sequence[str]:
        return [self._backend.device_name(device.index)]

    def load(self, binary: Binary, device: torch.device) -> LoadedBinary:
        _check_supported(binary)
        symbol, core = _symbol_and_core(binary)
        constants = API.constants
        magic = constants["vector_core" if core == "aiv" else "ai_core"].value
        options = (LoadOption * 2)(
            LoadOption(constants["lazy_load"].value, LoadValue(isLazyLoad=0)),
            LoadOption(constants["magic"].value, LoadValue(magic=magic)),
        )
        loaded = self._make("load_binary", binary.code, len(binary.code), LoadOptions(options, 2))
        function = self._make("get_function", loaded, symbol.encode())
        ffts: tuple[int, ...] = ()
        if not self._backend.device_name(device.index).startswith(_CHIPS_WITHOUT_FFTS):
            ffts = (self._make("sync_address").value or 0,)
        return NpuBinary(self._backend, function, binary, ffts)

    def _make(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._backend.driver.checked(API.functions[name])(*arguments, handle)
        return handle
