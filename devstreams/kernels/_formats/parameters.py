"""Triton's parameter types, and the checks that turn an argument into the value to pack."""

from __future__ import annotations

import functools
import numbers
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

#: Triton specialises on pointers and integers that are multiples of this.
ALIGNMENT = 16

# Triton's name: the dtype of a tensor behind such a pointer, and a scalar's `struct` character.
_TYPES: dict[str, tuple[torch.dtype, str | None]] = {
    "i1": (torch.bool, "B"),
    "u1": (torch.bool, "B"),
    "i8": (torch.int8, "b"),
    "i16": (torch.int16, "h"),
    "i32": (torch.int32, "i"),
    "i64": (torch.int64, "q"),
    "u8": (torch.uint8, "B"),
    "u16": (torch.uint16, "H"),
    "u32": (torch.uint32, "I"),
    "u64": (torch.uint64, "Q"),
    "fp16": (torch.float16, "e"),
    "bf16": (torch.bfloat16, "H"),
    "fp32": (torch.float32, "f"),
    "fp64": (torch.float64, "d"),
    "fp8e4nv": (torch.float8_e4m3fn, None),
    "fp8e4b8": (torch.float8_e4m3fnuz, None),
    "fp8e5": (torch.float8_e5m2, None),
    "fp8e5b16": (torch.float8_e5m2fnuz, None),
}


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel, such as `x: *fp32` or `n: i32`."""

    name: str
    type: str
    dtypes: tuple[torch.dtype, ...]
    code: str

    @classmethod
    def parse(cls, name: str, type_: str, *, signless: bool = False) -> Parameter:
        """`signless` is for Triton's IR, which writes `i8` for both `int8` and `uint8`."""
        is_pointer = type_.startswith("*")
        # `*k` marks a pointer to constants.
        element = type_[1:].removeprefix("k") if is_pointer else type_
        dtype, code = _TYPES.get(element, (None, None))
        if is_pointer:
            code = "P"
        if dtype is None or code is None:
            scalars = ", ".join(key for key, (_, packed) in _TYPES.items() if packed)
            raise ValueError(
                f"parameter {name!r} has type {type_!r}, which cannot be launched; "
                f"the types are {scalars}, pointers to them such as '*fp32', and fp8 pointers"
            )
        if signless and is_pointer and dtype.is_signed and not dtype.is_floating_point:
            return cls(name, type_, (dtype, _TYPES[f"u{element[1:]}"][0]), code)
        return cls(name, type_, (dtype,), code)

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"

    @property
    def is_pointer(self) -> bool:
        return self.code == "P"

    @property
    def is_integer(self) -> bool:
        dtype = self.dtypes[0]
        return not (self.is_pointer or dtype.is_floating_point or dtype is torch.bool)

    def pointer(self, device: torch.device, *, required: bool) -> Callable[[Any], int]:
        """A function that checks a tensor and gives its address. Unless `required`, None is 0."""
        return functools.partial(self._address, device, required)

    def scalar(self) -> Callable[[Any], float]:
        """A function that checks a number, and gives the one to pack for it."""
        dtype = self.dtypes[0]
        if dtype.is_floating_point:
            return functools.partial(self._float, struct.Struct(f"<{self.code}").pack)
        limits = torch.iinfo(dtype) if self.is_integer else None
        return functools.partial(self._integer, *(limits.min, limits.max) if limits else (0, 1))

    def _address(self, device: torch.device, required: bool, value: object) -> int:
        if value is None:
            if required:
                raise TypeError(f"{self.name} must be a tensor, not None: the kernel uses it")
            return 0
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self} takes a tensor or None, not {type(value).__name__}")
        if value.dtype not in self.dtypes:
            raise TypeError(f"{self} takes {' or '.join(map(str, self.dtypes))}, not {value.dtype}")
        if value.device != device:
            raise ValueError(f"{self.name} is on {value.device}, but the kernel is on {device}")
        if value.layout is not torch.strided:
            raise TypeError(f"{self} takes a dense tensor, not {value.layout}")
        if value.is_neg():
            raise ValueError(f"{self.name} is a lazily negated view: pass its resolve_neg()")
        address = value.data_ptr()
        # A wrapper such as DTensor has no address, and `resize_(0)` leaves no bytes.
        if not (address and value.untyped_storage().nbytes()) and value.numel():
            raise ValueError(f"{self.name} has no storage behind its {value.numel()} elements")
        return address

    def _integer(self, low: int, high: int, value: Any) -> int:
        if type(value) is not int:
            if not isinstance(value, numbers.Integral | np.bool_):
                raise TypeError(f"{self} takes an integer, not {type(value).__name__}")
            value = int(value)
        if not low <= value <= high:
            raise ValueError(f"{self} takes {low} to {high}, not {value}")
        number: int = value
        return number

    def _float(self, pack: Callable[[float], bytes], value: Any) -> float:
        if type(value) is not float and not isinstance(value, numbers.Real):
            raise TypeError(f"{self} takes a number, not {type(value).__name__}")
        try:
            number = float(value)
            if self.type == "bf16":
                # Triton keeps the high half of the fp32, without rounding.
                return int.from_bytes(struct.pack("<f", number)[2:], "little")
            pack(number)
        except OverflowError:
            largest = torch.finfo(self.dtypes[0]).max
            raise ValueError(f"{self} takes magnitudes up to {largest:g}, not {value}") from None
        return number
