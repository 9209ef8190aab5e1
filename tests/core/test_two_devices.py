"""What one device cannot show: guards, waits, copies and stream lists across devices."""

import contextlib
import threading

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall

STALL = 0.05


@pytest.fixture(autouse=True)
def devices(ds_backend):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    with ds.default_stream(1), ds.default_stream(0):
        yield [ds.default_stream(index).device for index in range(2)]


@pytest.fixture
def a0(devices):
    return ds.Stream(0)


@pytest.fixture
def b1(devices):
    return ds.Stream(1)


def state():
    return ds.current_device().index, ds.current_stream(0), ds.current_stream(1)


def filled(value, device, shape=(256,)):
    tensor = torch.full(shape, float(value), device=device)
    ds.current_stream(device).synchronize()
    return tensor


def values(tensor):
    return tensor.cpu().unique().tolist()


def test_making_and_using_a_stream_leaves_the_current_device(devices):
    before, stream = state(), ds.Stream(1)
    assert stream.device == devices[1]
    stall(stream, 0.001)
    stream.wait_stream(ds.current_stream())
    stream.record_event().synchronize()
    assert stream.query()
    assert not stream.is_capturing()
    ds.raw_delete(ds.raw_alloc(64, stream))
    assert state() == before


def test_default_streams_differ_by_device():
    assert ds.default_stream(0) != ds.default_stream(1)
    assert len({ds.default_stream(0), ds.default_stream(1)}) == 2


def test_a_handle_is_refused_on_the_wrong_device(b1):
    assert ds.Stream.from_handle(b1.native_handle, 1) == b1
    with pytest.raises(ValueError, match=":1"):
        ds.Stream.from_handle(b1.native_handle, 0)


def test_entering_always_selects_the_device(a0, b1):
    before = state()
    with a0, b1, a0:
        assert state() == (0, a0, b1)
        assert torch.empty(1, device=a0.device.type).device == a0.device
    assert state() == before
    with a0:
        with b1:
            assert state() == (1, a0, b1)
        assert state() == (0, a0, before[2])


def test_a_block_undoes_what_is_selected_inside_it(a0, b1, vendor):
    before = state()
    with a0:
        ds.set_stream(b1)
        assert state() == (1, a0, b1)
    assert state() == before
    with a0:
        vendor.set_device(1)
    assert state() == before
    with pytest.raises(KeyError), b1:
        raise KeyError
    assert state() == before


def test_a_device_guard_is_reentrant_and_restores_the_first_device():
    guard = ds.device(1)
    with guard:
        with ds.device(0), guard:
            assert ds.current_device().index == 1
        assert ds.Stream().device_index == 1
        guard.set_index(0)
        assert ds.current_device().index == 0
        guard.set_index(1)
    assert ds.current_device().index == 0


def test_each_thread_has_its_own_device(b1):
    seen = []

    def look():
        seen.append(state())
        with b1:
            seen.append(state())
        seen.append(state())

    before = state()
    with b1:
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    assert seen == [before, (1, before[1], b1), before]


def test_an_event_stays_with_its_device(a0, b1):
    event = b1.record_event()
    assert event.device == b1.device
    for elsewhere in (event, ds.Event(1)):
        with pytest.raises(ValueError, match=":1"):
            elsewhere.record(a0)


@pytest.mark.parametrize("by_event", [False, True])
def test_a_stream_waits_for_another_device(a0, b1, by_event):
    x, host = filled(1, b1.device), ds.empty_pinned(256).zero_()
    y = filled(0, a0.device)
    stall(b1, STALL)
    done = ds.copy(host, x, stream=b1)
    if by_event:
        a0.wait_event(done)
    else:
        a0.wait_stream(b1)
    ds.copy(y, host, stream=a0).synchronize()
    assert values(y) == [1]


def test_a_branch_on_another_device_is_ordered_and_joined(b1):
    x = filled(0, b1.device)
    stall(ds.current_stream(1), STALL)
    x.fill_(1)

    def late(x):
        stall(b1, STALL)
        return x + 1, ds.current_device()

    result, inside = ds.fork(b1, late, x).join()
    assert (inside.index, ds.current_device().index) == (1, 0)
    assert values(result * 2) == [4]


@pytest.mark.parametrize("on", [None, 0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T[1::2]], ids=["dense", "strided"])
@pytest.mark.parametrize("source", [0, 1])
def test_a_copy_between_devices_follows_both(devices, source, view, dtype, on):
    expected = torch.arange(48.0).reshape(6, 8)
    staged = expected.to(devices[source])
    src, dst = filled(0, devices[source], (6, 8)), filled(0, devices[1 - source], (6, 8)).to(dtype)
    for device in devices:
        stall(ds.current_stream(device), STALL / 2)
    src.copy_(staged)
    dst.fill_(-1)
    ds.copy(view(dst), view(src), stream=None if on is None else ds.Stream(on)).synchronize()
    wanted = torch.full((6, 8), -1, dtype=dtype)
    view(wanted).copy_(view(expected))
    assert torch.equal(dst.cpu(), wanted)
    assert ds.current_device().index == 0


def test_a_copy_runs_on_its_tensors_device(devices):
    x, host = filled(0, devices[1]), ds.empty_pinned(256, device=1).zero_()
    stall(ds.current_stream(1), STALL)
    x.fill_(1)
    done = ds.copy(host, x)
    done.synchronize()
    assert (done.device, values(host)) == (devices[1], [1])
    with pytest.raises(ValueError, match=":1"):
        ds.copy(host, x, stream=ds.Stream(0))


def test_a_stream_list_is_filled_and_checked_by_device(a0, b1):
    with b1:
        assert list(ds.as_stream_list([a0, None], devices=[0, 1])) == [a0, b1]
    with pytest.raises(ValueError, match=r"streams\[1\] is on \w+:0, but devices\[1\] is \w+:1"):
        ds.as_stream_list([a0, a0], devices=[0, 1])


def test_a_stream_list_maps_over_devices(a0, b1, devices):
    def late(x):
        stall(ds.current_stream(), STALL)
        return x * 2

    shards = [filled(index + 1, device) for index, device in enumerate(devices)]
    results = ds.StreamList([a0, b1]).map(late, shards)
    assert [result.device for result in results] == devices
    assert [values(result) for result in results] == [[2], [4]]


@pytest.mark.parametrize("ending", ["dropped", "raises"])
def test_an_unjoined_branch_on_another_device_joins_the_callers_stream(b1, ending):
    def work():
        stall(b1, 0.2)
        if ending == "raises":
            raise KeyError

    with contextlib.suppress(KeyError):
        ds.fork(b1, work)
    ds.current_stream().synchronize()
    assert b1.query()


def test_waiting_for_an_event_holds_back_its_own_devices_stream(devices, b1):
    source, target = filled(3, devices[1]), filled(0, devices[1])
    stall(b1, 0.2)
    ds.copy(target, source, stream=b1).wait()
    assert values(target) == [3]


def test_a_block_undoes_any_number_of_set_streams_under_a_guard(a0, b1):
    before = state()
    with a0, ds.device(1):
        for _ in range(2000):
            ds.set_stream(a0)
            ds.set_stream(b1)
    assert state() == before
