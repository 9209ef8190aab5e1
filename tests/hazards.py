"""Ways to make a missing wait or guard give wrong values."""

import torch

import devstreams as ds
from devstreams.testing import stall

#: Elements in a tensor that takes a block of the allocator's to itself.
SIZE = 1 << 18


def late(fn, seconds=0.1):
    """`fn`, which starts only after a stall."""

    def stalled(*args, **kwargs):
        stall(ds.current_stream(), seconds)
        return fn(*args, **kwargs)

    return stalled


def values(tensor):
    return tensor.cpu().unique().tolist()


def scribble(device):
    """Takes and overwrites the blocks that the current stream has free."""
    return [torch.full((SIZE,), -1.0, device=device) for _ in range(4)]


def rotation():
    """New streams, each dropped before the next, until every free queue has had its turn."""
    return (ds.Stream() for _ in range(100))


def next_owner(packed):
    """The new stream that gets this queue."""
    return next(stream for stream in rotation() if stream.pack() == packed)


def free_unseen(tensor):
    """Frees a tensor's memory as C++ code would, which none of our calls can notice in time."""
    torch.UntypedStorage.resize_(tensor.untyped_storage(), 0)
