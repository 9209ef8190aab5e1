"""A tensor subclass of each kind."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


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
