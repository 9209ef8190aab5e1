"""Runs a test once per backend. Torch is imported only when a test uses these fixtures."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

import devstreams as ds

if TYPE_CHECKING:
    import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devstreams")
    group.addoption(
        "--ds-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="run on this backend only, and fail if it is unusable; repeat it for several",
    )
    group.addoption(
        "--ds-check-races",
        action="store_true",
        help="run every test that uses a ds_ fixture under devstreams.check_races",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ds_backends(*names): run on these backends only")
    config.addinivalue_line(
        "markers", "ds_no_race_check(reason): leave this test out of --ds-check-races"
    )


def _chosen(config: pytest.Config) -> list[str]:
    return [name for value in config.getoption("--ds-backend") for name in value.split(",")]


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    for name in _chosen(session.config):
        try:
            found = ds.get_backend(name).name
        except (ValueError, ds.BackendUnavailableError) as error:
            raise pytest.UsageError(f"--ds-backend={name}: {error}") from None
        if found != name:
            raise pytest.UsageError(f"--ds-backend={name}: that backend is called {found} here")


def _names_for(node: pytest.Item) -> list[object]:
    """The backends that a test runs on, or one skipped parameter if there are none."""
    from devstreams._core.registry import known_backends

    known, marker = known_backends(), node.get_closest_marker("ds_backends")
    allowed = marker.args if marker else known
    if unknown := [name for name in allowed if name not in known]:
        pytest.fail(f"ds_backends names {unknown}, but the backends are {known}", pytrace=False)
    chosen = _chosen(node.config) or known
    skip = pytest.mark.skip(reason=f"runs only on {', '.join(allowed)}")
    names: list[object] = [name for name in known if name in allowed and name in chosen]
    return names or [pytest.param("none", marks=skip)]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_ds_backend_name" in metafunc.fixturenames:
        metafunc.parametrize("_ds_backend_name", _names_for(metafunc.definition))


def pytest_runtest_setup(item: pytest.Item) -> None:
    """A marked test that takes none of the fixtures runs once, if one of its backends is here."""
    marker = item.get_closest_marker("ds_backends")
    if marker is None or "_ds_backend_name" in getattr(item, "fixturenames", ()):
        return
    from devstreams._core.registry import probe

    names = [name for name in _names_for(item) if isinstance(name, str)]
    if not any(isinstance(probe(name), ds.Backend) for name in names):
        pytest.skip(f"runs only on {', '.join(marker.args)}")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Around the call and not in a fixture, so that a race on another thread fails the test."""
    wanted = item.config.getoption("--ds-check-races") and "ds_backend" in getattr(
        item, "fixturenames", ()
    )
    if not wanted or item.get_closest_marker("ds_no_race_check"):
        return (yield)
    with ds.check_races():
        return (yield)


@pytest.fixture
def _ds_backend_name() -> str:
    pytest.fail("a ds_ fixture must be an argument, so that the test can run once per backend")


@pytest.fixture
def ds_backend(_ds_backend_name: str) -> Iterator[ds.Backend]:
    """Each backend in turn. During the test it is what the device `None` means."""
    from devstreams._core import registry

    backend = registry.probe(_ds_backend_name)
    if isinstance(backend, str):
        pytest.skip(f"the {_ds_backend_name} backend cannot be used: {backend}")
    previous, registry.default = registry.default, backend
    try:
        # Whatever the test selects is undone, and its work does not run into the next test.
        with ds.current_stream():
            yield backend
        for index in range(backend.device_count()):
            if any(stream.device_index == index for stream in list(backend.streams.values())):
                backend.synchronize(index)
        backend.synchronize()
    finally:
        registry.default = previous


@pytest.fixture
def ds_device(ds_backend: ds.Backend) -> torch.device:
    """The current device of each backend."""
    return ds_backend.devices[ds_backend.index_of(None)]


@pytest.fixture
def ds_stream(ds_device: torch.device) -> ds.Stream:
    """A new stream on each backend."""
    return ds.Stream(ds_device)
