"""Chooses which variants of a kernel to compile.

The JIT compiles one binary for each pattern of arguments that it meets: which pointers and integers
are multiples of 16, which integers are 1 and which pointers are None. An archive cannot hold them
all, so it holds the common ones, those of the user's examples, and one that assumes nothing.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from devstreams.kernels._compile import parsing
from devstreams.kernels._compile.compiler import Source, Specialisation
from devstreams.kernels._formats.parameters import ALIGNMENT

_MAX_OPTIONAL = 4
# Each costs up to a second to compile. The user's examples come on top.
_MAX_VARIANTS = 32


def choose(
    source: Source,
    examples: Iterable[Sequence[object]],
    compile_: Callable[[Specialisation], bytes],
) -> list[Specialisation]:
    """The specialisations in the order that a launch tries them; the last is the general one."""
    declared = {each.name: each for each in source.fn.params}
    free = [each for each in source.parameters if not declared[each.name].do_not_specialize]
    integers = [each.name for each in free if each.is_integer]
    pointers = frozenset(each.name for each in free if each.is_pointer)
    fixed = {name for name, each in declared.items() if each.do_not_specialize_on_alignment}
    alignable = pointers.union(integers) - fixed
    # A constant 1 has lost its type, so the JIT never makes one of `n: tl.int64`.
    may_be_one = {name for name in integers if not declared[name].annotation} - source.promised

    def allowed(
        aligned: Iterable[str], ones: Iterable[str], nones: Iterable[str] = ()
    ) -> Specialisation:
        multiples = alignable.intersection(aligned).difference(ones) | source.promised
        none = frozenset(nones)
        return Specialisation(multiples - none, frozenset(may_be_one.intersection(ones)), none)

    code = functools.cache(functools.partial(_attempt, compile_))
    chosen = []
    for index, example in enumerate(examples):
        pattern = _pattern(source, index, example)
        chosen += [allowed(*pattern), allowed((), (), nones=pattern[2])]
    absent_sets = _absent_sets(source)
    compile_(allowed((), ()))  # Unlike a guess, the general variant has to compile.

    strides = _strides(integers)
    unit = {run[-1] for run in strides}
    transposed = [unit ^ {*run[-2:]} for run in strides]
    if code(allowed(alignable, unit)) is None:
        # `stride.to(tl.int64)` fails on a constant.
        may_be_one -= {name for run in strides for name in run if not code(allowed((), {name}))}
    # An integer whose alignment changes nothing, such as a seed, must not keep a launch from the
    # best variant.
    others = [name for name in integers if not any(name in run for run in strides)]
    best = code(allowed(alignable, unit))
    sizes = [name for name in others if code(allowed(alignable - {name}, unit)) != best]
    aligned = alignable.difference(others).union(sizes)
    one_odd = [aligned - {name} for name in sizes]

    # What is aligned and what is 1, in the order of how much each is needed.
    patterns: list[tuple[Iterable[str], Iterable[str]]] = [
        ((), ()),
        (aligned, unit),
        (pointers, unit),
        ((), unit),
        (aligned, ()),
        (aligned - pointers, unit),
        (aligned.difference(sizes), unit),
        *((each, unit) for each in one_odd),
        *itertools.product((aligned, pointers, *one_odd), transposed),
    ]
    for nones in absent_sets:
        distinct = dict.fromkeys(allowed(*each, nones) for each in patterns)
        chosen += itertools.islice(filter(code, distinct), _MAX_VARIANTS // len(absent_sets))
    # Whatever assumes more comes first, or it would never be reached.
    return sorted(
        dict.fromkeys(chosen),
        key=lambda each: (-len(each.nones), -len(each.ones), -len(each.aligned)),
    )


def required_pointers(
    source: Source, chosen: Sequence[Specialisation], compile_: Callable[[Specialisation], bytes]
) -> list[str]:
    """The pointers for which the JIT would refuse None, with or without the optional ones."""
    optional = frozenset().union(*(each.nones for each in chosen))
    contexts = {frozenset(), chosen[0].nones}
    return [
        name
        for name in (each.name for each in source.parameters if each.is_pointer)
        if name not in optional
        and not any(_attempt(compile_, Specialisation(nones=each | {name})) for each in contexts)
    ]


def _attempt(compile_: Callable[[Specialisation], bytes], guess: Specialisation) -> bytes | None:
    """The binary, or None if the function was not written for such arguments."""
    from triton.compiler import CompilationError

    try:
        return compile_(guess)
    except CompilationError:
        return None


def _pattern(
    source: Source, index: int, example: Sequence[object]
) -> tuple[list[str], list[str], list[str]]:
    """The names of an example's arguments that are aligned, that are 1, and that are None."""
    if not isinstance(example, tuple | list) or len(example) != len(source.parameters):
        wanted = ", ".join(map(str, source.parameters))
        raise TypeError(f"examples[{index}] must be a tuple of the arguments ({wanted})")
    aligned, ones, nones = [], [], []
    for parameter, value in zip(source.parameters, example, strict=True):
        if not parameter.is_pointer:
            number = parameter.scalar()(value)
        elif isinstance(value, torch.Tensor):
            # Storages are aligned, so the offset decides; a meta tensor has one too.
            number = int(value.storage_offset()) * value.element_size()
        elif value is None:
            nones.append(parameter.name)
            continue
        else:
            raise TypeError(f"{parameter} takes a tensor or None, not {type(value).__name__}")
        if number % ALIGNMENT == 0:
            aligned.append(parameter.name)
        elif number == 1:
            ones.append(parameter.name)
    return aligned, ones, nones


def _strides(integers: Sequence[str]) -> list[list[str]]:
    """Guess each tensor's strides from their names: `stride_am` and `stride_ak` belong together.

    The last is 1 in a contiguous tensor, and the one before it in a transposed one. A wrong guess
    costs an unused binary. A right one makes a matrix product many times faster.
    """
    strides = [name for name in integers if "stride" in name]

    def tensor(name: str) -> str:
        rest = re.sub(r"_?stride_?", "_", name).strip("_")
        return rest.rpartition("_")[0] or rest[:-1]

    runs = [list(run) for _, run in itertools.groupby(strides, tensor)]
    return [run for run in runs if len(run) > 1]


def _absent_sets(source: Source) -> list[tuple[str, ...]]:
    """Each subset of the pointers that the function compares with None.

    Triton settles `bias is None` while compiling, so a null pointer would not take that branch.
    """
    compared = _compared_with_none(source.fn, {})
    optional = [
        each.name for each in source.parameters if each.is_pointer and each.name in compared
    ]
    if len(optional) > _MAX_OPTIONAL:
        raise ValueError(
            f"{source.fn.__name__} compares {optional} with None, but at most {_MAX_OPTIONAL} "
            "pointers can be optional: fix the absent ones, as in constants={name: None}"
        )
    sizes = range(len(optional) + 1)
    return [subset for size in sizes for subset in itertools.combinations(optional, size)]


def _compared_with_none(fn: Any, known: dict[int, set[str]]) -> set[str]:
    """The names that `fn` compares with None, itself or through the functions that it calls."""
    from triton import JITFunction

    if id(fn) in known:
        return known[id(fn)]
    compared = known[id(fn)] = set()
    with parsing.turn():
        tree = fn.parse()
    for node in ast.walk(tree):
        found: list[ast.expr] = []
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            if any(isinstance(side, ast.Constant) and side.value is None for side in sides):
                found = sides
        elif isinstance(node, ast.Call):
            first, *attributes = ast.unparse(node.func).split(".")
            callee = fn.get_capture_scope().get(first)
            for attribute in attributes:
                callee = getattr(callee, attribute, None)
            if isinstance(callee, JITFunction):
                passed = dict(zip(callee.arg_names, node.args, strict=False))
                passed.update({keyword.arg: keyword.value for keyword in node.keywords})
                found = [passed[name] for name in _compared_with_none(callee, known) & {*passed}]
        compared |= {each.id for each in found if isinstance(each, ast.Name)}
    return compared
