"""Blocking, external and interprocess events, native handles, and `asyncio.wait`."""

import asyncio
import gc
import threading
import time
import weakref

import pytest
import torch
from hazards import values

import devstreams as ds
from devstreams.testing import stall


def supported(**option):
    try:
        return ds.Event(**option)
    except ds.DevStreamsError as refusal:
        if ds.get_backend().name == "cuda":
            raise
        pytest.skip(str(refusal))


@pytest.mark.parametrize("option", ["interprocess", "external"])
@pytest.mark.ds_backends("cpu")
def test_an_option_that_the_backend_lacks_is_refused_at_once(ds_backend, option):
    with pytest.raises(ds.DevStreamsError, match=f"no {option} events"):
        ds.Event(**{option: True})


@pytest.mark.parametrize("option", ["enable_timing", "blocking", "interprocess", "external"])
def test_an_event_with_an_option_orders_work(ds_stream, full, option):
    event = supported(**{option: True})
    assert event.query()
    source, middle, target, waiter = full(0), full(0), full(0), ds.Stream()
    for value in (1, 2):
        source.fill_(value)
        stall(ds_stream, 0.1)
        ds.copy(middle, source, stream=ds_stream)
        event.record(ds_stream)
        assert not event.query()
        waiter.wait_event(event)
        ds.copy(target, middle, stream=waiter).synchronize()
        assert (values(target), event.query()) == ([value], True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"blocking": "yes"}, TypeError),
        ({"external": None}, TypeError),
        ({"interprocess": True, "enable_timing": True}, ValueError),
    ],
)
def test_bad_options_are_refused(ds_device, options, error):
    with pytest.raises(error):
        ds.Event(**options)


def test_a_blocking_wait_leaves_the_core_to_others(ds_stream):
    event = ds.Event(blocking=True)
    busy = 0.0
    for _ in range(20):
        stall(ds_stream, 0.01)
        event.record(ds_stream)
        start = time.thread_time()
        event.synchronize()
        busy += time.thread_time() - start
    assert ds_stream.query()
    assert busy < 0.1  # Spinning takes all 0.2 s.


def test_only_an_interprocess_event_has_an_ipc_handle(ds_stream):
    with pytest.raises(ds.DevStreamsError, match="interprocess=True"):
        ds_stream.record_event().ipc_handle()


def test_each_recorded_event_has_its_own_handle(ds_stream, vendor):
    events = [ds.Event(), ds.Event(enable_timing=True), ds.Event(blocking=True)]
    assert [event.native_handle for event in events] == [0, 0, 0]
    handles = {ds_stream.record_event(event).native_handle for event in events}
    assert len(handles - {0}) == 3
    assert {event.event_id for event in events} == handles


def test_time_is_measured_up_to_a_vendors_event(ds_stream, vendor):
    start, end = ds.Event(enable_timing=True), vendor.Event(enable_timing=True)
    start.record(ds_stream)
    generic = ds_stream.backend.name not in ("cuda", "rocm", "npu")
    if generic:  # Torch's generic calls know nothing of a vendor's event.
        end = torch.Event(ds_stream.device, enable_timing=True)
    with pytest.raises(TypeError, match="must be ours or"):
        start.elapsed_time(vendor.Event() if generic else torch.Event(ds_stream.device))
    with pytest.raises(ds.DevStreamsError, match="never been recorded"):
        start.elapsed_time(end)
    stall(ds_stream, 0.05)
    end.record(ds_stream)
    assert 45 < start.elapsed_time(end) < 5000


@pytest.mark.ds_no_race_check("the checker does not follow a replay")
def test_a_graph_waits_for_a_copy_that_is_made_outside_it(ds_stream, full, capture):
    arrived, host, slot = supported(external=True), ds.empty_pinned(1024), full(0)
    with capture() as graph:
        arrived.wait()  # It has never been recorded.
        doubled = slot + slot
    for value in (1, 2, 3):
        stall(ds_stream, 0.05)
        ds.copy(slot, host.fill_(value), stream=ds_stream)
        arrived.record(ds_stream)
        graph.replay()
        assert values(doubled) == [2 * value]


@pytest.mark.ds_no_race_check("the checker does not follow a replay")
@pytest.mark.parametrize("wait", ["synchronize", "await", "stream"])
def test_each_replay_records_an_external_event_anew(ds_stream, full, capture, wait):
    ready, count, host = supported(external=True), full(0), ds.empty_pinned(1024)
    with capture() as graph:
        count.add_(1)
        ready.record()
    for turn in (1, 2, 3):
        stall(ds.current_stream(), 0.1)
        graph.replay()
        assert not ready.query()
        if wait == "synchronize":
            ready.synchronize(timeout=5)
        elif wait == "await":
            asyncio.run(asyncio.wait_for(ready, 5))
        with ds_stream:
            if wait == "stream":
                ready.wait()
            ds.copy(host, count).synchronize()
        assert values(host) == [turn]
        assert ready.query()


def test_asyncio_wait_takes_events(ds_stream):
    slow_stream = ds.Stream()

    async def main():
        stall(ds_stream, 0.05)
        stall(slow_stream, 0.6)
        quick, slow = ds_stream.record_event(), slow_stream.record_event()
        first = await asyncio.wait([quick, slow], return_when=asyncio.FIRST_COMPLETED)
        assert quick.query()
        assert not slow.query()
        assert [len(each) for each in first] == [1, 1]
        assert [len(each) for each in await asyncio.wait([slow], timeout=0.01)] == [0, 1]
        both = await asyncio.wait([quick, slow], return_when=asyncio.FIRST_EXCEPTION)
        assert [len(each) for each in both] == [2, 0]
        assert slow.query()

    asyncio.run(asyncio.wait_for(main(), 10), debug=True)  # It checks which thread calls the loop.


def test_a_callback_can_be_withdrawn(ds_stream, eventually):
    stall(ds_stream, 0.1)
    event, kept, withdrawn = ds_stream.record_event(), [], []
    event.add_done_callback(withdrawn.append)
    event.add_done_callback(kept.append)
    assert event.remove_done_callback(withdrawn.append) == 1
    assert eventually(lambda: kept)
    assert (withdrawn, event.remove_done_callback(kept.append), event.done()) == ([], 0, True)


def test_a_cancelled_await_keeps_nothing(ds_stream, eventually, request):
    async def give_up():
        event = ds.Event()
        event.record(ds_stream)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(event, 0.01)
        return weakref.ref(asyncio.get_running_loop())

    gc.freeze()  # A collection of a large process can outlast the stall.
    request.addfinalizer(gc.unfreeze)
    stall(ds_stream, 3)
    loop = asyncio.run(give_up())
    assert eventually(lambda: gc.collect() is not None and loop() is None)
    assert not ds_stream.query()


def test_a_stream_that_waits_for_itself_in_a_capture_is_replayed(ds_stream, full, capture):
    source, target = full(1), full(0)
    earlier = ds_stream.record_event()

    def branch():
        earlier.wait()
        ds.copy(target, source).wait()
        ds.current_stream().wait_stream(ds.current_stream())

    with capture() as graph:
        ds.fork(ds_stream, branch).join()
    graph.replay()
    assert values(target) == [1]


def test_a_keyword_of_another_backend_is_refused_by_name(ds_backend):
    if ds_backend.name == "npu":
        assert ds.Stream(is_sync_launch=True).is_sync_launch
    else:
        with pytest.raises(TypeError, match="is_sync_launch"):
            ds.Stream(is_sync_launch=True)
    with pytest.raises(TypeError, match="colour"):
        ds.Stream(colour="red")


@pytest.mark.parametrize("wait", ["callback", "synchronize"])
def test_a_wait_for_an_external_event_is_for_the_record_before_it(ds_stream, wait):
    event, ended = supported(external=True), threading.Event()
    stall(ds_stream, 0.3)
    event.record(ds_stream)
    if wait == "callback":
        event.add_done_callback(lambda event: ended.set())
    else:
        threading.Thread(target=lambda: (event.synchronize(), ended.set())).start()
    time.sleep(0.1)
    event.record(ds.Stream())  # This record is done at once, and the next not for long.
    assert not ended.wait(0.05)
    stall(ds_stream, 2)
    event.record(ds_stream)
    assert ended.wait(1.5)


def test_a_subclass_of_event_works_on_every_backend(ds_stream, full):
    class Named(ds.Event):
        name = "mine"

    event, source, target = Named(), full(1), full(0)
    stall(ds_stream, 0.05)
    ds.copy(target, source, stream=ds_stream)
    ds_stream.record_event(event).synchronize()
    assert (isinstance(event, Named), event.name, values(target)) == (True, "mine", [1])


@pytest.mark.ds_no_race_check("it turns the checker on itself")
def test_done_orders_the_host_as_query_does(ds_stream, full):
    with ds.check_races():
        source, host = full(1), ds.empty_pinned(1024)
        stall(ds_stream, 0.1)
        event = ds.copy(host, source, stream=ds_stream)
        with pytest.raises(asyncio.InvalidStateError):
            event.result()
        while not event.done():
            pass
        assert (values(host), event.result()) == ([1], None)


def test_waits_that_time_out_behind_a_callback_keep_nothing(ds_stream):
    async def give_up():
        for _ in range(300):
            await asyncio.wait([event], timeout=0.001)

    def notices():
        return sum(type(each).__name__ == "Notice" for each in gc.get_objects())

    stall(ds_stream, 3)
    event, before = ds_stream.record_event(), notices()
    event.add_done_callback(id)
    asyncio.run(give_up())
    assert notices() - before < 150
    assert not event.query()
