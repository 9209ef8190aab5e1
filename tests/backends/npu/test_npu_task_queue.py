"""torch_npu hands work to the runtime from a queue on the host. Nothing of ours may overtake it."""

import ctypes

import pytest
import torch
from runtimes.cann.controls import lagging_task_queue, simulator

import devstreams as ds
from devstreams.backends.npu import NpuStream
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("npu")

LAG = 0.02
KINDS = {
    "queued": lambda: NpuStream(0),
    "sync-launch": lambda: NpuStream(0, is_sync_launch=True),
    "other device": lambda: NpuStream(1),
}
WAITS = {
    "wait_stream": lambda waiter, producer: waiter.wait_stream(producer),
    "our event": lambda waiter, producer: producer.record_event().wait(waiter),
    "vendor event": lambda waiter, producer: waiter.wait_event(
        producer.record_event(torch.npu.Event())
    ),
    "generic event": lambda waiter, producer: waiter.wait_event(
        producer.record_event(torch.Event("npu"))
    ),
}


@pytest.fixture(autouse=True)
def started_queues(ds_backend):
    """A task queue waits for its first call, which would hide the lag."""
    simulator()
    for index in range(2):
        ds.default_stream(index).record_event().synchronize()


@pytest.fixture
def queue_on():
    import torch_npu

    if not torch_npu._C._npu_get_task_queue_enable():
        pytest.skip("torch_npu's task queue is off")


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("waiter_kind", KINDS)
@pytest.mark.parametrize("producer_kind", KINDS)
def test_a_wait_does_not_overtake_its_record(producer_kind, waiter_kind, wait):
    producer, waiter = KINDS[producer_kind](), KINDS[waiter_kind]()
    x, host = torch.ones(4, device=producer.device), ds.empty_pinned(4).zero_()
    ds.current_stream(x.device).synchronize()
    with lagging_task_queue(LAG):
        stall(producer, 4 * LAG)
        with producer:
            host.copy_(x, non_blocking=True)
        WAITS[wait](waiter, producer)
    waiter.synchronize()
    assert host.tolist() == [1] * 4


@pytest.mark.parametrize("producer_kind", ["sync-launch", "other device"])
def test_a_later_record_does_not_overtake_a_wait(producer_kind):
    producer, waiter = KINDS[producer_kind](), ds.Stream(0)
    event = producer.record_event()
    stall(producer, 0.6)
    with lagging_task_queue(LAG):
        waiter.record_event()
        event.wait(waiter)
        event.record(producer)
    waiter.synchronize()
    assert not event.query()


@pytest.mark.parametrize("timed", [False, True])
def test_dropping_an_event_does_not_overtake_its_record(timed):
    direct, queued, event = KINDS["sync-launch"](), ds.Stream(0), ds.Event(0, enable_timing=timed)
    with lagging_task_queue(LAG):
        event.record(queued)
        event.wait()
        with direct:
            del event
            direct.record_event()
    with queued:
        assert torch.ones(4, device="npu:0").tolist() == [1] * 4
    queued.synchronize()


@pytest.mark.parametrize("index", [0, 1])
def test_a_direct_call_on_native_handle_follows_queued_operators(index):
    stream = ds.Stream(index)
    with lagging_task_queue(LAG), stream:
        x = torch.zeros(64, dtype=torch.uint8, device=stream.device).fill_(1)
        with ds.device(0):
            handle = ctypes.c_void_p(stream.native_handle)
        size = ctypes.c_size_t(64)
        simulator().aclrtMemsetAsync(ctypes.c_void_p(x.data_ptr()), size, 2, size, handle)
        assert x.cpu().unique().tolist() == [2]


@pytest.mark.parametrize("columns", [slice(None), slice(256, 768)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_follows_queued_operators(kind, columns):
    stream = KINDS[kind]()
    x, host = torch.zeros(64, 1024, device=stream.device), ds.empty_pinned(64, 1024).zero_()
    with lagging_task_queue(LAG):
        x.fill_(1)
        ds.copy(host[:, columns], x[:, columns], stream=stream).synchronize()
    assert host[:, columns].unique().tolist() == [1]


@pytest.mark.parametrize("kind", ["queued", "sync-launch"])
def test_a_branch_is_ordered_at_both_ends(kind, full):
    x = full(0)
    with lagging_task_queue(LAG):
        x.fill_(1)
        assert (ds.fork(KINDS[kind](), torch.add, x, 2).join() * 2).cpu().unique().tolist() == [6]


@pytest.mark.usefixtures("queue_on")
def test_identity_and_timed_waits_do_not_block_on_the_queue(ds_stream, full):
    x = full(0)
    with lagging_task_queue(0.3):
        with ds_stream:
            x.fill_(1)
        event = ds_stream.record_event()
        theirs = ds.as_stream(torch.npu.Stream())
        assert len({ds_stream, theirs, ds.current_stream()}) >= 2
        assert "npu:0" in repr(ds_stream)
        for waitable in (event, ds_stream):
            with pytest.raises(TimeoutError):
                waitable.synchronize(timeout=0.02)
        assert not event.query()
    event.synchronize()
    assert x.cpu().unique().tolist() == [1]


def test_a_stream_is_capturing_as_soon_as_it_has_been_told_to_wait(ds_stream, capture, full):
    x = full(1)
    with capture() as graph, lagging_task_queue(LAG):
        origin = ds.current_stream()
        ds_stream.wait_stream(origin)
        with ds_stream:
            assert ds_stream.is_capturing()
            x.add_(1)
        origin.wait_stream(ds_stream)
    assert not ds_stream.is_capturing()
    graph.replay()
    assert x.cpu().unique().tolist() == [2]


def test_a_sync_launch_stream_that_is_current_still_follows_the_queue(full):
    x, producer, waiter = full(0), ds.Stream(), KINDS["sync-launch"]()
    with lagging_task_queue(LAG):
        with producer:
            x.fill_(1)
        with waiter:
            waiter.wait_stream(producer)
            assert x.cpu().unique().tolist() == [1]


def test_an_event_stands_for_its_latest_record_on_any_stream(full):
    x, first, second, event = full(0), ds.Stream(), ds.Stream(), ds.Event()
    first.record_event().synchronize()
    stall(second, 0.6)
    with lagging_task_queue(LAG):
        with first:
            x.add_(1).add_(1).add_(1)
        event.record(first)
        event.record(second)
    first.synchronize()
    assert not event.query()


def test_a_dropped_event_still_orders_a_generic_stream(full):
    x, y, producer, bystander = full(0), full(0), ds.Stream(), ds.Stream()
    waiter = torch.Stream("npu")
    for stream in (producer, bystander, ds.as_stream(waiter)):
        stream.record_event().synchronize()
    stall(producer, 0.6)
    with producer:
        x.fill_(1)
    event = producer.record_event()
    with lagging_task_queue(LAG), waiter:
        y.add_(0).add_(0).add_(0).add_(0)
        waiter.wait_event(event)
        del event
        for _ in range(300):
            bystander.record_event()
    with waiter:
        assert x.cpu().unique().tolist() == [1]


def test_a_wait_of_the_host_leaves_every_stream_idle(ds_stream):
    for _ in range(50):
        ds.default_stream().record_event().synchronize()
        assert torch.npu.default_stream().query()
        ds_stream.record_event().synchronize()
        assert ds_stream.query()


def test_each_stream_may_have_a_queue_of_its_own(run_python):
    program = """
        import torch, devstreams as ds
        side, host, x = ds.Stream(), ds.empty_pinned(256), torch.zeros(256, device="npu")
        for _ in range(3):
            x.add_(1)
            with side:
                side.wait_stream(ds.default_stream())
                x.add_(1).add_(1)
            ds.copy(host, x, stream=side).synchronize()
            print(int(host[0]))
    """
    report = run_python(program, PER_STREAM_QUEUE="1", CANN_SIM_QUEUE_LAG_US="5000")
    assert report.split() == ["3", "6", "9"]


FAILURE = """
    import asyncio, ctypes, os, sys, threading, time, torch, devstreams as ds
    x, stream = torch.ones(4, 4, device="npu"), ds.Stream()
    spare = torch.npu.current_stream().record_event()
    stream.record_event().synchronize()
    torch.npu.set_compile_mode(jit_compile=True)
    ctypes.CDLL("libascendcl.so").simSetTaskQueueLag(0, 200_000)
    with stream:
        stream.record_event()
        x.tril()  # A legacy operator, which fails only when the queue reaches it.
        dropped = stream.record_event()
        if sys.argv[1] == "lost":
            time.sleep(1)
            del spare  # Its destructor takes the error, and tells nobody.

    def poll(event):
        while not event.query():
            time.sleep(0.001)

    async def wait(event):
        await event

    def callback(event):
        called = threading.Event()
        event.add_done_callback(lambda _: called.set())
        assert called.wait(20)
        event.query()

    waits = {
        "query": poll,
        "await": lambda event: asyncio.run(asyncio.wait_for(wait(event), 20)),
        "callback": callback,
        "synchronize": ds.Event.synchronize,
        "stream": lambda event: stream.synchronize(),
        "stream query": lambda event: stream.query(),
    }

    def attempt(name, event):
        try:
            waits[name](event)
        except RuntimeError as error:
            print("Tril" in str(error) or "has stopped" in str(error), flush=True)

    attempt(sys.argv[2], stream.record_event() if sys.argv[3] == "later" else dropped)
    for event in (dropped, stream.record_event()):
        for name in waits:
            attempt(name, event)
    os._exit(0)
"""


@pytest.mark.usefixtures("queue_on")
@pytest.mark.parametrize(
    "case",
    [
        "raised synchronize dropped",
        "raised await dropped",
        "lost query dropped",
        "lost callback later",
        "lost stream later",
    ],
)
def test_a_failure_in_the_queue_reaches_every_kind_of_wait(run_python, case):
    assert run_python(FAILURE, *case.split()).split() == ["True"] * 13
