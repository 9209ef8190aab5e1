"""Compiles a Triton function for a target. Triton is imported here, and only when called."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from devstreams._core import registry
from devstreams._core.device import DeviceGuard
from devstreams._core.errors import DevStreamsError
from devstreams.backends.base import Backend, Binary, KernelLoader, LoadedBinary
from devstreams.backends.base.targets import triton_target
from devstreams.kernels._compile import parsing
from devstreams.kernels._formats.description import refuse_unsupported
from devstreams.kernels._formats.parameters import ALIGNMENT, Parameter


@dataclass(frozen=True)
class Specialisation:
    """What a binary may assume of its arguments."""

    aligned: frozenset[str] = frozenset()
    ones: frozenset[str] = frozenset()
    nones: frozenset[str] = frozenset()

    @property
    def equal_to(self) -> dict[str, int | None]:
        return {**dict.fromkeys(sorted(self.ones), 1), **dict.fromkeys(sorted(self.nones))}


class Source:
    """A Triton function, with a type or a constant for each of its parameters."""

    def __init__(
        self, fn: Any, signature: Mapping[str, str], constants: Mapping[str, Any] | None
    ) -> None:
        try:
            import triton
        except ImportError as error:
            raise ImportError("compiling needs Triton: install devstreams[triton]") from error
        if not isinstance(fn, triton.JITFunction):
            raise TypeError(
                f"fn must be a @triton.jit function, not {type(fn).__name__}; for an autotuned "
                "one, pass its .fn and give one configuration as constants"
            )
        constants = {} if constants is None else constants
        for label, mapping in (("signature", signature), ("constants", constants)):
            if not isinstance(mapping, Mapping):
                raise TypeError(f"{label} must be a mapping, not {type(mapping).__name__}")
            if unknown := [name for name in mapping if name not in fn.arg_names]:
                raise ValueError(f"{label} names {unknown}, but {fn.__name__} takes {fn.arg_names}")
        self.fn = fn
        self.constants: dict[str, Any] = {}
        self.parameters: list[Parameter] = []
        self.promised: frozenset[str] = frozenset()
        """The parameters whose type ends in `:16`."""
        for declared in fn.params:
            name = declared.name
            type_ = signature.get(name, "constexpr")
            if type_ != "constexpr":
                if name in constants or declared.is_constexpr:
                    raise ValueError(f"{name!r} is a constant, so it cannot have type {type_!r}")
                self._add_parameter(name, type_)
            elif name in constants:
                self.constants[name] = constants[name]
            elif declared.has_default:
                self.constants[name] = declared.default
            else:
                raise ValueError(f"{name!r} needs a type in signature or a value in constants")

    def _add_parameter(self, name: str, type_: object) -> None:
        if not isinstance(type_, str):
            raise TypeError(f"signature[{name!r}] must be a string such as '*fp32', not {type_!r}")
        parameter = Parameter.parse(name, type_.removesuffix(f":{ALIGNMENT}"))
        if parameter.type != type_:
            if not (parameter.is_pointer or parameter.is_integer):
                raise ValueError(f"{parameter} is no pointer or integer, so it has no alignment")
            self.promised |= {name}
        self.parameters.append(parameter)

    def compile(
        self, target: str, specialisation: Specialisation, options: Mapping[str, int]
    ) -> tuple[Binary, str]:
        """The binary for `target`, and the suffix of its file."""
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend

        constants = {**self.constants, **specialisation.equal_to}
        taken = [each for each in self.parameters if each.name not in constants]
        types = dict.fromkeys(self.fn.arg_names, "constexpr")
        types.update({parameter.name: parameter.type for parameter in taken})
        attributes = {
            (index,): [["tt.divisibility", ALIGNMENT]]
            for index, name in enumerate(self.fn.arg_names)
            if name in specialisation.aligned
        }
        gpu = GPUTarget(*triton_target(target))
        source = ASTSource(self.fn, types, constants, attributes)
        with parsing.turn():
            compiled = triton.compile(source, target=gpu, options=dict(options))
        metadata = compiled.metadata._asdict()
        refuse_unsupported(metadata)
        binary = Binary(
            code=compiled.kernel,
            launcher=None,
            entry=metadata["name"],
            codes="".join(parameter.code for parameter in taken),
            num_warps=metadata["num_warps"],
            warp_size=metadata["warp_size"],
            shared=metadata["shared"],
            metadata={key: metadata[key] for key in ("triton_version", "num_stages")},
        )
        return binary, f".{make_backend(gpu).binary_ext}"


def loader_of(backend: Backend) -> KernelLoader:
    if backend.kernel_loader is None:
        raise DevStreamsError(f"the {backend.name} backend cannot load compiled kernels")
    return backend.kernel_loader


def compile_function(
    fn: Any,
    device: torch.device,
    *,
    signature: Mapping[str, str],
    constants: Mapping[str, Any] | None = None,
    num_warps: int = 4,
) -> LoadedBinary:
    """Compile `fn` for `device` and load it, for callers that check and order their launches."""
    backend, index = registry.resolve(device)
    device, loader = backend.devices[index], loader_of(backend)
    source = Source(fn, signature, constants)
    target = f"{backend.name}:{loader.architectures(device)[0]}"
    binary, _ = source.compile(target, Specialisation(source.promised), {"num_warps": num_warps})
    with DeviceGuard(backend, index):
        return loader.load(binary, device)
