"""What only the CPU backend does: worker threads, drains, and failures that travel."""

import asyncio
import threading

import pytest
import torch
from hazards import free_unseen, next_owner

import devstreams as ds
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("cpu")


def failing_copy(stream):
    source = torch.ones(64)
    stall(stream, 0.1)
    event = ds.copy(torch.zeros(64), source, stream=stream)
    free_unseen(source)
    return event


def test_a_stream_is_drained_when_it_becomes_current(ds_stream):
    target = torch.zeros(4)
    stall(ds_stream, 0.1)
    ds.copy(target, torch.ones(4), stream=ds_stream)
    with ds_stream:
        assert target.tolist() == [1] * 4


def test_a_stream_is_drained_when_a_block_returns_to_it(ds_stream):
    with ds_stream:
        target = torch.zeros(4)
        with ds.Stream():
            stall(ds_stream, 0.1)
            ds.copy(target, torch.ones(4), stream=ds_stream)
        assert target.tolist() == [1] * 4


def test_a_wait_queued_by_another_thread_holds_back_this_ones_operators(ds_stream):
    producer, target = ds.Stream(), torch.zeros(4)
    stall(producer, 0.1)
    ds.copy(target, torch.ones(4), stream=producer)
    with ds_stream:
        thread = threading.Thread(target=ds_stream.wait_stream, args=(producer,))
        thread.start()
        thread.join()
        assert target.tolist() == [1] * 4


def test_a_failure_is_raised_once_by_the_next_wait(ds_stream):
    failing_copy(ds_stream)
    with pytest.raises(ds.DevStreamsError, match="storage"):
        ds_stream.synchronize()
    target = torch.zeros(4)
    ds.copy(target, torch.ones(4), stream=ds_stream).synchronize()
    assert target.tolist() == [1] * 4


def test_a_failure_reaches_the_streams_and_events_that_waited(ds_stream):
    event, follower = failing_copy(ds_stream), ds.Stream()
    follower.wait_event(event)

    async def wait():
        await event

    for call in (lambda: asyncio.run(wait()), follower.synchronize, event.query, event.wait):
        with pytest.raises(ds.DevStreamsError, match="storage"):
            call()


def test_a_failure_on_entry_leaves_the_current_stream(ds_stream):
    for enter in (ds_stream.__enter__, lambda: ds.fork(ds_stream, pytest.fail, "not called")):
        failing_copy(ds_stream)
        with pytest.raises(ds.DevStreamsError, match="storage"):
            enter()
        assert ds.current_stream() == ds.default_stream()


def test_a_failure_is_logged_and_not_passed_to_the_next_owner(ds_backend, eventually, caplog):
    stream = ds.Stream()
    packed, finished = stream.pack(), []
    failing_copy(stream).add_done_callback(finished.append)
    del stream
    assert eventually(lambda: finished)
    next_owner(packed).synchronize()
    assert "nobody waited" in caplog.text


def test_a_copy_whose_thread_cannot_start_writes_nothing(run_python):
    program = """
        import threading, torch, devstreams as ds
        side, target, source = ds.Stream("cpu"), torch.zeros(4), torch.ones(4)
        threading.stack_size(1 << 46)
        try:
            ds.copy(target, source, stream=side)
        except RuntimeError:
            threading.stack_size(0)
            side.synchronize()
            print(target.tolist())
    """
    assert run_python(program) == "[0.0, 0.0, 0.0, 0.0]"
