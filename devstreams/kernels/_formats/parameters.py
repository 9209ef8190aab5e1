"""Triton's parameter types, and the checks that turn an argument into the value to pack."""

from __future__ import annotations

import numbers
import operator
import struct
from dataclasses import dataclass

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

    def address(self, value: object, device: torch.device) -> int:
        """The address to pack for `value`, which must fit this pointer parameter."""
        if value is None:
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

    def scalar(self, value: object) -> float:
        """The number to pack for `value`, which must fit this scalar parameter."""
        if self.dtypes[0].is_floating_point:
            return self._float(value)
        if isinstance(value, np.bool_):
            value = bool(value)
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{self} takes an integer, not {type(value).__name__}")
        low, high = 0, 1
        if self.is_integer:
            limits = torch.iinfo(self.dtypes[0])
            low, high = limits.min, limits.max
        number = operator.index(value)
        if not low <= number <= high:
            raise ValueError(f"{self} takes {low} to {high}, not {number}")
        return number

    def _float(self, value: object) -> float:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{self} takes a number, not {type(value).__name__}")
        try:
            number = float(value)
            if self.type == "bf16":
                # Triton keeps the high half of the fp32, without rounding.
                return int.from_bytes(struct.pack("<f", number)[2:], "little")
            struct.pack(f"<{self.code}", number)
        except OverflowError:
            largest = torch.finfo(self.dtypes[0]).max
            raise ValueError(f"{self} takes magnitudes up to {largest:g}, not {value}") from None
        return number
