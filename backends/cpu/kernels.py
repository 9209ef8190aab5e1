"""Runs a kernel's `.so` through the `.launcher.so` that PyTorch's native runtime uses."""

from __future__ import annotations

import ctypes
import functools
import platform
import struct
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch.torch_version import TorchVersion

from devstreams.backends.base import Binary, Grid, KernelLoader, LoadedBinary, check_whole

_RUN = ctypes.CFUNCTYPE(None, c_uint32, c_uint32, c_uint32, c_int, POINTER(c_void_p), c_void_p)
_ALL_THREADS = 0


@functools.cache
def _address(image: bytes, symbol: str) -> int:
    """Where `symbol` is, once `image` is loaded. It stays loaded: queued work may need it."""
    check_whole(image, symbol)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(image)
        try:
            return ctypes.cast(ctypes.CDLL(str(path))[symbol], c_void_p).value or 0
        except (OSError, AttributeError) as error:
            reason = str(error).removeprefix(f"{path}: ")
            raise ValueError(f"{symbol} does not load: {reason}") from None


class CpuKernelLoader(KernelLoader):
    suffix = ".so"
    launcher_suffix = ".launcher.so"
    # A `.so` with no record of Triton's beside it is ordinary code.
    assumed_multiple = 1

    def architectures(self, device: torch.device) -> Sequence[str]:
        return [platform.machine()]

    def load(self, binary: Binary, device: torch.device) -> LoadedBinary:
        if binary.launcher is None:
            raise ValueError(f"{binary.entry} has no {self.launcher_suffix} file")
        threads = binary.metadata.get("num_cpu_threads")
        version = binary.metadata.get("torch_version")
        if threads is None and version is not None and TorchVersion(str(version)) < "2.10":
            raise ValueError(
                f"it was written by torch {version}, whose CPU launchers take no thread count: "
                "export it again with torch 2.10 or later"
            )
        if threads is not None and (type(threads) is not int or not 0 <= threads < 2**31):
            raise ValueError(f"num_cpu_threads must be 0 or a count, not {threads!r}")
        kernel = _address(binary.code, binary.entry)
        run = _RUN(_address(binary.launcher, "run_from_nativert"))
        return CpuBinary(run, kernel, binary.codes, threads or _ALL_THREADS)


class CpuBinary(LoadedBinary):
    max_grid = (2**31 - 1, 2**31 - 1, 2**31 - 1)
    max_programs = 2**63 - 1

    def __init__(self, run: Any, kernel: int, codes: str, threads: int) -> None:
        self._run, self._kernel, self._codes, self._threads = run, kernel, codes, threads

    def launch(self, stream: Any, grid: Grid, values: Sequence[float]) -> None:
        # A tensor's slot is its address; a scalar's slot points to the value.
        scalars = (ctypes.c_uint64 * len(values))()
        slots = (c_void_p * len(values))()
        for index, (code, value) in enumerate(zip(self._codes, values, strict=True)):
            if code == "P":
                slots[index] = int(value)
            else:
                struct.pack_into(f"={code}", scalars, 8 * index, value)
                slots[index] = ctypes.addressof(scalars) + 8 * index
        self._run(*grid, self._threads, slots, self._kernel)
