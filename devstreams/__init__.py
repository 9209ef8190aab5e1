"""One `Stream` for CUDA, ROCm, Ascend NPU and the CPU."""

from typing import TYPE_CHECKING

from devstreams import backends as backends
from devstreams import boxed as boxed
from devstreams import kernels as kernels
from devstreams._core.exports import export_on_first_use

__version__ = "0.1.0"

if TYPE_CHECKING:
    from devstreams._api import *  # noqa: F403
else:
    # pytest imports this package for its plugin, in projects that never use torch.
    export_on_first_use(globals())
