"""Finds a kernel in any of the three kinds of file, and the variants that run on a device."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from devstreams.backends.base import Binary, KernelLoader
from devstreams.kernels._formats import archive, cache, pt2
from devstreams.kernels._formats.description import Description, Variant, refuse_unsupported
from devstreams.kernels._formats.files import Files

# Triton's whole cache may hold thousands of kernels.
_MAX_LISTED = 30


@dataclass(frozen=True)
class _Entry:
    names: tuple[str, ...]
    """The kernel's name, then others that tell it from its namesakes."""
    read: Callable[[], Description]


def describe(files: Files, name: str | None, backend: str, loader: KernelLoader) -> Description:
    """The kernel called `name`, or the only one."""
    entries = _entries(files, backend, loader)
    if not entries:
        raise ValueError(
            "it holds no kernel: expected an archive from kernels.export, a .pt2 archive with a "
            "Triton node, or a folder of Triton's cache with a .ttir file"
        )
    chosen = [entry for entry in entries if name is None or name in entry.names]
    if not chosen:
        raise ValueError(f"it has no kernel {name!r}; it has {_listing(entries)}")
    # A model may launch one kernel in the same way many times.
    if len({entry.names[0] for entry in chosen}) == 1:
        description = chosen[0].read()
        if all(entry.read() == description for entry in chosen[1:]):
            return description
    raise ValueError(f"it has several kernels; pass one as name=: {_listing(chosen)}")


def _entries(files: Files, backend: str, loader: KernelLoader) -> list[_Entry]:
    entries = [
        _Entry((name, posixpath.dirname(member)), partial(archive.read, files, member))
        for name, member in archive.find(files)
    ]
    # Beside our own kernels, other files are none of our business.
    entries = entries or [
        _Entry(
            (node.function, node.name, node.label), partial(pt2.read, files, node, backend, loader)
        )
        for node in pt2.find(files)
    ]
    return entries or [
        _Entry((name, stem), partial(cache.read, files, stem, loader))
        for name, stem in cache.find(files)
    ]


def _listing(entries: Sequence[_Entry]) -> str:
    names = [entry.names[0] for entry in entries]
    if len(set(names)) < len(names):
        names = [f"{entry.names[-1]} ({entry.names[0]})" for entry in entries]
    if len(names) > _MAX_LISTED:
        names[_MAX_LISTED:] = [f"and {len(names) - _MAX_LISTED} more"]
    return ", ".join(names)


def variants_for(
    description: Description, backend: str, architectures: Sequence[str]
) -> list[Variant]:
    """The variants of the best stored target that runs on one of `architectures`."""
    for architecture in (*architectures, None):
        variants = [
            variant
            for variant in description.variants
            if (variant.backend, variant.architecture) == (backend, architecture)
        ]
        if variants:
            return variants
    wanted = f"{backend}:{architectures[0]}" if architectures else backend
    stored = ", ".join(dict.fromkeys(variant.target for variant in description.variants))
    raise ValueError(f"{description.name} has no binary for {wanted}; it has {stored or 'none'}")


def read_binary(files: Files, description: Description, variant: Variant) -> Binary:
    refuse_unsupported(variant.metadata)
    taken = [each for each in description.parameters if each.name not in variant.equal_to]
    return Binary(
        code=files.read(variant.file),
        launcher=files.read(variant.launcher) if variant.launcher else None,
        entry=variant.entry,
        codes="".join(parameter.code for parameter in taken),
        num_warps=variant.num_warps,
        warp_size=variant.warp_size,
        shared=variant.shared,
        metadata=variant.metadata,
    )
