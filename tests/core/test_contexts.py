"""The current stream and device."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devstreams as ds


def test_with_selects_and_restores(ds_stream):
    default, other = ds.default_stream(), ds.Stream()
    assert ds.current_stream() == default
    with ds_stream as entered:
        assert entered is ds_stream
        with ds.stream(other):
            with ds_stream:
                assert ds.current_stream() == ds_stream
            assert ds.current_stream(other.device) == other
        with ds.stream(None):
            assert ds.current_stream() == ds_stream
    assert ds.current_stream() == default


def test_an_exception_restores(ds_stream):
    with pytest.raises(KeyError), ds_stream:
        raise KeyError
    assert ds.current_stream() == ds.default_stream()


def test_one_context_can_be_entered_twice(ds_stream):
    context = ds.stream(torch.Stream(**ds_stream.pack()._asdict()))
    with context:
        with context:
            pass
        assert ds.current_stream() == ds_stream
    assert ds.current_stream() == ds.default_stream()


def test_set_stream_lasts_until_the_block_ends(ds_stream):
    other = ds.Stream()
    with ds_stream:
        ds.set_stream(other)
        assert ds.current_stream() == other
    assert ds.current_stream() == ds.default_stream()


def test_torchs_own_selection_is_seen_and_undone(vendor, ds_stream):
    theirs = vendor.Stream()
    with ds_stream:
        vendor.set_stream(theirs)
        assert ds.current_stream() == theirs
    assert vendor.current_stream() == ds.default_stream()


def test_two_threads_in_one_stream_each_get_their_own_back(ds_stream):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def visit(before, inside, until, after):
        own = ds.Stream()
        ds.set_stream(own)
        assert before is None or before.wait(30)
        with ds_stream:
            inside.set()
            assert until.wait(30)
        after.set()
        return ds.current_stream() == own

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(visit, None, first_in, second_in, first_out)
        second = pool.submit(visit, first_in, second_in, first_out, threading.Event())
        assert (first.result(), second.result()) == (True, True)


def test_a_new_thread_starts_on_the_default_stream(ds_stream):
    with ds_stream, ThreadPoolExecutor(1) as pool:
        assert pool.submit(ds.current_stream, ds_stream.device).result() == ds.default_stream()


def test_exit_without_enter_raises(ds_stream, ds_device):
    for context in (ds_stream, ds.device(ds_device)):
        with pytest.raises(RuntimeError, match="has not entered"):
            context.__exit__(None, None, None)
    assert ds.current_stream() == ds.default_stream()


def test_awaiting_inside_with_raises_and_other_tasks_keep_their_stream(ds_backend):
    async def task(turns):
        with ds.Stream():
            for _ in range(turns):
                await asyncio.sleep(0)

    async def bystander():
        await asyncio.sleep(0)
        return ds.current_stream()

    async def main():
        return await asyncio.gather(task(1), task(3), bystander(), return_exceptions=True)

    *errors, stream = asyncio.run(main())
    for error in errors:
        assert isinstance(error, RuntimeError)
        assert "await" in str(error)
    assert stream == ds.current_stream() == ds.default_stream()


def test_awaiting_an_event_inside_with_raises_before_another_task_runs(ds_stream):
    async def main():
        with ds_stream, pytest.raises(RuntimeError, match="cannot await inside"):
            await ds_stream.record_event()
        with ds.current_stream():  # It changes nothing for other tasks.
            await ds_stream.record_event()

    asyncio.run(main())


def test_the_device_guard_is_reentrant(ds_device):
    for name in (ds_device, str(ds_device), ds_device.type, ds_device.index or 0, None):
        guard = ds.device(name)
        with guard as entered, guard:
            entered.set_index(0)
            assert ds.current_device() == ds_device
        with pytest.raises(RuntimeError, match="outside"):
            guard.set_index(0)


@pytest.mark.parametrize(
    ("device", "error"),
    [
        (99, ValueError),
        (256, ValueError),
        (-2, ValueError),
        ("tpu", ValueError),
        ("meta", ValueError),
        ("", ValueError),
        ("{}:99", ValueError),
        ("{}:256", ValueError),
        ("{}:x", ValueError),
        ("{}:", ValueError),
        (0.0, TypeError),
        (False, TypeError),
        ([0], TypeError),
    ],
)
def test_a_bad_device_changes_nothing(ds_backend, ds_stream, ds_device, device, error):
    device = device.format(ds_backend.name) if isinstance(device, str) else device
    calls = ds.Stream, ds.Event, ds.device, ds.current_stream, ds.default_stream, ds.get_backend
    with ds.device(0), ds_stream:
        for call in (*calls, ds_backend.synchronize, ds_backend.priority_range):
            with pytest.raises(error):
                call(device)
        assert (ds.current_stream(), ds.current_device()) == (ds_stream, ds_device)


def test_a_bad_index_leaves_the_guard_where_it_was(ds_device):
    with ds.device(ds_device) as guard:
        with pytest.raises(ValueError, match="no device 99"):
            guard.set_index(99)
        with pytest.raises(TypeError, match="index"):
            guard.set_index(None)
        assert ds.current_device() == ds_device


def test_minus_one_is_the_current_device_as_in_torch(ds_backend, ds_device):
    last = ds_backend.device_count() - 1
    for index in (0, last, 0):
        with ds.device(index), ds.device(-1):
            here = ds.current_device()
            assert (here.index or 0) == index
            assert ds.Stream(-1).device == ds.current_stream(-1).device == here
