"""What is known of a stored kernel, whichever kind of file it came from."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from devstreams.backends.base import Grid
from devstreams.kernels._formats.parameters import Parameter

_MAX_VARIANTS = 512

# A key of Triton's metadata: the value that we can launch, and what any other needs.
_LAUNCH_FEATURES: dict[str, tuple[object, str]] = {
    "num_ctas": (1, "thread block clusters"),
    "launch_cooperative_grid": (False, "a cooperative launch"),
    "global_scratch_size": (0, "global scratch memory"),
    "profile_scratch_size": (0, "profiling scratch memory"),
    "instrumentation_mode": ("", "Triton's instrumentation runtime"),
    "tensordesc_meta": ([], "tensor descriptors"),
}


@dataclass(frozen=True)
class Variant:
    """One binary, and the arguments for which it is right."""

    backend: str
    architecture: str | None
    file: str
    entry: str
    num_warps: int
    warp_size: int | None
    shared: int
    launcher: str | None = None
    multiple_of: Mapping[str, int] = field(default_factory=dict)
    equal_to: Mapping[str, int | None] = field(default_factory=dict)
    """Parameters that were compiled in. The binary does not take them."""
    max_storage: Mapping[str, int] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def target(self) -> str:
        return f"{self.backend}:{self.architecture}" if self.architecture else self.backend


@dataclass(frozen=True)
class Description:
    """A kernel's parameters and its variants, the most specialised first."""

    name: str
    parameters: Sequence[Parameter]
    outputs: Sequence[str]
    variants: Sequence[Variant]
    grid: Grid | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    bound: Mapping[str, float | None] = field(default_factory=dict)
    """Parameters whose values the file gives. The binary takes them; a launch does not."""
    required: Sequence[str] = ()
    """The pointers that cannot be None, because the kernel would follow a null pointer."""

    def __post_init__(self) -> None:
        names = [parameter.name for parameter in self.parameters]
        if len(set(names)) != len(names):
            raise ValueError(f"the parameters {names} repeat a name")
        pointers = [
            parameter.name
            for parameter in self.parameters
            if parameter.is_pointer and parameter.name not in self.bound
        ]
        for role, listed in (("output", self.outputs), ("required", self.required)):
            for name in listed:
                if name not in pointers:
                    raise ValueError(f"{role} {name!r} is not among the pointers {pointers}")
        if len(set(self.outputs)) != len(self.outputs):
            raise ValueError(f"the outputs {list(self.outputs)} repeat a name")
        for target, count in Counter(variant.target for variant in self.variants).items():
            if count > _MAX_VARIANTS:
                raise ValueError(f"{target} has {count} variants; the limit is {_MAX_VARIANTS}")


def refuse_unsupported(metadata: Mapping[str, Any]) -> None:
    """Raise if a binary with this metadata needs more than an ordinary launch."""
    for key, (plain, feature) in _LAUNCH_FEATURES.items():
        value = metadata.get(key)
        if value is not None and value != plain:
            raise ValueError(
                f"the kernel needs {feature} ({key} is {value!r}), which devstreams cannot launch"
            )


def as_grid(grid: Any) -> Grid:
    """Three sizes from an integer or a sequence of one to three."""
    try:
        given = grid if isinstance(grid, tuple | list) else (grid,)
        sizes = [operator.index(size) for size in given]
    except TypeError:
        raise TypeError(f"a grid is one to three integers, not {grid!r}") from None
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a grid has one to three sizes, not {grid!r}")
    if min(sizes) < 0:
        raise ValueError(f"a grid's sizes cannot be negative: {grid!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
