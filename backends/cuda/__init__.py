"""NVIDIA GPUs."""

from devstreams.backends.cuda.backend import CudaBackend, CudaStream

__all__ = ["CudaBackend", "CudaStream"]
