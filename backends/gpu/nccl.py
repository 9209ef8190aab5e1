"""Collectives within one process through NCCL, or through RCCL on a ROCm build of torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.cuda.nccl

from devstreams import Stream

# Values of `ncclRedOp_t`. Its minimum and maximum are left out: unlike torch's, they do not
# promise to propagate NaN.
_REDUCTIONS = {"sum": 0, "prod": 1}
# Torch also takes bool, but as bytes, whose sum is no longer 0 or 1.
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.uint8, torch.int8, torch.int32, torch.int64}


def collective(
    op: str, tensors: Sequence[torch.Tensor], streams: Sequence[Stream]
) -> Callable[[], object] | None:
    """`Backend.collective`. NCCL needs contiguous tensors, each on a device of its own."""
    nccl: Any = torch.cuda.nccl
    if (
        (op != "broadcast" and op not in _REDUCTIONS)
        or tensors[0].dtype not in _DTYPES
        or not tensors[0].numel()
        or any(tensor.is_neg() for tensor in tensors)
        # The first use of a set of devices makes a communicator, which a capture does not allow.
        or streams[0]._capturing()
        or not nccl.is_available(tensors)
    ):
        return None
    if op == "broadcast":
        # Torch ignores `root`, and always sends the first tensor.
        return functools.partial(nccl.broadcast, tensors, streams=streams)
    return functools.partial(nccl.all_reduce, tensors, op=_REDUCTIONS[op], streams=streams)
