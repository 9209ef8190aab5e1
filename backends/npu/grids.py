"""How the grid that a user gives becomes the blocks that CANN launches.

triton-ascend may merge programs, or have each block loop over several. Its metadata says which, and
the binary is right only if the launch does the matching arithmetic.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from devstreams.backends.base import Grid

#: The runtime keeps 16 bits of a count of blocks, and on most chips drops the rest in silence.
MAX_BLOCKS = 65535
#: A binary numbers its programs with 32 bits.
MAX_PROGRAMS = (1 << 31) - 1

_EXTENTS = ["originalGridX", "originalGridY"]


class AxisChange(NamedTuple):
    """One change to the size of an axis."""

    #: "ceil_div" and "exact_div" divide by the factor, and "cap" limits to it.
    kind: str
    axis: int
    factor: int
    #: Whether the programs then loop over this axis, so that one for each core is enough.
    persistent: bool = False


def extent_count(metadata: Mapping[str, Any]) -> int:
    """How many sizes of the user's grid the binary takes after the user's parameters."""
    contract = metadata.get("program_grid_transforms")
    if contract is None:
        return 0
    if not isinstance(contract, dict) or (
        (contract.get("version"), contract.get("hidden_argument_order")) != (2, _EXTENTS)
    ):
        raise ValueError(
            "the npu backend launches only version 2 of program_grid_transforms, "
            f"with the arguments {_EXTENTS}, not {contract!r}"
        )
    return len(_EXTENTS)


def _steps(metadata: Mapping[str, Any]) -> list[AxisChange]:
    steps = []
    if extent_count(metadata):
        listed = metadata["program_grid_transforms"].get("transforms")
        if not (isinstance(listed, list) and listed and all(type(e) is dict for e in listed)):
            raise ValueError(f"program_grid_transforms lists no transforms, but {listed!r}")
        for each in listed:
            persistent = bool(each.get("persistent_coverage"))
            steps.append(
                AxisChange(each.get("kind"), each.get("axis"), each.get("factor"), persistent)
            )
    elif metadata.get("program_grid_mapping_applied"):
        raise ValueError("program_grid_mapping_applied is set, with no program_grid_transforms")
    factor = metadata.get("coalesce_factor") or 1
    if factor != 1 or metadata.get("row_coalescing_applied"):
        kind = "ceil_div" if metadata.get("coalesce_grid_ceil_div") else "exact_div"
        steps.append(AxisChange(kind, metadata.get("coalesce_axis", -1), factor))
    for step in steps:
        whole = type(step.axis) is type(step.factor) is int
        known = step.kind in ("ceil_div", "exact_div", "cap")
        if not (whole and known and 0 <= step.axis < 3 and step.factor > 0):
            raise ValueError(f"the npu backend does not know the change to the grid {step}")
    return steps


def core_count(metadata: Mapping[str, Any], present: tuple[int, int], *, vector: bool) -> int:
    """The cores that the binary was compiled to loop over, given the cube and vector ones present.

    Most metadata leaves out a limit that the compiler had, so triton-ascend reads it again too.
    """
    match metadata.get("block_compile_context"):
        case [_, _, [_, int(cubes), int(vectors)], _]:
            source = "block_compile_context"
        case _ if (text := os.environ.get("NPU_DEVICE_LIMIT")) is not None:
            source, numbers = (
                f"NPU_DEVICE_LIMIT={text}",
                re.fullmatch(r"\s*(\d+) *, *(\d+)\s*", text),
            )
            cubes, vectors = map(int, numbers.groups()) if numbers else (0, 0)
        case _:
            return present[vector]
    if not (0 < cubes <= present[0] and 0 < vectors <= present[1]):
        raise ValueError(f"{source} must give cube and vector cores, at most {present}")
    return vectors if vector else cubes


class GridRule:
    """The arithmetic for one binary, on `cores` cores of its kind."""

    def __init__(self, metadata: Mapping[str, Any], cores: int) -> None:
        self._steps, self._cores = _steps(metadata), cores
        self._loops = bool(metadata.get("auto_blockify_enabled"))
        self.extents = extent_count(metadata)
        self.is_plain = not (self._steps or self._loops)

    def apply(self, grid: Grid) -> tuple[list[int], int]:
        """The grid that the binary is told of, and the blocks to launch."""
        sizes = [*grid]
        for kind, axis, factor, _ in self._steps:
            if kind == "exact_div" and sizes[axis] % factor:
                raise ValueError(f"axis {axis} of the grid {grid} must be a multiple of {factor}")
            if kind == "cap" and math.prod(sizes) != sizes[axis]:
                raise ValueError(f"the grid {grid} must be 1 except along axis {axis}")
            sizes[axis] = min(sizes[axis], factor) if kind == "cap" else -(-sizes[axis] // factor)
        for _, axis, _, persistent in self._steps:
            if persistent:
                others = math.prod(sizes) // sizes[axis]
                sizes[axis] = min(sizes[axis], max(1, self._cores // others))
        blocks = min(math.prod(sizes), self._cores) if self._loops else math.prod(sizes)
        if blocks > MAX_BLOCKS:
            raise ValueError(f"the grid {grid} needs {blocks} blocks; the limit is {MAX_BLOCKS}")
        return sizes, blocks
