"""Kernels for the simulated runtime: the C kernels of archives.py, in triton-ascend's layout."""

import archives
from runtimes.cann.controls import simulator

_C_TYPES = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}

# The compiler lays out the struct, so a wrong offset in the launcher gives wrong values.
_ENTRY = r"""
#include <stdlib.h>
typedef struct {{
    void *ffts, *lock, *workspace;
    {fields}
    uint32_t grid[3];
    void *printer;
}} Packed;

void entry(uint32_t block, Packed *packed, void *(*touch)(const void *, size_t)) {{
    if ((uintptr_t)packed->ffts >> 16 != 0xFF75 || packed->printer)
        abort();
    uint32_t *grid = packed->grid;
    uint32_t program[] = {{block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]}};
    void *arguments[] = {{{arguments}}};
    {name}(arguments, program, grid);
}}
"""


def members_for(name, source, signature, outputs, grid=None, **variant):
    """The members of an archive whose one kernel is `entry` in the C `source`."""
    simulator()
    folder = f"kernels/data/triton/{name}"
    description = {
        "format_version": 1,
        "parameters": [{"name": key, "type": type_} for key, type_ in signature.items()],
        "outputs": outputs,
        "constants": {"BLOCK": 256},
        "grid": grid,
        "variants": [
            {"target": "npu:Ascend910B1", "entry": "entry", "file": "k.npubin", **variant}
        ],
    }
    binary = archives.shared_object(source)
    return {f"{folder}/devstreams.json": description, f"{folder}/k.npubin": binary}


def members(name, grid=None, **variant):
    """The members of an archive with one of the kernels in `archives.SIGNATURES`."""
    signature = archives.SIGNATURES[name]
    fields, arguments = [], []
    for key, type_ in signature.items():
        if type_.startswith("*"):
            fields.append(f"void *{key}_;")
            arguments.append(f"packed->{key}_ ? touch(packed->{key}_, 1) : NULL")
        else:
            fields.append(f"{_C_TYPES.get(type_, 'int64_t')} {key}_;")
            arguments.append(f"&packed->{key}_")
    entry = _ENTRY.format(name=name, fields=" ".join(fields), arguments=", ".join(arguments))
    source = archives._KERNELS + entry
    return members_for(name, source, signature, archives.OUTPUTS[name], grid, **variant)
