"""How each type of a schema becomes one 64-bit word of the stack, and comes back."""

import numbers
import struct
from abc import ABC, abstractmethod
from ctypes import c_int32, c_int64, c_uint32
from typing import Any

import numpy
import torch

from devstreams._core.private import boxed as native
from devstreams.boxed import _shim

_DOUBLE = struct.Struct("d")
_WORD = struct.Struct("Q")


class Codec(ABC):
    """One schema type.

    Words own memory, so the steps that can fail (`check`, `finish`) are kept apart from those
    that move ownership (`pack`, `take`). An error therefore never strands a word.
    """

    expected: str
    accepted: type | tuple[type, ...]
    encodable = True

    def check(self, value: Any, where: str) -> Any:
        """Return `value` in the form that `pack` needs, or raise. `where` names the argument."""
        # A bool is an Integral, but as a size or a factor it is a misplaced argument.
        misplaced = isinstance(value, bool) and not isinstance(self, _Bool)
        if misplaced or not isinstance(value, self.accepted):
            raise TypeError(f"{where} must be {self.expected}, not {type(value).__name__}")
        return self._convert(value, where)

    def _convert(self, value: Any, where: str) -> Any:
        return value

    @abstractmethod
    def pack(self, value: Any) -> int:
        """An owning word for a checked value."""

    @abstractmethod
    def take(self, word: int) -> Any:
        """Release `word`, and return its content for `finish`."""

    def finish(self, raw: Any) -> Any:
        """The Python value of what `take` returned, or of what torch's own unboxing did."""
        return raw


class _Tensor(Codec):
    expected = "a Tensor"
    accepted = torch.Tensor

    def pack(self, value: torch.Tensor) -> int:
        return _shim.new_tensor(value)

    def take(self, word: int) -> torch.Tensor | None:
        return _shim.take_tensor(word)


class _Int(Codec):
    expected = "an int"
    accepted = (int, numbers.Integral, torch.SymInt)

    def _convert(self, value: Any, where: str) -> int:
        number = int(value)
        if not -(2**63) <= number < 2**63:
            raise ValueError(f"{where} is {number}, which does not fit in a signed 64-bit integer")
        return number

    def pack(self, value: int) -> int:
        return value % 2**64

    def take(self, word: int) -> int:
        return c_int64(word).value


class _Float(Codec):
    expected = "a float"
    accepted = (float, numbers.Real)

    def _convert(self, value: Any, where: str) -> float:
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{where} is too large for a 64-bit float") from None

    def pack(self, value: float) -> int:
        return int(_WORD.unpack(_DOUBLE.pack(value))[0])

    def take(self, word: int) -> float:
        return float(_DOUBLE.unpack(_WORD.pack(word))[0])


class _Bool(Codec):
    expected = "a bool"
    accepted = (bool, numpy.bool_)

    def _convert(self, value: Any, where: str) -> bool:
        return bool(value)

    def pack(self, value: bool) -> int:
        return int(value)

    def take(self, word: int) -> bool:
        return bool(word)


class _String(Codec):
    expected = "a str"
    accepted = str

    def _convert(self, value: str, where: str) -> bytes:
        return value.encode()

    def pack(self, value: bytes) -> int:
        return _shim.new_string(value)

    def take(self, word: int) -> bytes:
        return _shim.take_string(word)

    def finish(self, raw: bytes | str) -> str:
        return raw.decode() if isinstance(raw, bytes) else raw


class _Enumeration(Codec):
    """A dtype, layout or memory format. Torch's own unboxing also gives these as numbers."""

    def __init__(self, kind: type) -> None:
        self.expected = f"a torch.{kind.__name__}"
        self.accepted = kind
        names = {name: value for name, value in vars(torch).items() if isinstance(value, kind)}
        codes = ((value, _shim.code(kind.__name__, name)) for name, value in names.items())
        self._codes = {value: code for value, code in codes if code is not None}
        self._values = {code: value for value, code in self._codes.items()}

    def _convert(self, value: Any, where: str) -> Any:
        if value not in self._codes:
            raise ValueError(f"{where} is {value}, which has no encoding in the stable ABI")
        return value

    def pack(self, value: Any) -> int:
        return self._codes[value]

    def take(self, word: int) -> int:
        return c_int32(word).value

    def finish(self, raw: int) -> Any:
        if raw not in self._values:
            raise ValueError(f"the stable ABI has no name for {self.expected} with code {raw}")
        return self._values[raw]


class _Device(Codec):
    expected = "a torch.device or a str"
    accepted = (torch.device, str)

    def __init__(self) -> None:
        symbols = ("cpu", "cuda", "meta", "mps", "xpu", "privateuse1")
        self._codes = {symbol: _shim.code("device_type", symbol) or 0 for symbol in symbols}

    def _types(self) -> dict[str, int]:
        # A vendor's package names the spare device type when it is imported, which may be later.
        return self._codes | {native.spare_device_type(): self._codes["privateuse1"]}

    def _convert(self, value: torch.device | str, where: str) -> torch.device:
        try:
            device = torch.device(value)
        except RuntimeError as error:
            raise ValueError(f"{where} is {value!r}, which is not a device: {error}") from None
        if device.type not in self._types():
            raise ValueError(f"{where} is {device}, which has no encoding in the stable ABI")
        return device

    def pack(self, value: torch.device) -> int:
        index = -1 if value.index is None else value.index
        return self._types()[value.type] << 32 | c_uint32(index).value

    def take(self, word: int) -> int:
        return word

    def finish(self, raw: int | torch.device) -> torch.device:
        if isinstance(raw, torch.device):
            return raw
        names = {code: name for name, code in self._types().items()}
        code, index = raw >> 32, c_int32(raw).value
        if code not in names:
            raise ValueError(f"the stable ABI has no name for a device type with code {code}")
        return torch.device(names[code]) if index < 0 else torch.device(names[code], index)


class _Optional(Codec):
    def __init__(self, content: Codec) -> None:
        self._content = content
        self.encodable = content.encodable

    def check(self, value: Any, where: str) -> Any:
        return None if value is None else self._content.check(value, where)

    def pack(self, value: Any) -> int:
        return 0 if value is None else _shim.new_optional(self._content.pack(value))

    def take(self, word: int) -> Any:
        return self._content.take(_shim.take_optional(word)) if word else None

    def finish(self, raw: Any) -> Any:
        return None if raw is None else self._content.finish(raw)


class _List(Codec):
    expected = "a list or a tuple"
    accepted = (list, tuple)

    def __init__(self, item: Codec, length: int | None) -> None:
        self._item = item
        self._length = length
        self.encodable = item.encodable

    def check(self, value: Any, where: str) -> Any:
        # As in torch.ops, `int[2] stride` takes one number for both dimensions.
        if self._length and isinstance(value, numbers.Real):
            return [self._item.check(value, where)] * self._length
        return super().check(value, where)

    def _convert(self, value: Any, where: str) -> list[Any]:
        return [self._item.check(item, f"{where}[{index}]") for index, item in enumerate(value)]

    def pack(self, value: list[Any]) -> int:
        return _shim.new_list([self._item.pack(item) for item in value])

    def take(self, word: int) -> list[Any]:
        return [self._item.take(item) for item in _shim.take_list(word)]

    def finish(self, raw: list[Any]) -> list[Any]:
        return [self._item.finish(item) for item in raw]


class _Unencodable(Codec):
    """A type such as Scalar. An optional of it can still be passed, as `None`."""

    encodable = False

    def __init__(self, name: str) -> None:
        self._name = name

    def check(self, value: Any, where: str) -> Any:
        raise TypeError(f"{where} has type {self._name}, which has no encoding in the stable ABI")

    def pack(self, value: Any) -> int:
        raise AssertionError("check refuses every value")

    def take(self, word: int) -> Any:
        raise AssertionError("a schema that returns this type is refused")


_PLAIN: dict[str, Codec] = {
    "TensorType": _Tensor(),
    "IntType": _Int(),
    "SymIntType": _Int(),
    "FloatType": _Float(),
    "BoolType": _Bool(),
    "StringType": _String(),
    "ScalarTypeType": _Enumeration(torch.dtype),
    "LayoutType": _Enumeration(torch.layout),
    "MemoryFormatType": _Enumeration(torch.memory_format),
    "DeviceObjType": _Device(),
}


def codec_for(schema_type: Any, length: int | None = None) -> Codec:
    """The codec of an argument's `real_type`. `length` is the 2 of `int[2]`."""
    kind = schema_type.kind()
    if kind == "OptionalType":
        return _Optional(codec_for(schema_type.getElementType(), length))
    if kind == "ListType":
        return _List(codec_for(schema_type.getElementType()), length)
    return _PLAIN.get(kind) or _Unencodable(str(schema_type))
