"""Native handles on the GPUs that torch calls `cuda`."""

import gc
import threading
import weakref

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("cuda", "rocm")


class Lender:
    def __init__(self, answer):
        self.answer = answer

    def __cuda_stream__(self):
        return self.answer


@pytest.mark.parametrize("handle", [0, 1])
def test_the_null_and_legacy_handles_are_the_default_stream(ds_backend, handle):
    assert ds.Stream.from_handle(handle).pack() == ds.default_stream().pack()


def test_the_per_thread_handle_is_refused(ds_backend):
    with pytest.raises(ValueError, match="each thread"):
        ds.Stream.from_handle(2)


def test_two_names_for_one_queue_are_equal(ds_backend):
    pooled = torch.cuda.Stream(priority=-1)
    borrowed = ds.Stream.from_handle(pooled.cuda_stream)
    assert borrowed == pooled == ds.as_stream(pooled)
    assert borrowed == torch.cuda.ExternalStream(pooled.cuda_stream)
    assert hash(borrowed) == hash(ds.as_stream(pooled)) == hash(pooled)
    assert borrowed.priority == -1


def test_the_stream_protocol_works_both_ways(ds_stream):
    assert ds_stream.__cuda_stream__() == (0, ds_stream.native_handle)
    assert ds.as_stream(Lender(ds_stream.__cuda_stream__())) == ds_stream
    with pytest.raises(ValueError, match=r"\(0, handle\)"):
        ds.as_stream(Lender((1, ds_stream.native_handle)))


def test_another_librarys_stream_outlives_the_tensors_used_on_it(full):
    cupy = pytest.importorskip("cupy", reason="CuPy lends the stream")
    source, target = full(3), full(0)
    theirs = cupy.cuda.Stream(non_blocking=True)
    lender = Lender((0, theirs.ptr))
    lender.owner, alive = theirs, weakref.ref(lender)
    stall(lender, 0.05)
    done = ds.copy(target, source, stream=lender)
    del theirs, lender, source
    gc.collect()
    done.synchronize()
    assert alive() is not None
    assert target.sum().item() == 3 * len(target)


def test_the_default_stream_works_on_a_thread_with_no_context(ds_stream, full):
    x, default, answers = full(1), ds.default_stream(), []
    ds_stream.wait_stream(default)
    stall(default, 0.2)
    x.add_(1)
    for job in (lambda: answers.append(default.query()), lambda: ds_stream.wait_stream(default)):
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()
    with ds_stream:
        assert x[0].item() == 2
    assert answers == [False]


@pytest.mark.ds_backends("cuda")
def test_priorities_cover_the_drivers_whole_range(ds_backend):
    runtime = pytest.importorskip("cuda.bindings.runtime", reason="it gives the driver's answer")
    assert ds_backend.priority_range() == runtime.cudaDeviceGetStreamPriorityRange()[1:]


def test_a_lent_stream_is_placed_on_its_own_device(ds_backend):
    last = ds_backend.device_count() - 1
    lender = Lender((0, torch.cuda.Stream(last).cuda_stream))
    assert ds.as_stream(lender).device_index == last


def test_borrowing_a_stream_for_each_request_is_refused_in_the_end(run_python):
    pytest.importorskip("cupy", reason="CuPy lends the streams")
    program = """
        import cupy, devstreams as ds
        class Lender(cupy.cuda.Stream):
            def __cuda_stream__(self):
                return 0, self.ptr
        try:
            for count in range(5000):
                ds.as_stream(Lender(non_blocking=True))
        except ds.DevStreamsError:
            print(count)
    """
    assert run_python(program) == "4096"
