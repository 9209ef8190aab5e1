"""An event that two real processes share."""

import asyncio
import threading

import pytest
import torch.multiprocessing

import devstreams as ds
from devstreams.testing import stall

pytestmark = pytest.mark.ds_no_race_check("the checker follows one process")


def serve(pipe):
    """Records its event after a stall of each length that it is sent."""
    stream, event = ds.Stream(), ds.Event(interprocess=True)
    pipe.send((event, event.ipc_handle()))
    while (request := pipe.recv()) is not None:
        if request == "query":
            pipe.send(event.query())
        else:
            stall(stream, request)
            event.record(stream)
            pipe.send("recorded")


@pytest.fixture
def interprocess(ds_device):
    try:
        ds.Event(interprocess=True)
    except ds.DevStreamsError as refusal:
        with pytest.raises(ds.DevStreamsError, match="no interprocess events"):
            ds.Event.from_ipc_handle(ds_device, bytes(64))
        pytest.skip(str(refusal))


@pytest.fixture
def peer(interprocess):
    context = torch.multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=serve, args=(other_end,))
    process.start()
    other_end.close()

    def ask(request):
        pipe.send(request)
        return pipe.recv()

    yield process, ask, *pipe.recv()
    process.kill()
    process.join()


def test_every_kind_of_wait_follows_the_other_process(peer, ds_device, ds_stream):
    process, ask, pickled, handle = peer
    assert isinstance(pickled, ds.Event)
    assert pickled.query()

    def by_callback(event):
        called = threading.Event()
        event.add_done_callback(lambda event: called.set())
        assert called.wait(10)

    def by_stream(event):
        ds_stream.wait_event(event)
        ds_stream.synchronize(timeout=10)

    waits = [
        lambda event: event.synchronize(timeout=10),
        lambda event: asyncio.run(asyncio.wait_for(event, 10)),
        by_callback,
        by_stream,
    ]
    for event in (pickled, ds.Event.from_ipc_handle(ds_device, handle)):
        for wait in waits:
            ask(0.4)
            assert not event.query()
            with pytest.raises(TimeoutError):
                event.synchronize(timeout=0.02)
            wait(event)
            assert ask("query")

    stall(ds_stream, 0.4)  # This process may record it too.
    pickled.record(ds_stream)
    assert not ask("query")
    pickled.synchronize()
    assert ask("query")

    ask(30.0)
    stuck = []
    pickled.add_done_callback(stuck.append)
    process.kill()
    process.join()
    with pytest.raises(TimeoutError):
        pickled.synchronize(timeout=0.3)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(pickled, 0.1))
    stall(ds.current_stream(), 0.02)
    by_callback(ds.current_stream().record_event())  # The dead peer holds up no other callback.
    assert pickled.remove_done_callback(stuck.append) == 1


@pytest.mark.parametrize(
    "handle",
    [b"", b"short", bytes(65), bytes(64), b"\xff" * 64, bytes(range(64))],
    ids=["empty", "short", "long", "zeros", "ones", "counting"],
)
def test_a_malformed_handle_is_refused(interprocess, ds_device, full, handle):
    with pytest.raises(ValueError, match="handle"):
        ds.Event.from_ipc_handle(ds_device, handle)
    assert full(2).sum().item() == 2048  # It leaves no error for torch to find.


def test_a_handle_must_be_bytes(ds_device):
    with pytest.raises(TypeError, match="bytes"):
        ds.Event.from_ipc_handle(ds_device, "text")
