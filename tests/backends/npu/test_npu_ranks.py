"""A process that keeps to npu:1 must not open npu:0, where every new thread starts."""

import pytest

pytestmark = pytest.mark.ds_backends("npu")

PROGRAM = """
    import asyncio, ctypes, threading, time, torch, devstreams as ds
    from concurrent.futures import ThreadPoolExecutor

    def is_open():
        active = ctypes.c_int()
        ctypes.CDLL("libascendcl.so").aclrtGetPrimaryCtxState(0, None, ctypes.byref(active))
        return bool(active.value)

    torch.npu.set_device(1)
    x, host = torch.ones(256, device="npu"), ds.empty_pinned(256)
    side, other = ds.Stream(), ds.Stream()
    done = ds.copy(x, host, stream=side)

    async def wait():
        await side.record_event()

    def callback():
        called, event = threading.Event(), ds.Event("npu:1")
        event.record(side)
        event.add_done_callback(lambda _: called.set())
        del event
        assert called.wait(20)

    def timed():
        start, end = (side.record_event(ds.Event("npu:1", enable_timing=True)) for _ in range(2))
        start.elapsed_time(end)

    calls = {
        "query": lambda: (done.query(), side.query(), side.is_capturing()),
        "synchronize": lambda: (done.synchronize(), side.synchronize(), side.synchronize(20)),
        "record": lambda: side.record_event().synchronize(),
        "wait": lambda: (other.wait_stream(side), other.wait_event(done), done.wait(other)),
        "await": lambda: asyncio.run(wait()),
        "callback": callback,
        "timing": timed,
        "new streams": lambda: (ds.Stream(1), ds.Stream(1, -1), ds.current_stream(1)),
        "device": lambda: ds.get_backend().synchronize(1),
        "copy": lambda: ds.copy(x, host, stream=side).synchronize(),
        "handle": lambda: side.native_handle,
        "record_stream": lambda: ds.record_stream([x, host], other),
    }
    for name, call in calls.items():
        with ThreadPoolExecutor(1) as thread:
            for _ in range(2):  # The thread's state differs after the first.
                ds.testing.stall(side, 0.01)
                thread.submit(call).result()
            assert thread.submit(torch.npu.current_device).result() == 0, name
        time.sleep(0.02)
        assert not is_open(), name
    print(len(calls))
"""


def test_no_thread_opens_the_first_device(ds_backend, run_python):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    assert int(run_python(PROGRAM)) > 0


def test_events_that_a_worker_drops_are_freed(ds_backend, run_python):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    program = """
        import gc, threading, torch, devstreams as ds
        torch.npu.set_device(1)
        side = ds.Stream()
        events = [side.record_event(ds.Event()) for _ in range(100)]
        worker = threading.Thread(target=events.clear)
        worker.start(), worker.join()
        side.record_event().synchronize()
        print(sum(type(each) is side.backend.event_class for each in gc.get_objects()))
    """
    assert int(run_python(program)) < 10
