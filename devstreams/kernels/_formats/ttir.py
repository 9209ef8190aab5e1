"""Reads a kernel's parameters, assumptions and outputs from the text of Triton's IR."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from devstreams.kernels._formats.parameters import Parameter

_ELEMENTS = {
    "f16": "fp16",
    "f32": "fp32",
    "f64": "fp64",
    "f8E4M3FN": "fp8e4nv",
    "f8E4M3FNUZ": "fp8e4b8",
    "f8E5M2": "fp8e5",
    "f8E5M2FNUZ": "fp8e5b16",
}
_VALUE = re.compile(r"%([\w$.-]+(?:#\d+)?)")
_DECLARATION = re.compile(r"%([\w$.-]+): ([^%]*)")
_ASSIGNMENT = re.compile(r"%([\w$.-]+) = %([\w$.-]+(?:#\d+)?)")
_OPERATION = re.compile(r'( *)(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_READS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_WRITES = re.compile(r"store|atomic|scatter|descriptor_reduce")
# Whatever these are given may be written out of our sight.
_OPAQUE = ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")


@dataclass(frozen=True)
class IrSignature:
    parameters: list[Parameter]
    multiple_of: dict[str, int]
    max_storage: dict[str, int]
    outputs: list[str]


def read(data: bytes, where: str) -> IrSignature:
    text = data.decode(errors="replace")
    header = re.search(r"tt\.func public @[\w$.]+\((.*)", text)
    if header is None or "tt.return" not in text:
        raise ValueError(f"{where} is truncated or holds no public function")
    parameters, multiple_of, max_storage = [], {}, {}
    for name, declared in _DECLARATION.findall(header[1]):
        parameters.append(Parameter.parse(name, _triton_type(declared), signless=True))
        if divisibility := re.search(r"tt\.divisibility = ([1-9]\d*)", declared):
            multiple_of[name] = int(divisibility[1])
        if bits := re.search(r"tt\.pointer_range = ([1-9]\d?)\b", declared):
            max_storage[name] = 2 ** (int(bits[1]) - 1) - 1
    written = _written(text[header.end() :].partition("tt.func ")[0])
    outputs = [each.name for each in parameters if each.is_pointer and each.name in written]
    return IrSignature(parameters, multiple_of, max_storage, outputs)


def _triton_type(declared: str) -> str:
    simple = re.match(r"(!tt\.ptr<)?(\w+)", declared)
    if simple is None:
        return declared.partition(" ")[0]
    return ("*" if simple[1] else "") + _ELEMENTS.get(simple[2], simple[2])


def _written(body: str) -> set[str]:
    """The values from which the address of some write derives. In doubt, a value is included."""
    sources: defaultdict[str, list[str]] = defaultdict(list)
    pending: list[str] = []
    # By indentation: the results and the carried values of the operation whose region is open.
    regions: dict[int, list[list[str]]] = {}
    for line in body.splitlines():
        operation = _OPERATION.match(line)
        if operation is None:
            continue
        indent, defined, name, rest = operation.groups()
        results, operands = _results(defined or ""), _VALUE.findall(rest)
        if name in ("scf.for", "scf.if"):
            carried = _ASSIGNMENT.findall(rest)[1:]  # The first is the loop's counter.
            regions[len(indent)] = [results, [inner for inner, _ in carried]]
            for result, (inner, initial) in zip(results, carried, strict=False):
                sources[result].append(initial)
                sources[inner].append(initial)
        elif name == "scf.yield" and len(indent) - 2 in regions:
            for receivers in regions[len(indent) - 2]:
                for receiver, operand in zip(receivers, operands, strict=False):
                    sources[receiver].append(operand)
        elif name.startswith(("scf.", "cf.")) or name in _OPAQUE:
            regions.pop(len(indent), None)
            pending += operands
        elif _WRITES.search(name):
            pending += operands[:1]
        elif name not in _READS:
            for result in results:
                sources[result] += operands
    written = set()
    while pending:
        value = pending.pop()
        written.add(value)
        pending += sources.pop(value, ())
    return written


def _results(defined: str) -> list[str]:
    """`%a:2` defines `a#0` and `a#1`."""
    results: list[str] = []
    for name, count in re.findall(r"%([\w$.-]+)(?::(\d{1,4}))?", defined):
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return results
