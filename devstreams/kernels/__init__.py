"""Precompiled Triton kernels: export them anywhere, and launch them with no compiler."""

from typing import TYPE_CHECKING

from devstreams._core.exports import export_on_first_use

if TYPE_CHECKING:
    from devstreams.kernels._api import *  # noqa: F403
else:
    export_on_first_use(globals())
