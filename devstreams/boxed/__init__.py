"""Operators through the boxed calling convention of torch's stable ABI, with no extension build."""

from typing import TYPE_CHECKING

from devstreams._core.exports import export_on_first_use

if TYPE_CHECKING:
    from devstreams.boxed._api import *  # noqa: F403
else:
    export_on_first_use(globals())
