"""Reads the Triton nodes of a `.pt2` archive from `torch.export.save`."""

from __future__ import annotations

import base64
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from devstreams.backends.base import KernelLoader
from devstreams.kernels._formats import cache
from devstreams.kernels._formats.description import Description, Variant, as_grid
from devstreams.kernels._formats.files import KERNELS_FOLDER, MAX_MEMBER_BYTES, Files, Record
from devstreams.kernels._formats.parameters import Parameter

_SETTINGS = {"name", "grid", "output_indices", "num_warps", "shared_memory_bytes"}
_SETTINGS |= {"kernel_param_names", "kernel_param_types", "num_cpu_threads"}
_LITERALS = ("as_int", "as_float", "as_bool", "as_none")


@dataclass(frozen=True)
class _Argument:
    name: str
    kind: str
    value: Any


@dataclass(frozen=True)
class Node:
    """One launch in the graph."""

    top: str
    label: str
    arguments: Sequence[_Argument]
    settings: Record
    torch_version: str | None

    @property
    def name(self) -> str:
        return self.settings.get("name", str)

    @property
    def function(self) -> str:
        """Torch names a kernel `<function>_<hash>`."""
        return self.name.rpartition("_")[0] or self.name


def find(files: Files) -> list[Node]:
    nodes: list[Node] = []
    for member in files:
        if found := re.fullmatch(r"(.*/|)models/[^/]+\.json", member):
            model = files.read_json(member, MAX_MEMBER_BYTES)
            graph = model.record("graph_module").record("graph")
            nodes += _nodes(graph, found[1], model.get("torch_version", str, None))
    return nodes


def _nodes(graph: Record, top: str, torch_version: str | None) -> list[Node]:
    nodes = []
    for node in graph.records("nodes"):
        is_triton = node.get("target", str).endswith("triton_kernel_wrapper_functional")
        arguments, settings = [], {}
        for entry in node.records("inputs"):
            argument = _argument(entry)
            if argument.kind == "as_graph":
                branch = Record(argument.value, entry.where).record("graph")
                nodes += _nodes(branch, top, torch_version)
            # A parameter may share a setting's name, but is then marked as positional (1).
            elif argument.name in _SETTINGS and entry.fields.get("kind") != 1:
                # A grid that depends on the inputs' shapes is left for each launch to give.
                if argument.kind != "as_sym_ints":
                    settings[argument.name] = argument.value
            elif entry.fields.get("kind") != 2:
                arguments.append(argument)
        if is_triton:
            label = node.get("name", str, node.where)
            nodes.append(Node(top, label, arguments, Record(settings, node.where), torch_version))
    return nodes


def _argument(entry: Record) -> _Argument:
    union = entry.get("arg", dict)
    if len(union) != 1:
        raise ValueError(f"{entry.where} must hold one value, not {len(union)}")
    [(kind, value)] = union.items()
    if kind == "as_none":
        value = None
    elif kind == "as_float" and isinstance(value, str):
        value = float(value)  # "Infinity" and "NaN"
    return _Argument(entry.get("name", str, ""), kind, value)


def read(files: Files, node: Node, backend: str, loader: KernelLoader) -> Description:
    stem = _binary_stem(files, node, loader)
    settings = node.settings
    # Triton's own files, where they were copied in, say what the node does not.
    ttir = f"{posixpath.dirname(stem)}/{node.function}"
    compiled = cache.read(files, ttir, loader) if f"{ttir}.ttir" in files else None
    if compiled is None and loader.needs_metadata:
        raise ValueError(
            f"nothing says how {stem}{loader.suffix} is launched: put {node.function}.ttir and "
            ".json from Triton's cache beside it"
        )
    declared = _declared(node, compiled)
    given = _match(node.arguments, declared)
    # Triton compiles in an argument that is None or 1, and calls its type "constexpr".
    parameters = [Parameter.parse(*each) for each in declared.items() if each[1] != "constexpr"]
    names = [parameter.name for parameter in parameters]
    bound = {
        name: argument.value
        for name, argument in zip(given, node.arguments, strict=True)
        if name in names and argument.kind in _LITERALS
    }
    indices = settings.items("output_indices", int)
    if not all(0 <= index < len(given) for index in indices):
        raise ValueError(f"output_indices {indices} do not fit the node's {len(given)} arguments")

    if compiled is None:
        variant = _unrecorded_variant(node, parameters, bound, backend, loader)
    else:
        variant = compiled.variants[0]
        if [parameter.name for parameter in compiled.parameters] != names:
            raise ValueError(f"the node has parameters {names}, but {ttir}.ttir has others")
    threads = settings.size("num_cpu_threads", 0, None)
    variant = replace(
        variant,
        file=stem + loader.suffix,
        launcher=loader.launcher_suffix and stem + loader.launcher_suffix,
        metadata={
            **variant.metadata,
            "num_cpu_threads": threads,
            "torch_version": node.torch_version,
        },
    )
    grid = settings.items("grid", int, None)
    return Description(
        name=node.function,
        parameters=parameters,
        outputs=[given[index] for index in indices],
        variants=[variant],
        grid=None if grid is None else as_grid(grid),
        bound=bound,
        required=[each.name for each in parameters if each.is_pointer and each.name not in bound],
    )


def _binary_stem(files: Files, node: Node, loader: KernelLoader) -> str:
    folder = f"{node.top}{KERNELS_FOLDER}/{node.name}"
    if re.search(r"[/\\]", node.name) or node.name == "..":
        raise ValueError(f"the kernel name {node.name!r} leaves the folder {KERNELS_FOLDER}")
    for name in (node.name, node.function):
        if f"{folder}/{name}{loader.suffix}" in files:
            return f"{folder}/{name}"
    held = [posixpath.basename(member) for member in files if member.startswith(f"{folder}/")]
    if held:
        raise ValueError(f"{folder} has no {loader.suffix} file; it has {', '.join(held)}")
    digest = node.name.rpartition("_")[2]
    source = "the kernel's folder"
    if re.fullmatch(r"[0-9a-f]{64}", digest):
        source = f"the folder {base64.b32encode(bytes.fromhex(digest)).decode().rstrip('=')}"
    raise ValueError(
        f"it names the kernel {node.function} but holds no binary, as torch.export.save leaves "
        f"them out: load {source} of Triton's cache, or copy its files into {folder}/"
    )


def _declared(node: Node, compiled: Description | None) -> dict[str, str]:
    """The type of each parameter, by name and in order."""
    types = node.settings.items("kernel_param_types", str, None)
    if types is not None and all(types):
        unnamed = [f"arg{index}" for index in range(len(types))]
        names = node.settings.items("kernel_param_names", str, unnamed)
        if len(set(names)) != len(names) or len(names) != len(types):
            raise ValueError(f"the node has parameters {names} for the types {types}")
        return dict(zip(names, types, strict=True))
    if compiled is None:
        raise ValueError(
            f"the node of {node.function} has no kernel_param_types, so its arguments cannot be "
            f"packed: put {node.function}.ttir and .json from Triton's cache beside the binary"
        )
    return {parameter.name: parameter.type for parameter in compiled.parameters}


def _match(arguments: Sequence[_Argument], declared: Mapping[str, str]) -> list[str]:
    """The parameter that each of the node's arguments is for, or "" if that does not matter."""
    if all(argument.name in declared for argument in arguments):
        return [argument.name for argument in arguments]
    # Torch 2.11 names no argument and leaves out those that are constants of the model.
    pointers = [name for name, type_ in declared.items() if type_.startswith("*")]
    tensors = [index for index, each in enumerate(arguments) if each.kind == "as_tensor"]
    if len(arguments) == len(declared):
        names = list(declared)
        if all(names[index] in pointers for index in tensors):
            return names
    others = [name for name in declared if name not in pointers]
    has_literals = any(argument.kind in _LITERALS for argument in arguments)
    if len(tensors) != len(pointers) or (has_literals and len(arguments) != len(declared)):
        kinds = [argument.kind.removeprefix("as_") for argument in arguments]
        raise ValueError(f"the node's arguments {kinds} do not fit the parameters {declared}")
    pointer, other = iter(pointers), iter(others if has_literals else ())
    return [next(pointer if each.kind == "as_tensor" else other, "") for each in arguments]


def _unrecorded_variant(
    node: Node,
    parameters: Sequence[Parameter],
    bound: Mapping[str, object],
    backend: str,
    loader: KernelLoader,
) -> Variant:
    """The JIT specialised the binary on arguments that we cannot see, so expect the most."""
    passed = [parameter for parameter in parameters if parameter.name not in bound]
    most = loader.assumed_storage
    return Variant(
        backend=backend,
        architecture=None,
        file="",
        entry=node.function,
        num_warps=node.settings.size("num_warps", 0, 4),
        warp_size=None,
        shared=node.settings.size("shared_memory_bytes", 0, 0),
        multiple_of={
            parameter.name: loader.assumed_multiple
            for parameter in passed
            if parameter.is_pointer or parameter.is_integer
        },
        max_storage={each.name: most for each in passed if each.is_pointer} if most else {},
    )
