"""Compiles a Triton function into an archive."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from devstreams.backends.base import Binary
from devstreams.backends.base.targets import triton_target
from devstreams.kernels._compile import specialisations
from devstreams.kernels._compile.compiler import Source, Specialisation
from devstreams.kernels._formats import archive
from devstreams.kernels._formats.description import Description, Variant, as_grid
from devstreams.kernels._formats.parameters import ALIGNMENT


def export(
    path: str | os.PathLike[str],
    fn: Any,
    *,
    signature: Mapping[str, str],
    constants: Mapping[str, Any] | None = None,
    targets: Sequence[str],
    outputs: Sequence[str],
    grid: int | Sequence[int] | None = None,
    num_warps: int = 4,
    num_stages: int | None = None,
    name: str | None = None,
    examples: Iterable[Sequence[object]] = (),
) -> None:
    """Compile the `@triton.jit` function `fn` into the archive at `path`. No GPU is needed.

    An existing archive keeps its other kernels. If anything fails, the file stays as it was.

    Args:
        signature: Triton's type for each argument of a launch, such as `"*fp32"` or `"i32"`.
            With `":16"` appended, every launch must pass a multiple of 16 there.
        constants: The value of each other parameter, unless it has a default.
        targets: Such as `"cuda:90"` and `"rocm:gfx942"`.
        outputs: The pointers that the kernel writes, in the order that a launch returns them.
        grid: The grid for launches that give none.
        name: The kernel's name in the archive. By default, the function's.
        examples: Tuples of arguments. Each adds the variant that the JIT would compile for it.
    """
    destination = Path(path).resolve()
    if destination.is_dir():
        raise IsADirectoryError(f"{path} is a folder; export writes a zip file")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"the folder {destination.parent} does not exist")
    source = Source(fn, signature, constants)
    name = fn.__name__ if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):  # Zip tools disagree on other characters.
        raise ValueError(f"a kernel's name is ASCII letters, digits, '_', '-', '.', not {name!r}")
    targets = list(dict.fromkeys(_names("targets", targets)))
    if not targets:
        raise ValueError("targets is empty; give at least one, such as 'cuda:90'")
    for target in targets:
        triton_target(target)
    options = _options(num_warps, num_stages)
    variants: list[Variant] = []
    description = Description(
        name=name,
        parameters=source.parameters,
        outputs=_names("outputs", outputs),
        variants=variants,
        grid=None if grid is None else as_grid(grid),
        constants={key: _recorded(value) for key, value in source.constants.items()},
    )
    examples = list(examples)

    files: dict[bytes, str] = {}
    required: set[str] = set()
    for target in targets:
        backend, _, architecture = target.partition(":")
        compiled, pointers = _compile(source, target, options, examples)
        required.update(pointers)
        # PyTorch's runtime opens `<name><suffix>`: the general variant of a vendor's first target.
        _, general, suffix = compiled[-1]
        if name + suffix not in files.values():
            files[general.code] = name + suffix
        for index, (specialisation, binary, suffix) in enumerate(compiled):
            variant = Variant(
                backend=backend,
                architecture=architecture,
                file=files.setdefault(binary.code, f"{name}.{architecture}.{index}{suffix}"),
                entry=binary.entry,
                num_warps=binary.num_warps,
                warp_size=binary.warp_size,
                shared=binary.shared,
                multiple_of=dict.fromkeys(sorted(specialisation.aligned), ALIGNMENT),
                equal_to=specialisation.equal_to,
                metadata=binary.metadata,
            )
            variants.append(variant)
    description = replace(description, required=sorted(required))
    archive.write(destination, description, {file: code for code, file in files.items()})


def _compile(
    source: Source, target: str, options: Mapping[str, int], examples: Sequence[Sequence[object]]
) -> tuple[list[tuple[Specialisation, Binary, str]], list[str]]:
    """Each variant for `target` with its binary and its suffix, and the required pointers."""
    compile_ = functools.cache(lambda each: source.compile(target, each, options))

    def code(specialisation: Specialisation) -> bytes:
        return compile_(specialisation)[0].code

    chosen = specialisations.choose(source, examples, code)
    compiled = [(each, *compile_(each)) for each in chosen]
    return compiled, specialisations.required_pointers(source, chosen, code)


def _names(label: str, names: object) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise TypeError(f"{label} must be a list of strings, not {names!r}")
    return list(names)


def _options(num_warps: int, num_stages: int | None) -> dict[str, int]:
    options = {"num_warps": num_warps}
    if num_stages is not None:
        options["num_stages"] = num_stages
    for key, value in options.items():
        if type(value) is not int:
            raise TypeError(f"{key} must be an integer, not {value!r}")
    if num_warps not in (1, 2, 4, 8, 16, 32):
        raise ValueError(f"num_warps must be 1, 2, 4, 8, 16 or 32, not {num_warps}")
    if num_stages is not None and num_stages < 0:
        raise ValueError(f"num_stages cannot be negative: {num_stages}")
    return options


def _recorded(constant: Any) -> object:
    """A constant as JSON can hold it. It is kept for grid functions and for people."""
    value = getattr(constant, "value", constant)  # A `tl.constexpr` wraps its value.
    if isinstance(value, tuple | list):
        return [_recorded(item) for item in value]
    if value is None or isinstance(value, bool | int | str):
        return value
    return value if isinstance(value, float) and abs(value) < float("inf") else str(value)
