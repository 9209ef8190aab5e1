"""Our names for targets, and Triton's. Compiling needs no device, so no `Backend` is involved."""

from __future__ import annotations

import re


def triton_target(target: str) -> tuple[str, int | str, int]:
    """Triton's backend, architecture and warp size for a target such as `"cuda:90"`."""
    if cuda := re.fullmatch(r"cuda:([7-9]\d|1\d\d)", target):
        return "cuda", int(cuda[1]), 32
    if rocm := re.fullmatch(r"rocm:(gfx(9|1\d)\d[0-9a-f])", target):
        return "hip", rocm[1], 64 if rocm[2] == "9" else 32
    raise ValueError(
        f"cannot compile for {target!r}: a target is 'cuda:' and a compute capability, such as "
        "'cuda:90', or 'rocm:' and an architecture, such as 'rocm:gfx942'"
    )


def backend_name(triton_backend: str) -> str:
    """Our name for one of Triton's backends."""
    return "rocm" if triton_backend == "hip" else triton_backend
