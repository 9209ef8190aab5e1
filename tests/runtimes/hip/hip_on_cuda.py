"""Builds the forwarding library, and runs the ROCm backend on it."""

import ctypes
import subprocess
from pathlib import Path

import pytest
from vendor_headers import HEADERS


def build(library):
    """Needs no GPU: the driver's symbols stay undefined until `load`."""
    flags = [HEADERS[vendor].flags() for vendor in ("cuda", "rocm")]
    if None in flags:
        raise SystemExit("the forwarding library needs the headers in Triton's wheel")
    sources = sorted(Path(__file__).parent.glob("*.c"))
    options = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread"]
    command = ["gcc", *options, *flags[0], *flags[1], *sources, "-ldl", "-o", library]
    subprocess.run(command, check=True)


def load(library):
    """It must come before torch is imported, so that torch's calls on events are seen too."""
    ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


def register(library):
    """Makes the ROCm backend the default, in place of CUDA's."""
    import devstreams as ds
    from devstreams.backends.rocm import RocmBackend

    ds.register_backend(RocmBackend(library))


def take_breach(library):
    """The first of HIP's rules that was broken since the last call, or an empty string."""
    take = ctypes.CDLL(library).take_breach
    take.restype = ctypes.c_char_p
    return take().decode()


class Referee:
    """A pytest plugin that fails a test in which a rule was broken."""

    def __init__(self, library):
        self.library = library

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        finally:
            if breach := take_breach(self.library):
                pytest.fail(f"on HIP: {breach}")
