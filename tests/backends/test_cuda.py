"""What only NVIDIA's driver has: green contexts, and events that its other calls take."""

import ctypes

import pytest

import devstreams as ds
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("cuda")


def test_the_driver_takes_a_timed_event(ds_stream):
    start, end = ds.Event(enable_timing=True), ds.Event(enable_timing=True)
    start.record(ds_stream)
    stall(ds_stream, 0.02)
    end.record(ds_stream)
    expected, found = start.elapsed_time(end), ctypes.c_float()
    driver = ctypes.CDLL("libcuda.so.1")
    assert (
        driver.cuEventElapsedTime(ctypes.byref(found), start, ctypes.c_void_p(end.cuda_event)) == 0
    )
    assert found.value == pytest.approx(expected, rel=1e-3)


GREEN = """
    import ctypes, gc, torch
    from torch.cuda.green_contexts import GreenContext
    import devstreams as ds

    def is_green(stream):
        found, handle = ctypes.c_void_p(), ctypes.c_void_p(stream.native_handle)
        assert not ctypes.CDLL("libcuda.so.1").cuStreamGetGreenCtx(handle, ctypes.byref(found))
        return bool(found)

    def use(stream):
        ds.copy(x, host, stream=stream)
        ds.copy_blocks(y, x, range(64), range(64)[::-1], stream=stream, method="kernel").wait()
        return is_green(stream), ds.fork(stream, y.sum).join().item()

    x, y = torch.zeros(2, 64, 16, device="cuda").unbind()
    host = torch.ones(64, 16).pin_memory()
    y.sum().item()
    green = GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    print({use(ds.Stream()) for _ in range(40)})
    green.pop_context()
    print({use(ds.Stream()) for _ in range(100)})
    torch.cuda.synchronize()
    del green
    gc.collect()
    print({use(ds.Stream()) for _ in range(300)})
    ds.get_backend().synchronize()
"""


def test_nothing_that_is_recycled_belongs_to_a_green_context(ds_device, run_python):
    pytest.importorskip("torch.cuda.green_contexts")
    assert run_python(GREEN).splitlines() == ["{(False, 1024.0)}"] * 3
