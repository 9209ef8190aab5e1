"""The CPU backend: each stream is a queue with a worker thread."""

from devstreams.backends.cpu.backend import CpuBackend
from devstreams.backends.cpu.stream import CpuEvent, CpuStream

__all__ = ["CpuBackend", "CpuEvent", "CpuStream"]
