"""The simulated CANN runtime is as strict as the tests on it assume."""

import ctypes
import signal
from ctypes import c_size_t, c_void_p

import pytest
import torch
from runtimes.cann.controls import has_graphs, simulator

import devstreams as ds

pytestmark = pytest.mark.ds_backends("npu")

H2H, H2D, D2H, D2D = range(4)
BAD_PARAMETER = {100000, 107000}
WRONG_CONTEXT = 107003


@pytest.fixture
def copy_2d(ds_stream):
    call = simulator().aclrtMemcpy2dAsync
    call.argtypes = [c_void_p, c_size_t, c_void_p, *[c_size_t] * 3, ctypes.c_int, c_void_p]

    def copy_2d(dst, src, kind, pitch=4, width=4, height=2, stream=ds_stream):
        sizes = width, height, kind, stream.native_handle
        return call(dst.data_ptr(), pitch, src.data_ptr(), pitch, *sizes)

    return copy_2d


def test_the_host_cannot_read_device_memory(run_python):
    simulator()
    program = """
        import ctypes, os, torch
        address = torch.ones(4, device="npu").data_ptr()
        if os.fork() == 0:
            ctypes.string_at(address, 4)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(program) == str(-signal.SIGSEGV)


def test_an_operator_that_is_not_simulated_raises_and_harms_nothing(full):
    simulator()
    with pytest.raises(RuntimeError, match="aclnnErf"):
        full(1).erf()
    assert (full(1) + 1).cpu().unique().tolist() == [2]


def test_a_fault_in_running_work_fails_the_next_wait(run_python):
    simulator()
    program = """
        import os, torch
        torch.ones(4, device="npu").index_select(0, torch.tensor([4], device="npu"))
        try:
            torch.npu.synchronize()
        except RuntimeError as error:
            print("507015" in str(error), flush=True)
        os._exit(0)
    """
    assert run_python(program) == "True"


def test_a_stream_needs_its_own_device_to_be_current(copy_2d):
    host, x = ds.empty_pinned(8, dtype=torch.uint8), torch.empty(8, device="npu:0")
    assert copy_2d(x, host, H2D, stream=ds.Stream(1)) == WRONG_CONTEXT


def test_a_2d_copy_keeps_to_the_documented_limits(copy_2d, ds_stream):
    host = ds.empty_pinned(6 << 20, dtype=torch.uint8)
    x = torch.empty_like(host, device="npu")
    refusals = [
        copy_2d(x, host, H2D, width=0),
        copy_2d(x, host, H2D, height=0),
        copy_2d(x, host, H2D, width=5),
        copy_2d(x, host, H2D, pitch=5_000_001, width=5_000_001, height=1),
        copy_2d(x, host, H2D, pitch=1, width=1, height=(5 << 20) + 1),
        copy_2d(x, host, H2D, pitch=1 << 30),
        copy_2d(x, host, D2H),
        copy_2d(x, x[8:], D2D),
        copy_2d(host, host[8:], H2H),
    ]
    assert set(refusals) <= BAD_PARAMETER
    assert copy_2d(x, host, H2D, pitch=5_000_000, width=5_000_000, height=1) == 0
    ds_stream.synchronize()


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [("side.wait_stream(main); x.record_stream(side)\nwith torch.npu.stream(side): x.add_(1)",
      "not joined"),
     ("side.wait_stream(main); main.wait_stream(side); side.wait_stream(main)", "not joined"),
     ("side.wait_stream(main); main.wait_stream(side); side.record_event()", "not joined"),
     ("main.query()", "not allowed in a graph capture")],
)  # fmt: skip
def test_a_capture_is_as_easy_to_break_as_a_real_one(run_python, mistake, reason):
    simulator()
    if not has_graphs():
        pytest.skip("the chip has no graphs")
    program = f"""
        import os, torch
        x, side = torch.ones(4, device="npu"), torch.npu.Stream()
        try:
            with torch.npu.graph(torch.npu.NPUGraph()):
                main = torch.npu.current_stream()
                exec({mistake!r})
        except RuntimeError as error:
            print(error, error.__context__, flush=True)
        os._exit(0)
    """
    assert reason in run_python(program)


def test_a_callback_runs_in_stream_order_unless_the_stream_has_been_stalled(run_python):
    simulator()
    program = """
        import ctypes, torch, devstreams as ds
        stream, stalled = ds.Stream(), ds.Stream()
        host, x = ds.empty_pinned(2).zero_(), torch.ones(2, device="npu")
        torch.npu._subscribe_report(stream)
        ds.copy(host, x, stream=stream)
        torch.npu._launch_host_func(stream, lambda tensor: print(tensor.tolist()), host)
        stream.synchronize()
        torch.npu._unsubscribe_report(stream)
        ds.testing.stall(stalled, 0.001)
        handle = ctypes.c_void_p(stalled.native_handle)
        print(ctypes.CDLL("libascendcl.so").aclrtSubscribeReport(ctypes.c_uint64(1), handle))
    """
    assert run_python(program).splitlines() == ["[1.0, 1.0]", "107011"]
