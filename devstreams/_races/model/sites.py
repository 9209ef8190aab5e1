"""Finds the line of the user's program that is running."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from types import FrameType
from typing import TypeAlias

import torch

#: A file and a line.
Site: TypeAlias = tuple[str, int]
UNKNOWN: Site = "", 0

OUR_FOLDER = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# What `torch.compile` writes.
_GENERATED = re.compile(r"^<eval_with_key>|[/\\]torchinductor_")


class Sites:
    def __init__(self) -> None:
        self._folders = OUR_FOLDER, os.path.dirname(torch.__file__) + os.sep, "<frozen "
        # True for a file of the user's, False for a library's, None for one that is muted.
        self._files: dict[str, bool | None] = {}

    def mute(self, file: str) -> None:
        """Leaves out the operators that `file` runs, which are a backend's own bookkeeping."""
        self._files[file] = None

    def skip(self, folder: str) -> None:
        self._folders += (folder + os.sep,)  # type: ignore[assignment]
        self._files = {file: kind for file, kind in self._files.items() if kind is None}

    def is_users(self, file: str) -> bool | None:
        if file not in self._files:
            ours = file.startswith(self._folders) or os.path.dirname(file) == _STANDARD_LIBRARY
            self._files[file] = not (ours or _GENERATED.search(file))
        return self._files[file]

    def here(self) -> Site | None:
        """The innermost line of the user's, or None inside a muted file."""
        files = self._files
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            file = frame.f_code.co_filename
            kind = files[file] if file in files else self.is_users(file)
            if kind:
                return file, frame.f_lineno
            if kind is None:
                return None
            frame = frame.f_back
        return UNKNOWN
