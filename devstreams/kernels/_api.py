"""The names that `devstreams.kernels` exports."""

from devstreams.kernels._compile.export import export
from devstreams.kernels._formats.files import ArchiveError
from devstreams.kernels._launch.kernel import Kernel, load

__all__ = ["ArchiveError", "Kernel", "export", "load"]
