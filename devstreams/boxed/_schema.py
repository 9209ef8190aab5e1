"""An operator's name and schema: finding them, and matching a call's arguments to them."""

import re
from typing import Any

import torch

from devstreams._core.private import boxed as native
from devstreams.boxed._codecs import Codec, codec_for

_NAME = re.compile(r"([A-Za-z_]\w*::[A-Za-z_]\w*)(?:\.([A-Za-z_]\w*))?", re.ASCII)


def split_name(name: str) -> tuple[str, str]:
    """Split `"ns::op.overload"` at the dot. The default overload is `""`, as in the dispatcher."""
    if not isinstance(name, str):
        raise TypeError(f"an operator's name must be a str, not {type(name).__name__}")
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"an operator's name is 'ns::op' or 'ns::op.overload', not {name!r}")
    operator, overload = match.groups("")
    return operator, "" if overload == "default" else overload


def join_name(operator: str, overload: str) -> str:
    return f"{operator}.{overload}" if overload else operator


def find_operator(operator: str, overload: str) -> Any:
    """The dispatcher's handle. TorchScript's builtins, which `torch.ops` also lists, have none."""
    try:
        return native.find_operator(operator, overload)
    except RuntimeError:
        names = native.operator_names()
    overloads = sorted(name for name in names if name.partition(".")[0] == operator)
    hint = f"; it has {', '.join(overloads)}" if overloads else ""
    raise ValueError(f"torch's dispatcher has no operator {join_name(operator, overload)}{hint}")


class StackSlot:
    """One argument or result of a schema."""

    def __init__(self, argument: Any, where: str) -> None:
        self.name: str = argument.name
        self.where = where
        # `type` would give int for a dtype, a layout and a memory format.
        self.type = argument.real_type
        self.codec: Codec = codec_for(self.type, argument.N)
        self.keyword_only: bool = argument.kwarg_only
        self.written: bool = argument.alias_info is not None and argument.alias_info.is_write
        self.required = not argument.has_default_value()
        self.default = None if self.required else self.codec.finish(argument.default_value)

    def require_encoding(self) -> None:
        if not self.codec.encodable:
            raise TypeError(
                f"{self.where} has type {self.type}, which has no encoding in the stable ABI"
            )


class Signature:
    """A schema whose results can be encoded."""

    def __init__(self, schema: torch.FunctionSchema) -> None:
        self.name = join_name(schema.name, schema.overload_name)
        self.arguments = [
            StackSlot(argument, f"{self.name}: argument {argument.name}")
            for argument in schema.arguments
        ]
        self.results = [
            StackSlot(result, f"{self.name}: result {index}")
            for index, result in enumerate(schema.returns)
        ]
        for result in self.results:
            result.require_encoding()
        self.positional = [each.name for each in self.arguments if not each.keyword_only]
        self._names = {each.name for each in self.arguments}
        types = [result.type.str() + result.type.kind() for result in self.results]
        self.symmetric_results = types == types[::-1]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """One checked value per argument, with defaults filled in."""
        if len(args) > len(self.positional):
            raise TypeError(
                f"{self.name} takes at most {len(self.positional)} positional arguments, "
                f"but {len(args)} were given"
            )
        given = dict(zip(self.positional, args, strict=False))
        for name in kwargs:
            if name not in self._names:
                known = ", ".join(each.name for each in self.arguments)
                raise TypeError(f"{self.name} has no argument {name}; it takes ({known})")
            if name in given:
                raise TypeError(f"{self.name}: argument {name} was given twice")
        given.update(kwargs)
        values = []
        for each in self.arguments:
            if each.required and each.name not in given:
                raise TypeError(f"{each.where} is missing")
            values.append(each.codec.check(given.get(each.name, each.default), each.where))
        return values
