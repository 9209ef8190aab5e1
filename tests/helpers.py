"""Functions that many of the tests share."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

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


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as `DTensor` and quantized weights are."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"Wrapper({self.inner!r})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return Wrapper(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


class Tagged(torch.Tensor):
    """A subclass with memory of its own, which operators pass on to their results."""
