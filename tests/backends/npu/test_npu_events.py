"""What is particular to `NpuEvent`: its handle, its times, and waits between devices."""

import ctypes

import pytest
import torch
from runtimes.cann.controls import has_graphs, lagging_task_queue, simulator

import devstreams as ds
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("npu")

WAITS = {
    "wait_stream": lambda waiter, producer: waiter.wait_stream(producer),
    "our event": lambda waiter, producer: producer.record_event().wait(waiter),
    "vendor event": lambda waiter, producer: waiter.wait_event(
        producer.record_event(torch.npu.Event())
    ),
}


@pytest.fixture
def interprocess(ds_device):
    try:
        return ds.Event(interprocess=True)
    except ds.DevStreamsError as refusal:
        pytest.skip(str(refusal))


@pytest.mark.parametrize("wait", WAITS)
def test_streams_with_one_number_on_two_devices_are_ordered(ds_backend, wait):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    producer, waiter = ds.default_stream(0), ds.default_stream(1)
    x, host = torch.ones(4, device="npu:0"), ds.empty_pinned(4).zero_()
    stall(producer, 0.5)
    host.copy_(x, non_blocking=True)
    WAITS[wait](waiter, producer)
    if has_graphs():  # Such a chip has interprocess events too, so the host goes on.
        assert not producer.query()
    waiter.synchronize()
    assert host.tolist() == [1] * 4


@pytest.mark.parametrize("options", [{}, {"enable_timing": True}, {"blocking": True}])
def test_another_library_can_wait_for_npu_event(ds_stream, full, options):
    x, event, waiter = full(0), ds.Event(**options), ds.Stream()
    handle = ctypes.c_void_p(waiter.native_handle)
    stall(ds_stream, 0.2)
    with lagging_task_queue(0.02), ds_stream:
        x.fill_(1)
        event.record()
        assert simulator().aclrtStreamWaitEvent(handle, ctypes.c_void_p(event.npu_event)) == 0
    with waiter:
        assert x.cpu().unique().tolist() == [1]


def test_timestamps_are_torch_npus(ds_stream):
    first, last = ds.Event(enable_timing=True), ds.Event(enable_timing=True)
    middle = torch.npu.Event(enable_timing=True)
    for event in (first, middle, last):
        stall(ds_stream, 0.005)
        ds_stream.record_event(event)
    assert first.recorded_time() < middle.recorded_time() < last.recorded_time()
    with pytest.raises(ValueError, match="enable_timing"):
        ds_stream.record_event().recorded_time()
    with pytest.raises(TypeError, match=r"ours or a torch_npu\S*Event"):
        first.elapsed_time(ds_stream.record_event(torch.Event("npu", enable_timing=True)))


def test_an_external_event_is_refused_at_once():
    with pytest.raises(ds.DevStreamsError, match="no external events"):
        ds.Event(external=True)


def test_an_interprocess_record_is_visible_as_soon_as_the_call_returns(interprocess, ds_stream):
    opened = ds.Event.from_ipc_handle(None, interprocess.ipc_handle())
    stall(ds_stream, 0.5)
    with lagging_task_queue(0.02):
        ds_stream.record_event()
        interprocess.record(ds_stream)
        assert not opened.done()
    opened.synchronize()
    assert interprocess.query()


def test_an_interprocess_event_is_refused_in_a_capture(interprocess, capture, full):
    x = full(1)
    with capture() as graph:
        for call in (interprocess.record, interprocess.wait):
            with pytest.raises(ds.DevStreamsError, match="capture"):
                call()
        x.add_(1)
    graph.replay()
    assert x.cpu().unique().tolist() == [2]


def test_a_wait_for_a_stream_is_not_held_up_by_another(ds_backend):
    if ds_backend.device_count() < 2 or not has_graphs():
        pytest.skip("needs two devices, and interprocess events")
    slow, quick, first, second = ds.Stream(0), ds.Stream(0), ds.Stream(1), ds.Stream(1)
    stall(slow, 1)
    first.wait_stream(slow)
    second.wait_stream(quick)
    second.synchronize()
    assert not first.query()
