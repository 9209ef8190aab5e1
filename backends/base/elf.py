"""Checks that an ELF image is whole. Drivers take one without its length, and read past the end."""

from __future__ import annotations

import struct

_HEADER = struct.Struct("<6s26xQQ6xHHHH2x")
_SECTION = struct.Struct("<4xI16xQQ")
_SEGMENT = struct.Struct("<8xQ16xQ")
_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_PROGBITS = 1


def check_whole(image: bytes, label: str) -> None:
    """Raise unless the image's tables, segments and sections of code lie within it."""
    if not image.startswith(_MAGIC):
        raise ValueError(f"the binary of {label} is not a 64-bit ELF file")
    try:
        _, segments, sections, segment_size, segment_count, section_size, section_count = (
            _HEADER.unpack_from(image)
        )
        ends = [segments + segment_size * segment_count, sections + section_size * section_count]
        for index in range(segment_count):
            ends.append(sum(_SEGMENT.unpack_from(image, segments + index * segment_size)))
        for index in range(section_count):
            kind, offset, size = _SECTION.unpack_from(image, sections + index * section_size)
            ends.append(offset + size if kind == _PROGBITS else 0)
        whole = max(ends) <= len(image)
    except (struct.error, OverflowError):
        whole = False
    if not whole:
        raise ValueError(f"the binary of {label} is truncated at {len(image)} bytes")
