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


@pytest.mark.usefixtures("queue_on")
def test_a_failure_in_the_queue_is_raised_and_later_waits_do_not_hang(run_python):
    program = """
        import ctypes, os, torch, devstreams as ds
        x = torch.ones(4, 4, device="npu")
        stream = ds.current_stream()
        stream.synchronize()
        torch.npu.set_compile_mode(jit_compile=True)
        ctypes.CDLL("libascendcl.so").simSetTaskQueueLag(200_000)
        stream.record_event()
        x.tril()  # A legacy operator, which fails only when the queue reaches it.
        done = stream.record_event()
        for waitable in (done, stream):
            try:
                waitable.synchronize()
            except RuntimeError as error:
                print(type(error).__name__, "Tril" in str(error), flush=True)
        os._exit(0)
    """
    report = run_python(program).splitlines()
    assert report == ["RuntimeError True", "DevStreamsError False"]
