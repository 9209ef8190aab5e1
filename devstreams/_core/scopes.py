"""Each thread's stack of open `with` blocks, for streams and device guards alike."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from devstreams._core.per_thread import PerThread

if TYPE_CHECKING:
    from devstreams._core.stream import Stream

# A call that puts some state back: the function and its arguments.
Undo: TypeAlias = tuple[Callable[..., object], tuple[Any, ...]]
# The object that was entered, and how to leave it.
Block: TypeAlias = tuple[Any, Callable[..., object], tuple[Any, ...]]

# A block that we cannot see may never go back to a stream, so only the latest few are kept for one.
_UNSURE = 4


class ThreadState:
    """What one thread has selected, readable from others."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        #: The key that `set_stream` was last given, by device index and type.
        self.selected: dict[tuple[int, ...], tuple[int, ...]] = {}
        #: Others that may be current, or come back: `fork` and torch's own calls leave no trace.
        self.unsure: dict[tuple[int, ...], collections.deque[tuple[int, ...]]] = {}


_states: set[weakref.ref[ThreadState]] = set()


class _Local(threading.local):
    #: Whether this thread is joining a dropped branch, where an exception would reach nobody.
    dropping = False

    @PerThread
    def state(self) -> ThreadState:
        state = ThreadState()
        _states.add(weakref.ref(state, _states.discard))
        return state

    @PerThread
    def blocks(self) -> list[Block]:
        return self.state.blocks

    @PerThread
    def selected(self) -> dict[tuple[int, ...], tuple[int, ...]]:
        return self.state.selected


local = _Local()


def in_turn(*steps: Undo) -> None:
    """Runs every step, even if one raises."""
    with contextlib.ExitStack() as stack:
        for undo, arguments in reversed(steps):
            stack.callback(undo, *arguments)


def _remember(*key: int) -> None:
    local.selected[key[1:]] = key


def _keep_aside(key: tuple[int, ...]) -> None:
    keys = local.state.unsure.setdefault(key[1:], collections.deque(maxlen=_UNSURE))
    if key not in keys:
        keys.append(key)


def note_selection(stream: Stream) -> None:
    """Called before `set_stream`: the innermost stream block of its backend is to undo it."""
    key, selected = stream._key, local.selected
    device = key[1:]
    earlier = selected.get(device, key)
    if earlier != key and earlier[0] and earlier != stream._get(key[1]):
        _keep_aside(earlier)
    if local.blocks:
        _undo_at_exit(stream)
    selected[device] = key


def _undo_at_exit(stream: Stream) -> None:
    blocks, key = local.blocks, stream._key
    for position in reversed(range(len(blocks))):
        owner, undo, arguments = blocks[position]
        if getattr(owner, "_key", (None,))[-1] != key[2]:
            continue
        steps = arguments if undo is in_turn else ((undo, arguments),)
        if not any(step[0] is _remember and step[1][1:] == key[1:] for step in steps):
            outside = local.selected.get(key[1:], (0, *key[1:]))
            steps = ((_remember, outside), (stream._select, stream._get(key[1])), *steps)
            blocks[position] = owner, in_turn, steps
        break


def leave_out_of_order(owner: object, popped: Block | None, error: object) -> None:
    """Puts back the innermost block, and closes `owner`'s, in which `error` was raised, instead."""
    blocks = local.blocks
    if popped is not None:
        blocks.append(popped)
    for position in reversed(range(len(blocks) - 1)):
        if blocks[position][0] is owner:
            if isinstance(error, KeyboardInterrupt):  # It came as an inner block began or ended.
                steps = [block[1:] for block in reversed(blocks[position:])]
                del blocks[position:]
                in_turn(*steps)
                return
            _, undo, arguments = blocks.pop(position)
            # The next block would restore this one's state, so it inherits the way back.
            inner, *inner_undo = blocks[position]
            blocks[position] = inner, in_turn, (tuple(inner_undo), (undo, arguments))
            raise RuntimeError(
                f"`with {owner!r}` ended while `with {inner!r}`, which began later, was still "
                "open. The current stream and device belong to the thread, so do not `await` or "
                "`yield` inside such a block: pass stream=, or use fork"
            )
    if not isinstance(error, BaseException):
        raise RuntimeError(f"{owner!r} was left, but this thread has not entered it")


def _restored_by(undo: object, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if undo is in_turn:
        for step in arguments:
            yield from _restored_by(*step)
    else:
        yield arguments


def note_drop(key: tuple[int, ...], *, current: bool) -> None:
    """Keeps a dropped stream from other threads, if this one may use it once its blocks end."""
    for owner, undo, arguments in reversed(local.blocks):
        if key in _restored_by(undo, arguments):
            current = True
        elif getattr(owner, "_key", None) == key:
            current = False
    if current and local.selected.get(key[1:]) != key:
        _keep_aside(key)


def forget_unsure(current: tuple[int, ...]) -> None:
    """Takes it that no unseen block is open on the device whose current stream this is."""
    if current in local.state.unsure.pop(current[1:], ()):
        _keep_aside(current)


def keys_in_use() -> set[tuple[Any, ...]]:
    """The key of each stream that is current on some thread, or will be when a block ends."""
    keys: set[tuple[Any, ...]] = set()
    for reference in list(_states):
        if (state := reference()) is not None:
            keys.update(state.selected.copy().values(), *state.unsure.copy().values())
            for owner, undo, arguments in state.blocks.copy():
                keys.add(getattr(owner, "_key", ()))
                keys.update(_restored_by(undo, arguments))
    return keys
