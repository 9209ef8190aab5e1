"""Pairs the tensors of two nests, and says where each pair was found."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
import reprlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import torch

from devstreams._copies.wrappers import inner_pairs
from devstreams._core import containers
from devstreams._core.containers import PLAIN, SCALARS
from devstreams._core.private import view_base

#: A tensor, or containers of tensors at any depth: a list, a state dict, a dataclass.
Nest: TypeAlias = Any
#: The steps to an item: each a container and a key or a position in it.
_Path: TypeAlias = tuple[tuple[object, object], ...]


class _Run(NamedTuple):
    """The pairs from `start` on lie in one container, at these keys."""

    start: int
    path: _Path
    container: object
    keys: Sequence[object]


def _text(path: _Path) -> str:
    steps = (
        f".{key}" if isinstance(key, str) and not isinstance(container, Mapping) else f"[{key!r}]"
        for container, key in path
    )
    return "".join(steps) or "the top"


class Pairs:
    """`dsts[i]` is to be written with `srcs[i]`. Two wrappers give the tensors inside them."""

    def __init__(self, dst: object, src: object) -> None:
        self.dsts: list[torch.Tensor] = []
        self.srcs: list[torch.Tensor] = []
        #: Those of the destination's whose tensors are listed in their place.
        self.wrappers: list[torch.Tensor] = []
        self._runs: list[_Run] = []
        self._add(dst, src, ())

    def where(self, position: int) -> str:
        """The path of a pair, such as `['layers'][3].weight`."""
        run = self._runs[bisect.bisect(self._runs, position, key=lambda run: run.start) - 1]
        step = ((run.container, run.keys[position - run.start]),) if run.keys else ()
        return _text(run.path + step)

    def located(self, error: Exception, position: int) -> Exception:
        """The same error, with the path of the pair that it is about."""
        return type(error)(f"at {self.where(position)}: {error}")

    @contextlib.contextmanager
    def naming(self, position: int) -> Iterator[None]:
        """A context in which refusals are `located`."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise self.located(error, position) from None

    def check_writable(self) -> None:
        """Refuses what `copy_` would, which is by then too late for the other pairs."""
        dsts = self.dsts
        if not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, dsts)):
            refusal = ValueError("dst can be written only in inference mode")
            raise self.located(refusal, [dst.is_inference() for dst in dsts].index(True))
        for position, dst in enumerate(dsts if torch.is_grad_enabled() else ()):
            if dst.requires_grad and (dst.is_leaf or getattr(view_base(dst), "is_leaf", False)):
                refusal = ValueError(
                    "dst is a leaf that requires grad, or a view of one: copy under torch.no_grad()"
                )
                raise self.located(refusal, position)

    def _add(self, dst: Any, src: Any, path: _Path) -> None:
        if isinstance(dst, torch.Tensor) and isinstance(src, torch.Tensor):
            self._runs.append(_Run(len(self.dsts), path, None, ()))
            if inner := inner_pairs(dst, src):
                self.wrappers.append(dst)
            for written, read in inner or [(dst, src)]:
                self.dsts.append(written)
                self.srcs.append(read)
            return
        _refuse_if_inside(dst, path)
        sides = [None if type(side) in SCALARS else containers.opened(side) for side in (dst, src)]
        if sides[0] is None or sides[1] is None or isinstance(dst, Set) or isinstance(src, Set):
            _refuse_unless_ignorable(dst, src, path)
            return
        keys, dsts, srcs = _aligned(dst, sides[0][0], src, sides[1][0], path)
        if PLAIN.issuperset(map(type, itertools.chain(dsts, srcs))):
            self._runs.append(_Run(len(self.dsts), path, dst, keys))
            self.dsts += dsts
            self.srcs += srcs
            return
        for key, written, read in zip(keys, dsts, srcs, strict=True):
            self._add(written, read, (*path, (dst, key)))


class Gathered(Pairs):
    """Pairs whose sources were picked out of `value`, in which their paths are found."""

    def __init__(self, dsts: list[torch.Tensor], srcs: list[torch.Tensor], value: object) -> None:
        super().__init__(dsts, srcs)
        self._value = value

    def where(self, position: int) -> str:
        wanted = self.srcs[position]
        return next(_text(path) for path, item in _walk(self._value, ()) if item is wanted)


def refuse_a_cycle(value: object) -> None:
    collections.deque(_walk(value, ()), 0)


def _walk(value: object, path: _Path) -> Iterator[tuple[_Path, object]]:
    _refuse_if_inside(value, path)
    yield path, value
    if type(value) not in SCALARS and (found := containers.opened(value)) is not None:
        keys = containers.keys_of(value) or range(len(found[0]))
        for key, item in zip(keys, found[0], strict=True):
            yield from _walk(item, (*path, (value, key)))


def _refuse_if_inside(value: object, path: _Path) -> None:
    if any(container is value for container, _ in path):
        raise ValueError(f"at {_text(path)}: the container contains itself") from None


def _refuse_unless_ignorable(dst: object, src: object, path: _Path) -> None:
    """Numbers, strings and other objects without tensors are left as they are."""
    if path and not containers.tensors_in((dst, src), attributes=True):
        return
    raise TypeError(
        f"at {_text(path)}: dst must be a tensor or an ordered container, and src the same, but "
        f"they are of types {type(dst).__name__} and {type(src).__name__}"
    )


def _aligned(
    dst: object, dsts: list[Any], src: object, srcs: list[Any], path: _Path
) -> tuple[Sequence[object], list[Any], list[Any]]:
    """The keys of two containers, and the items of both in that order."""
    keys, src_keys = containers.keys_of(dst), containers.keys_of(src)
    if keys is None and src_keys is None and len(dsts) == len(srcs):
        return range(len(dsts)), dsts, srcs
    if keys is None or src_keys is None:
        raise ValueError(
            f"at {_text(path)}: dst is a {type(dst).__name__} of {len(dsts)}, but src is a "
            f"{type(src).__name__} of {len(srcs)}"
        )
    if keys == src_keys:
        return keys, dsts, srcs
    by_key = dict(zip(src_keys, srcs, strict=True))
    for name, mine, its in (("dst", keys, by_key), ("src", src_keys, set(keys))):
        if only := [key for key in mine if key not in its]:
            raise ValueError(f"at {_text(path)}: only {name} has {_KEYS.repr(only)}")
    return keys, dsts, [by_key[key] for key in keys]


_KEYS = reprlib.Repr()
_KEYS.maxstring = 200
