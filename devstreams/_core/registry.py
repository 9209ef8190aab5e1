"""Finds backends by name or by device, and remembers why one cannot be used."""

from __future__ import annotations

import contextlib
import os
import threading
from importlib.metadata import EntryPoint, entry_points

import torch

from devstreams._core.arguments import describe
from devstreams._core.errors import BackendUnavailableError
from devstreams.backends.base import Backend, DeviceLike

ENTRY_POINT_GROUP = "devstreams.backends"
OVERRIDE_VARIABLE = "DEVSTREAMS_BACKEND"

_BUILT_IN = {
    name: EntryPoint(name, f"devstreams.backends.{name}:{name.title()}Backend", ENTRY_POINT_GROUP)
    for name in ("cuda", "rocm", "npu", "cpu")
}

# In our reason for a backend that a child process has lost, and in torch's for each accelerator.
_LOST = "forked"

_lock = threading.RLock()
_outside: dict[str, EntryPoint] | None = None
_registered: list[str] = []
# A backend, or the reason why it cannot be used.
_loaded: dict[str, Backend | str] = {}
# What `resolve` answered, by the default backend at the time, which decides what an index means.
_places: dict[tuple[Backend | None, object], tuple[Backend, int]] = {}

#: What the device `None` means, once that is known. Hot paths read it directly.
default: Backend | None = None


def names_an_index(device: DeviceLike) -> bool:
    """False for `None`, -1 and `"cuda"`, which mean whichever device is current."""
    if isinstance(device, str | torch.device):
        return ":" in str(device)
    return device is not None and device != -1


def _sources() -> dict[str, EntryPoint]:
    global _outside
    if _outside is None:
        _outside = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    return {**_BUILT_IN, **_outside, **_BUILT_IN}


def known_backends() -> list[str]:
    """Every name, usable or not, best first."""
    names = dict.fromkeys([*_registered, *_sources()])
    return sorted(names, key=lambda name: name == "cpu")


def probe(name: str) -> Backend | str:
    """The backend called `name`, or the reason why it cannot be used."""
    if name not in _loaded:
        with _lock:
            if name not in _loaded:
                _loaded[name] = _construct(_BUILT_IN.get(name) or _sources()[name])
    return _loaded[name]


def _construct(source: EntryPoint) -> Backend | str:
    try:
        backend = source.load()()
    except BackendUnavailableError as error:
        return str(error)
    except Exception as error:  # One broken backend must not take the others with it.
        return f"{source.value} raised {type(error).__name__}: {error}"
    return backend if isinstance(backend, Backend) else f"{source.value} is not a Backend"


def _first_usable(device_type: str | None = None) -> Backend | None:
    for name in known_backends():
        backend = probe(name)
        if isinstance(backend, Backend) and device_type in (None, backend.device_type):
            return backend
        if device_type is None and _LOST in str(backend):
            raise BackendUnavailableError(f"the {name} backend cannot be used: {backend}")
    return None


def available_backends() -> list[str]:
    """The names of the backends that can be used now, best first. `"cpu"` is always last.

    Where torch can count the devices without their driver, that is not started, so a process may
    fork after this. A driver that then fails to start takes its backend off the list.
    """
    return [name for name in known_backends() if _is_usable(name)]


def _is_usable(name: str) -> bool:
    with contextlib.suppress(Exception):  # The constructor finds the reason.
        if name not in _loaded and _sources()[name].load().is_present():
            return True
    return isinstance(probe(name), Backend)


def register_backend(backend: Backend) -> None:
    """Adds a backend that has no entry point, and makes it the default.

    Call it before any stream is made. `backend` is an instance of a `Backend` subclass, whose name
    no usable backend has. See `devstreams.backends.base`.
    """
    global default
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a devstreams.Backend, not {describe(backend)}")
    with _lock:
        if isinstance(_loaded.get(backend.name), Backend):
            raise ValueError(f"a backend called {backend.name!r} is already in use")
        _registered.insert(0, backend.name)
        _loaded[backend.name] = backend
        _places.clear()
        default = None


def default_backend() -> Backend:
    global default
    if default is None:
        name = os.environ.get(OVERRIDE_VARIABLE)
        try:
            default = named(name) if name else _first_usable() or named("cpu")
        except (ValueError, BackendUnavailableError) as error:
            raise type(error)(f"{OVERRIDE_VARIABLE}={name}: {error}" if name else error) from None
    return default


def named(name: str) -> Backend:
    """The backend for a backend's name or for one of torch's device types."""
    if default is not None and name == default.device_type:
        return default
    known = name in _loaded or name in _BUILT_IN or name in known_backends()
    found = probe(name) if known else None
    if isinstance(found, Backend):
        return found
    # Two backends may share a device type: torch calls an AMD GPU "cuda".
    if (backend := _first_usable(name)) is not None:
        return backend
    if found is None:
        raise ValueError(f"{name!r} is not a backend: choose from {', '.join(known_backends())}")
    raise BackendUnavailableError(f"the {name} backend cannot be used: {found}")


def with_code(device_code: int) -> Backend:
    """The backend for the `device_type` field of a stream."""
    if default is not None and default.device_code == device_code:
        return default
    chosen = default_backend() if os.environ.get(OVERRIDE_VARIABLE) else default
    candidates = [chosen, *map(probe, known_backends())]
    usable = [backend for backend in candidates if isinstance(backend, Backend)]
    for backend in usable:
        if backend.device_code == device_code:
            return backend
    codes = sorted({f"{backend.device_code} ({backend.name})" for backend in usable})
    raise ValueError(f"device_type is {device_code}, but those usable here are {', '.join(codes)}")


def resolve(device: DeviceLike) -> tuple[Backend, int]:
    """The backend and the index of a device, in any form that a user may write."""
    if device is None and default is not None:
        return default, default.get_device()
    # True and 1.0 hash as 1 does, so only exact types may look in the cache.
    cached = type(device) is torch.device or type(device) is int or type(device) is str
    if cached and (place := _places.get((default, device))):
        return place
    if isinstance(device, str | torch.device):
        backend = named(str(device).partition(":")[0])
    else:
        backend = default or default_backend()
    place = backend, backend.index_of(device)
    if cached and (names_an_index(device) or len(backend.devices) == 1):
        _places[default, device] = place
    return place


def get_backend(name_or_device: DeviceLike = None) -> Backend:
    """The `Backend` with this name, such as `"rocm"`, or of this device. None gives the default.

    One that cannot be used raises `BackendUnavailableError` with the reason, and an unknown name
    raises `ValueError` with those that are known.
    """
    return resolve(name_or_device)[0]


def _forget_accelerators() -> None:
    """A driver does not survive `fork`, so a child process has only the CPU, by its name."""
    global _lock, default
    _lock = threading.RLock()
    _places.clear()
    for name, backend in list(_loaded.items()):
        if isinstance(backend, Backend) and not backend.is_host:
            _loaded[name] = "it was initialised before this process was forked: use 'spawn'"
            backend.is_lost = True
            if backend is default:
                default = None


os.register_at_fork(after_in_child=_forget_accelerators)
