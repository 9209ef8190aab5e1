"""A backend that gives host tensors to the real GPU loader, over a driver that only records."""

import ctypes
import re
import struct
from types import SimpleNamespace

from devstreams.backends.base import Driver
from devstreams.backends.cpu import CpuBackend
from devstreams.backends.cuda import kernels as cuda
from devstreams.backends.gpu.kernels import GpuKernelLoader
from devstreams.backends.rocm import kernels as rocm


class _Launch(ctypes.Structure):
    _fields_ = (
        ("image", ctypes.c_void_p),
        ("sizes", ctypes.c_uint32 * 7),
        ("shared_limit", ctypes.c_uint32),
        ("length", ctypes.c_uint64),
        ("parameters", ctypes.c_ubyte * 4096),
    )


class RecordingGpu(CpuBackend):
    def __init__(self, library, target):
        super().__init__()
        self.name, _, architecture = target.partition(":")
        dialect = {"cuda": cuda, "rocm": rocm}[self.name].DIALECT
        self.driver = Driver(str(library), lambda driver, status: "refused")
        self.last = _Launch.in_dll(ctypes.CDLL(str(library)), "last")
        self.activate = lambda: None
        properties = SimpleNamespace(gcnArchName=f"{architecture}:sramecc+:xnack-")
        if self.name == "cuda":
            properties.major, properties.minor = divmod(int(architecture), 10)
        self.kernel_loader = loader = GpuKernelLoader(self, dialect)
        loader.architectures = lambda device: dialect.architectures(properties)

    def launched(self, files):
        """The name among `files` of the binary that was launched last."""
        image = self.last.image
        [name] = [
            name
            for name, code in files.items()
            if isinstance(code, bytes)
            and ctypes.string_at(image, 64) == code[:64]
            and ctypes.string_at(image, len(code)) == code
        ]
        return name

    def parameters(self, binary):
        """The last launch's bytes for each parameter, cut up as `binary` declares them."""
        layout = declared_layout(binary)
        assert self.last.length == sum(layout[-1])
        return [bytes(self.last.parameters[offset : offset + size]) for offset, size in layout]


def declared_layout(binary):
    """The offset and size of each parameter, from a binary's own metadata."""
    # A code object's MessagePack note. The runtime fills in the kinds that start with "hidden".
    pattern = rb"\xa7\.offset\xcc?(.)\xa5\.size(.)\xab\.value_kind.(?:by_value|global_buffer)"
    if found := re.findall(pattern, binary, re.DOTALL):
        return [(offset[0], size[0]) for offset, size in found]
    # A cubin's EIATTR_KPARAM_INFO records.
    records = re.findall(rb"\x04\x17\x0c\x00\0{4}(.{8})", binary, re.DOTALL)
    fields = sorted(struct.unpack("<HHI", record) for record in records)
    return [(offset, flags >> 18) for _, offset, flags in fields]
