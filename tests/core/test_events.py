"""Waits between streams, waits by the host, and callbacks."""

import asyncio
import signal
import threading
import time

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall


def late_copy(stream, target, source):
    stall(stream, 0.1)
    return ds.copy(target, source, stream=stream)


def generic(stream):
    return torch.Stream(**stream.pack()._asdict())


def recorded(event, stream):
    event.record(stream)
    return event


WAITS = {
    "wait_stream": lambda a, b: a.wait_stream(b),
    "a torch.Stream": lambda a, b: a.wait_stream(generic(b)),
    "a handle": lambda a, b: a.wait_stream(b.native_handle),
    "wait_event": lambda a, b: a.wait_event(b.record_event()),
    "a given event": lambda a, b: a.wait_event(b.record_event(ds.Event())),
    "Event.wait": lambda a, b: recorded(ds.Event(), generic(b)).wait(generic(a)),
}
MIXED_WAITS = {
    "their event": lambda v, a, b: a.wait_event(b.record_event(v.Event())),
    "a generic event": lambda v, a, b: a.wait_event(b.record_event(torch.Event(b.device))),
    "their stream": lambda v, a, b: v.Stream(**a.pack()._asdict()).wait_event(b.record_event()),
    "their wait_stream": lambda v, a, b: v.Stream(**a.pack()._asdict()).wait_stream(b),
    "a generic stream": lambda v, a, b: generic(a).wait_event(b.record_event()),
    "a generic wait_stream": lambda v, a, b: generic(a).wait_stream(b),
}


def check_ordered(wait, full):
    producer, consumer = ds.Stream(), ds.Stream()
    for value in (1, 2):  # The second round uses recycled events.
        source, middle, result = full(value), full(0), full(0)
        late_copy(producer, middle, source)
        wait(consumer, producer)
        ds.copy(result, middle, stream=consumer).synchronize()
        assert result.cpu().unique().tolist() == [value]


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_orders_the_work(wait, full):
    check_ordered(WAITS[wait], full)


@pytest.mark.parametrize("wait", MIXED_WAITS)
def test_any_mix_with_torchs_classes_orders_the_work(wait, vendor, full):
    check_ordered(lambda a, b: MIXED_WAITS[wait](vendor, a, b), full)


@pytest.mark.ds_no_race_check("racy on purpose")
def test_a_stall_shows_a_missing_wait(ds_stream, full):
    source, target = full(1), full(0)
    stall(ds_stream, 0.4)
    ds.copy(target, source, stream=ds_stream)
    assert target.cpu()[0] == 0


def test_a_wait_covers_only_the_work_before_the_record(ds_stream):
    other, event = ds.Stream(), ds_stream.record_event()
    stall(ds_stream, 0.4)
    other.wait_event(event)
    other.synchronize()
    assert not ds_stream.query()


def test_an_event_that_was_done_is_pending_when_recorded_again(ds_stream):
    event = ds_stream.record_event()
    event.synchronize()
    assert event.query()
    stall(ds_stream, 0.2)
    event.record(ds_stream)
    assert not event.query()


def test_waiting_for_an_unrecorded_event_raises(ds_stream):
    event = ds.Event()

    async def wait():
        await event

    assert isinstance(event, torch.Event)
    assert event.query()
    for call in (
        event.wait,
        event.synchronize,
        lambda: ds_stream.wait_event(event),
        lambda: ds_stream.wait_event(torch.Event(ds_stream.device)),
        lambda: event.add_done_callback(print),
        lambda: asyncio.run(wait()),
    ):
        with pytest.raises(ds.DevStreamsError, match="never been recorded"):
            call()


def test_waiting_for_a_vendors_unrecorded_event_raises(vendor, ds_stream):
    with pytest.raises(ds.DevStreamsError, match="never been recorded"):
        ds_stream.wait_event(vendor.Event())


def test_waiting_for_something_else_raises(ds_stream):
    for call in (ds_stream.wait_event, ds_stream.wait_stream):
        with pytest.raises(TypeError, match="None"):
            call(None)
    with pytest.raises(TypeError):
        ds_stream.wait_event(ds_stream)
    with pytest.raises(TypeError):
        ds_stream.wait_stream(ds_stream.record_event())


def test_a_timeout_leaves_the_work_running(ds_stream):
    stall(ds_stream, 0.4)
    event = ds_stream.record_event()
    for waitable in (ds_stream, event, ds.as_stream_list([None, ds_stream])):
        for timeout in (0, 0.02):
            with pytest.raises(TimeoutError):
                waitable.synchronize(timeout=timeout)
    assert (ds_stream.query(), event.query()) == (False, False)
    event.synchronize(timeout=float("inf"))
    assert (ds_stream.query(), event.query()) == (True, True)
    ds_stream.synchronize(timeout=0)


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError), (True, TypeError)],
)
def test_a_bad_duration_is_refused(ds_stream, timeout, error):
    for waitable in (ds_stream, ds_stream.record_event()):
        with pytest.raises(error, match="timeout"):
            waitable.synchronize(timeout)
    with pytest.raises(error, match="seconds"):
        stall(ds_stream, timeout)


@pytest.mark.parametrize("kind", ["stream", "event", "backend"])
def test_ctrl_c_interrupts_a_wait_while_other_threads_run(ds_stream, kind):
    stall(ds_stream, 0.5)
    event = ds_stream.record_event()
    waitable = {"stream": ds_stream, "event": event, "backend": ds_stream.backend}[kind]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        waitable.synchronize()
    signal.signal(signal.SIGINT, previous)
    assert not event.query()


def test_the_backend_waits_for_every_stream(ds_backend):
    streams = [ds.Stream(), ds.Stream()]
    for stream in streams:
        stall(stream, 0.05)
    ds_backend.synchronize()
    assert [stream.query() for stream in streams] == [True, True]


def test_elapsed_time_is_in_milliseconds(ds_stream):
    start, end = ds.Event(enable_timing=True), ds.Event(enable_timing=True)
    before = time.perf_counter()
    start.record(ds_stream)
    stall(ds_stream, 0.05)
    end.record(ds_stream)
    assert 45 <= start.elapsed_time(end) <= (time.perf_counter() - before) * 1e3 + 1
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(ds_stream.record_event())
    with pytest.raises(ds.DevStreamsError, match="never been recorded"):
        start.elapsed_time(ds.Event(enable_timing=True))


def test_await_lets_other_tasks_run(ds_stream, full):
    source, target, order = full(5), full(0), []

    async def wait(event):
        await event
        order.append(target.cpu()[0].item())

    async def other():
        order.append("other")

    async def main():
        event = late_copy(ds_stream, target, source)
        await asyncio.gather(wait(event), wait(event), other())

    asyncio.run(main())
    assert order == ["other", 5, 5]


def test_a_cancelled_await_can_be_repeated_on_another_loop(ds_stream, caplog):
    stall(ds_stream, 0.3)
    event = ds_stream.record_event()

    async def wait(*timeouts):
        for timeout in timeouts[:-1]:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(event, timeout)
        await asyncio.wait_for(event, timeouts[-1])

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(wait(0.01))
    asyncio.run(wait(0.01, 30))
    assert event.query()
    assert not caplog.records


def test_callbacks_run_in_order_off_the_thread_after_the_work(ds_stream, full, eventually):
    source, target, calls = full(4), full(0), []
    event = late_copy(ds_stream, target, source)
    for number in range(3):
        event.add_done_callback(
            lambda e, number=number: calls.append(
                (number, e, target.cpu()[0].item(), threading.current_thread().name)
            )
        )
    assert eventually(lambda: len(calls) == 3)
    assert calls == [(number, event, 4, "devstreams-callbacks") for number in range(3)]


def test_a_callback_may_use_streams(ds_stream, eventually):
    calls = []

    def callback(event):
        ds_stream.synchronize()
        ds_stream.record_event().add_done_callback(calls.append)

    ds_stream.record_event().add_done_callback(callback)
    assert eventually(lambda: calls)


def test_a_failing_callback_is_reported_and_stops_nothing(ds_stream, eventually, caplog):
    event, calls = ds_stream.record_event(), []
    event.add_done_callback(lambda event: 1 / 0)
    event.add_done_callback(calls.append)
    assert eventually(lambda: calls)
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(TypeError, match="callable"):
        event.add_done_callback(None)


def test_a_slow_stream_does_not_delay_anothers_callback(ds_stream, eventually):
    calls = []
    stall(ds_stream, 0.4)
    ds_stream.record_event().add_done_callback(lambda event: calls.append("slow"))
    ds.Stream().record_event().add_done_callback(lambda event: calls.append("quick"))
    assert eventually(lambda: len(calls) == 2)
    assert calls == ["quick", "slow"]


def test_recording_again_does_not_start_a_callback_early(ds_stream, eventually):
    idle = []
    stall(ds_stream, 0.2)
    event = ds_stream.record_event()
    event.add_done_callback(lambda event: idle.append(ds_stream.query()))
    event.record(ds.Stream())
    assert eventually(lambda: idle)
    assert idle == [True]


def test_recording_again_does_not_delay_another_events_callback(ds_stream, eventually):
    calls = []
    stall(ds_stream, 0.3)
    first, second = ds_stream.record_event(), ds_stream.record_event()
    first.add_done_callback(calls.append)
    second.add_done_callback(calls.append)
    time.sleep(0.01)
    stall(ds_stream, 0.3)
    first.record(ds_stream)
    assert eventually(lambda: len(calls) == 2)
    assert calls == [second, first]


def test_awaiting_short_steps_leaves_the_core_to_other_work(ds_stream):
    async def steps():
        for _ in range(200):
            stall(ds_stream, 0.0008)
            await ds_stream.record_event()

    async def turns():
        """A loop that spins takes thousands of turns for each step."""
        loop, count = asyncio.get_running_loop(), 0
        schedule = loop.call_soon

        def counted(*arguments, **options):
            nonlocal count
            count += 1
            return schedule(*arguments, **options)

        loop.call_soon = counted
        await steps()
        return count

    assert asyncio.run(turns()) <= 3 * 200


@pytest.mark.ds_backends("cuda", "rocm")
@pytest.mark.ds_no_race_check("the checker would slow the launches")
def test_a_timeout_holds_while_a_launch_queue_is_full(ds_stream, full):
    x, other, beats = full(0), ds.Stream(), []

    def feed():
        with ds_stream:
            for _ in range(5000):
                x.add_(1)

    stall(ds_stream, 2)
    early = ds_stream.record_event()
    blocked = [feed, ds_stream.query, ds_stream.record_event, lambda: other.wait_stream(ds_stream)]
    threads = [threading.Thread(target=call) for call in blocked]
    for thread in threads:
        thread.start()
        time.sleep(0.15)
    for waited in (ds_stream, early):
        with pytest.raises(TimeoutError):
            waited.synchronize(timeout=0.1)
        beats.append(early.query())
    for thread in threads:
        thread.join()
    assert beats == [False, False]  # This thread ran, and timed out, before the stall was over.


def test_elapsed_time_waits_for_a_start_that_comes_after_the_end(ds_stream):
    start, end = ds.Event(enable_timing=True), ds.Event(enable_timing=True)
    stall(ds_stream, 0.1)
    start.record(ds_stream)
    end.record(ds.Stream())
    assert start.elapsed_time(end) < -20


def test_recording_again_in_a_capture_does_not_start_a_callback_early(
    graphs, vendor, ds_stream, eventually
):
    graph = vendor.CUDAGraph() if vendor is torch.cuda else vendor.NPUGraph()
    stall(ds_stream, 0.3)
    started, times = time.perf_counter(), []
    event = ds_stream.record_event()
    event.add_done_callback(lambda _: times.append(time.perf_counter()))
    with ds_stream:
        graph.capture_begin()
        event.record()
        graph.capture_end()
    assert eventually(lambda: times)
    assert times[0] - started > 0.2
