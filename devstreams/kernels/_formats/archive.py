"""Reads and writes our own archives. docs/archive-format.md is the specification."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import posixpath
import re
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from devstreams.kernels._formats.description import Description, Variant, as_grid
from devstreams.kernels._formats.files import KERNELS_FOLDER, Files, Record, open_files
from devstreams.kernels._formats.parameters import Parameter

FORMAT_VERSION = 1
DESCRIPTION = "devstreams.json"
_TOP_FOLDER = "kernels"


def find(files: Files) -> list[tuple[str, str]]:
    """The name of each kernel, and the member that describes it."""
    return [
        (member.split("/")[-2], member)
        for member in files
        if re.search(rf"(^|/){KERNELS_FOLDER}/[^/]+/{re.escape(DESCRIPTION)}$", member)
    ]


def read(files: Files, member: str) -> Description:
    record = files.read_json(member)
    version = record.size("format_version", 1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{member} has format version {version}, but this release reads versions up to "
            f"{FORMAT_VERSION}: upgrade devstreams"
        )
    folder = posixpath.dirname(member)
    parameters = [
        Parameter.parse(entry.get("name", str), entry.get("type", str))
        for entry in record.records("parameters")
    ]
    grid = record.items("grid", int, None)
    return Description(
        name=posixpath.basename(folder),
        parameters=parameters,
        outputs=record.items("outputs", str),
        variants=[_read_variant(entry, folder, parameters) for entry in record.records("variants")],
        grid=None if grid is None else as_grid(grid),
        constants=record.get("constants", dict, {}),
        required=record.items("required", str, []),
    )


def _read_variant(record: Record, folder: str, parameters: Sequence[Parameter]) -> Variant:
    pointers = {parameter.name for parameter in parameters if parameter.is_pointer}
    integers = {parameter.name for parameter in parameters if parameter.is_integer}
    multiples = record.record("multiple_of", {})
    equal_to = record.get("equal_to", dict, {})
    for name in multiples.fields:
        if name not in pointers and name not in integers:
            raise ValueError(f"{multiples.where} names {name!r}, which is no pointer or integer")
    for name, value in equal_to.items():
        if not (name in pointers if value is None else name in integers and type(value) is int):
            raise ValueError(f"{record.where} cannot make {name!r} equal to {value!r}")
    backend, _, architecture = record.get("target", str).partition(":")
    launcher = record.get("launcher", str, None)
    return Variant(
        backend=backend,
        architecture=architecture or None,
        file=_member(folder, record.get("file", str)),
        launcher=None if launcher is None else _member(folder, launcher),
        entry=record.get("entry", str),
        num_warps=record.size("num_warps", 1, 4),
        warp_size=record.size("warp_size", 1, None),
        shared=record.size("shared", 0, 0),
        multiple_of={name: multiples.size(name, 1) for name in multiples.fields},
        equal_to=equal_to,
        metadata=record.get("metadata", dict, {}),
    )


def _member(folder: str, file: str) -> str:
    if re.search(r"[/\\]", file) or file in ("", ".", ".."):
        raise ValueError(f"the file name {file!r} leaves the folder {folder}")
    return f"{folder}/{file}"


def _describe(description: Description) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "parameters": [{"name": each.name, "type": each.type} for each in description.parameters],
        "outputs": list(description.outputs),
        "required": list(description.required),
        "constants": description.constants,
        "grid": description.grid,
        "variants": [
            {
                "target": variant.target,
                "file": variant.file,
                "entry": variant.entry,
                "num_warps": variant.num_warps,
                "warp_size": variant.warp_size,
                "shared": variant.shared,
                "multiple_of": variant.multiple_of,
                "equal_to": variant.equal_to,
                "metadata": variant.metadata,
            }
            for variant in description.variants
        ],
    }


def write(path: Path, description: Description, binaries: Mapping[str, bytes]) -> None:
    """Add a kernel to the archive at `path`, in place of any of its name, or change nothing."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(folder, fcntl.LOCK_EX)  # Or one of two writers would lose its kernel.
        _rewrite(path, description, binaries)
    finally:
        os.close(folder)


def _rewrite(path: Path, description: Description, binaries: Mapping[str, bytes]) -> None:
    top, members = _other_members(path, description.name)
    folder = f"{top}{KERNELS_FOLDER}/{description.name}"
    members[f"{folder}/{DESCRIPTION}"] = json.dumps(_describe(description), indent=1).encode()
    members.update({f"{folder}/{file}": code for file, code in binaries.items()})
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with zipfile.ZipFile(draft, "w") as archive:
            for name in sorted(members):
                # A ZipInfo carries a fixed date, so equal kernels give equal archives.
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o100644 << 16
                archive.writestr(member, members[name], zipfile.ZIP_DEFLATED)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def _other_members(path: Path, name: str) -> tuple[str, dict[str, bytes]]:
    """The archive's top folder, and what it holds besides the kernel `name`."""
    if not path.exists() or path.stat().st_size == 0:
        return f"{_TOP_FOLDER}/", {}
    with open_files(path) as files:
        kernels = find(files)
        if not kernels:
            raise ValueError("it exists and is not a kernel archive; export leaves it alone")
        top = kernels[0][1].rpartition(f"{KERNELS_FOLDER}/")[0]
        replaced = f"{top}{KERNELS_FOLDER}/{name}/"
        return top, {each: files.read(each) for each in files if not each.startswith(replaced)}
