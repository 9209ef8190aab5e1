"""The names that `devstreams.kernels` exports."""

from devstreams.backends.base import Grid
from devstreams.kernels._compile.export import export
from devstreams.kernels._formats.files import ArchiveError
from devstreams.kernels._launch.kernel import Argument, Kernel, Launch, Sizes, load

__all__ = ["ArchiveError", "Argument", "Grid", "Kernel", "Launch", "Sizes", "export", "load"]
