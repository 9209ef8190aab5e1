"""Loads and launches the binaries that triton-ascend compiles."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

import torch

from devstreams import DeviceGuard, Stream
from devstreams.backends.base import Binary, Grid, KernelLoader, LoadedBinary
from devstreams.backends.npu import grids, vendor
from devstreams.backends.npu.api import API, LoadOption, LoadOptions, LoadValue

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

# Kernels for every other chip take the address of its cores' FFTS synchronisation registers first.
_WITHOUT_FFTS = re.compile(r"Ascend(910A|310B4|(910_9[56]|9[56]0).*)")

# The compiler's records of what a launch would have to supply, and that we do not.
_UNSUPPORTED = {
    "lock_num": "locks between blocks",
    "sync_block_lock_layout": "locks between blocks",
    "is_pure_simt": "SIMT mode",
    "force_simt_only": "SIMT mode",
    "has_unordered_sync_block_lock": "locks between blocks",
    "block_batching": "a proof of each launch's addresses, for block batching",
}


def _check_supported(binary: Binary) -> None:
    needs = [need for key, need in _UNSUPPORTED.items() if binary.metadata.get(key)]
    if "simt" in str(binary.metadata.get("parallel_mode")):
        needs.append("SIMT mode")
    # Releases without this record choose the loop by a variable of the environment instead.
    if "auto_blockify_enabled" not in binary.metadata and (
        binary.metadata.get("enable_auto_blockify")
        or binary.metadata.get("auto_blockify_size") not in (None, 1)
    ):
        needs.append("automatic mapping of programs to cores by an old compiler")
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
    def __init__(
        self,
        backend: NpuBackend,
        handle: c_void_p,
        binary: Binary,
        ffts: tuple[int, ...],
        rule: grids.GridRule,
    ) -> None:
        self.max_programs = most = grids.MAX_BLOCKS if rule.is_plain else grids.MAX_PROGRAMS
        self.max_grid = most, most, most
        self.check_grid = None if rule.is_plain else rule.apply
        self._rule = rule
        self._backend = backend
        self._handle = handle
        self._ffts = ffts
        self._workspace = max(0, int(binary.metadata.get("workspace_size") or 0))
        # Then the lock and the workspace, the user's values, the user's grid if it is changed, the
        # binary's grid, and where the binary may print to.
        self._layout = struct.Struct(f"{len(ffts)}P2P{binary.codes}{rule.extents}I3iP")
        self._launch = backend.driver.checked(API.functions["launch"])

    def launch(self, stream: Stream, grid: Grid, values: Sequence[float]) -> None:
        with DeviceGuard(self._backend, stream.device_index):
            self._launch_here(stream, grid, values)

    def _launch_here(self, stream: Stream, grid: Grid, values: Sequence[float]) -> None:
        backend, extents = self._backend, grid[: self._rule.extents]
        sizes, blocks = self._rule.apply(grid)
        size = self._workspace * math.prod(sizes)
        workspace = backend.allocate(size, stream._native) if size else 0
        try:
            packed = self._layout.pack(*self._ffts, 0, workspace, *values, *extents, *sizes, 0)
            queue = stream.native_handle
            self._launch(self._handle, blocks, queue, None, packed, len(packed), None, 0)
        finally:
            if workspace:
                backend.free(workspace)  # Only later work on this stream can be given it.


class NpuKernelLoader(KernelLoader):
    suffix = ".npubin"
    needs_metadata = True

    def __init__(self, backend: NpuBackend) -> None:
        self._backend = backend

    def architectures(self, device: torch.device) -> Sequence[str]:
        return [self._backend.device_name(device.index)]

    def hidden_parameters(self, metadata: Mapping[str, Any]) -> int:
        return grids.extent_count(metadata)

    def load(self, binary: Binary, device: torch.device) -> LoadedBinary:
        _check_supported(binary)
        symbol, core = _symbol_and_core(binary)
        chip = vendor.npu.get_device_properties(device.index)
        present = chip.cube_core_num, chip.vector_core_num
        cores = grids.core_count(binary.metadata, present, vector=core == "aiv")
        rule = grids.GridRule(binary.metadata, cores)
        constants = API.constants
        magic = constants["vector_core" if core == "aiv" else "ai_core"].value
        options = (LoadOption * 2)(
            LoadOption(constants["lazy_load"].value, LoadValue(isLazyLoad=0)),
            LoadOption(constants["magic"].value, LoadValue(magic=magic)),
        )
        loaded = self._make("load_binary", binary.code, len(binary.code), LoadOptions(options, 2))
        function = self._make("get_function", loaded, symbol.encode())
        ffts: tuple[int, ...] = ()
        if not _WITHOUT_FFTS.fullmatch(self._backend.device_name(device.index)):
            ffts = (self._make("sync_address").value or 0,)
        return NpuBinary(self._backend, function, binary, ffts, rule)

    def _make(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._backend.driver.checked(API.functions[name])(*arguments, handle)
        return handle
