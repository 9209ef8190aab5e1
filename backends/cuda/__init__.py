"""NVIDIA GPUs. The `Gpu` classes hold the code that ROCm shares."""

from devstreams.backends.gpu.backend import CudaBackend
from devstreams.backends.gpu.stream import CudaStream

__all__ = ["CudaBackend", "CudaStream"]
