"""Reads the members of a zip file or a folder into memory. Nothing is ever extracted."""

from __future__ import annotations

import bz2
import copy
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from devstreams._core.errors import DevStreamsError

MAX_MEMBER_BYTES = 256 << 20
# Parsed JSON can take 25 times the memory of its text.
MAX_DESCRIPTION_BYTES = 12 << 20
MAX_MEMBERS = 100_000
# LZMA makes at most some 30 MB of this many bytes.
_STEP_BYTES = 4096
KERNELS_FOLDER = "data/triton"

# What `zipfile` raises for damage, encryption (RuntimeError) and unknown methods of compression.
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
_REQUIRED: Any = object()
_T = TypeVar("_T")


class ArchiveError(DevStreamsError, ValueError):
    """A kernel's file is damaged, too new, or holds nothing that can be launched here."""


class Files:
    """The members of an archive, by their paths with forward slashes."""

    def __init__(self, path: Path, archive: zipfile.ZipFile | None) -> None:
        self._path = path
        self._archive = archive
        self._members: dict[str, zipfile.ZipInfo] = {}
        for count, member in enumerate(archive.infolist() if archive else _walk(path)):
            if count >= MAX_MEMBERS:
                raise ValueError(f"it has more than {MAX_MEMBERS} members")
            self._add(member)

    def _add(self, member: zipfile.ZipInfo) -> None:
        # Some Windows tools write backslashes, and macOS adds a shadow of each file.
        written = member.filename.replace("\\", "/")
        parts = [part for part in written.split("/") if part not in ("", ".")]
        if ".." in parts or re.match(r"/|[A-Za-z]:/", written):
            raise ValueError(f"the name {member.filename!r} leaves the archive's folder")
        if not parts or written.endswith("/") or parts[-1].startswith("._"):
            return
        name = "/".join(parts)
        if name in self._members:
            raise ValueError(f"it holds {name} twice")
        self._members[name] = member
        # A model's weights may be any size: they are never read.
        if f"/{KERNELS_FOLDER}/" in f"/{name}":
            self._check_size(name)

    def _check_size(self, name: str, most: int = MAX_MEMBER_BYTES) -> None:
        size = self._members[name].file_size
        if size > most:
            raise ValueError(f"{name} has {size} bytes; the limit is {most >> 20} MiB")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def read(self, name: str, most: int = MAX_MEMBER_BYTES) -> bytes:
        if name not in self._members:
            raise ValueError(f"{name} is missing")
        self._check_size(name, most)
        member = self._members[name]
        if self._archive is None:
            return (self._path / member.filename).read_bytes()
        try:
            return _inflated(self._archive, member)
        except _ZIP_ERRORS as error:
            raise ValueError(f"{name} cannot be read: {error}") from error

    def read_json(self, name: str, most: int = MAX_DESCRIPTION_BYTES) -> Record:
        data = self.read(name, most)
        try:
            return Record(json.loads(data), name)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from error


def _inflated(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Never makes much more than the declared size. `zipfile` inflates all that it has read."""
    if member.compress_type != zipfile.ZIP_BZIP2:
        with archive.open(member) as file:
            return b"".join(iter(lambda: file.read(_STEP_BYTES), b""))
    # One step of bzip2 can hold gigabytes, so its stream is read as it is stored.
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC
    with archive.open(stored) as file:
        data = bz2.BZ2Decompressor().decompress(file.read(MAX_MEMBER_BYTES), member.file_size + 1)
    if (len(data), zlib.crc32(data)) != (member.file_size, member.CRC):
        raise ValueError("its size or checksum is not the declared one")
    return data


class Record:
    """A JSON object whose fields are checked as they are taken."""

    def __init__(self, fields: object, where: str) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{where} must be a JSON object, not {fields!r:.60}")
        self.fields: Mapping[str, Any] = fields
        self.where = where

    def get(self, key: str, kind: type[_T], default: Any = _REQUIRED) -> _T:
        value = self.fields.get(key)
        if value is None:
            if default is _REQUIRED:
                raise ValueError(f"{self.where} lacks {key!r}")
            return default  # type: ignore[no-any-return]
        if type(value) is not kind:
            raise ValueError(f"{key!r} in {self.where} must be {kind.__name__}, not {value!r:.60}")
        return value

    def size(self, key: str, least: int, default: Any = _REQUIRED) -> int:
        value = self.get(key, int, default)
        if value is not None and not least <= value < 2**31:
            raise ValueError(f"{key!r} in {self.where} must be {least} to 2**31 - 1, not {value}")
        return value

    def items(self, key: str, kind: type[_T], default: Any = _REQUIRED) -> list[_T]:
        values = self.get(key, list, default)
        if values and any(type(value) is not kind for value in values):
            raise ValueError(f"{key!r} in {self.where} must be a list of {kind.__name__}")
        return values

    def record(self, key: str, default: Any = _REQUIRED) -> Record:
        return Record(self.get(key, dict, default), f"{key!r} of {self.where}")

    def records(self, key: str) -> list[Record]:
        values = enumerate(self.get(key, list))
        return [Record(value, f"{key}[{index}] of {self.where}") for index, value in values]


@contextmanager
def open_files(path: Path) -> Iterator[Files]:
    """Open a zip file or a folder. A `ValueError` inside becomes an `ArchiveError` on `path`."""
    try:
        if path.is_dir():
            yield Files(path, None)
        else:
            with path.open("rb") as file:
                try:
                    archive = zipfile.ZipFile(file)
                except _ZIP_ERRORS as error:
                    raise ValueError(f"it is truncated or not a zip file ({error})") from error
                yield Files(path, archive)
    except ValueError as error:
        raise ArchiveError(f"{path}: {error}") from error
    except MemoryError:
        raise ArchiveError(f"{path}: there is not enough memory to read it") from None


def _walk(folder: Path) -> Iterator[zipfile.ZipInfo]:
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            if path.is_file():
                member = zipfile.ZipInfo(path.relative_to(folder).as_posix())
                member.file_size = path.stat().st_size
                yield member
