"""Functions compiled with `mode="reduce-overhead"`, whose graphs are replayed in one shared pool.

Two replays must not overlap, and the next one overwrites the last one's results without asking the
allocator. So work that involves them gives up its overlap.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from devstreams._core import private
from devstreams._core.stream import Stream


def in_use(stream: Stream) -> bool:
    """Whether this thread has such graphs on the stream's device."""
    return stream._backend.graph_trees in sys.modules and _pool(stream) is not None


def will_overwrite(stream: Stream, storages: Iterable[torch.UntypedStorage]) -> bool:
    """Whether any of `storages` holds a result of a replay."""
    if stream._backend.graph_trees not in sys.modules or (pool := _pool(stream)) is None:
        return False
    addresses = private.replayed_addresses(pool)
    return addresses is None or any(storage.data_ptr() in addresses for storage in storages)


def _pool(stream: Stream) -> Any:
    return private.graph_manager(
        sys.modules[stream._backend.graph_trees or ""], stream.device_index
    )
