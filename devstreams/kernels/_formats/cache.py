"""Reads a folder from Triton's cache: `<name>.json`, `<name>.ttir` and the binary."""

from __future__ import annotations

import posixpath

from devstreams.backends.base import KernelLoader
from devstreams.backends.base.targets import backend_name
from devstreams.kernels._formats import ttir
from devstreams.kernels._formats.description import Description, Variant
from devstreams.kernels._formats.files import Files


def find(files: Files) -> list[tuple[str, str]]:
    """The name of each kernel, and the path of its files without their suffix."""
    stems = [member.removesuffix(".ttir") for member in files if member.endswith(".ttir")]
    return [(posixpath.basename(stem), stem) for stem in stems]


def read(files: Files, stem: str, loader: KernelLoader) -> Description:
    metadata = files.read_json(f"{stem}.json")
    signature = ttir.read(files.read(f"{stem}.ttir"), f"{stem}.ttir")
    hidden = loader.hidden_parameters(metadata.fields)
    parameters = signature.parameters[: len(signature.parameters) - hidden]
    if [each.type for each in signature.parameters[len(parameters) :]] != ["i32"] * hidden:
        raise ValueError(f"{stem}.ttir lacks the {hidden} last parameters that {stem}.json names")
    target = metadata.record("target")
    variant = Variant(
        backend=backend_name(target.get("backend", str)),
        architecture=str(target.fields.get("arch") or "") or None,
        file=stem + loader.suffix,
        launcher=loader.launcher_suffix and stem + loader.launcher_suffix,
        entry=metadata.get("name", str),
        num_warps=metadata.size("num_warps", 0, 4),
        warp_size=metadata.size("warp_size", 0, None),
        shared=metadata.size("shared", 0, 0),
        multiple_of=signature.multiple_of,
        max_storage=signature.max_storage,
        metadata=metadata.fields,
    )
    return Description(
        name=posixpath.basename(stem),
        parameters=parameters,
        outputs=signature.outputs,
        variants=[variant],
        # The JIT compiles None in, so each pointer that remains was a tensor.
        required=[each.name for each in parameters if each.is_pointer],
    )
