"""Launches follow the rules for `stream=` and for lifetime, on threads and in graphs."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hazards import free_unseen

import devstreams as ds
from devstreams.testing import stall

N = 1024


@pytest.fixture
def double(load, full):
    """`double(x, out, stream=None)`, warmed up."""
    kernel = load("affine")

    def double(x, out, **options):
        return kernel[4](x, 2.0, None, 0, out, 0, N, **options)[0]

    double(full(0), full(0))
    return double


@pytest.mark.parametrize("given", [lambda s: s, lambda s: s.native_handle], ids=["ours", "handle"])
def test_a_given_stream_comes_after_the_current_one(double, full, ds_stream, given):
    for value in (1, 2):
        x, out = full(0), full(0)
        with ds.Stream():
            stall(ds.current_stream(), 0.05)
            x.fill_(value)
            double(x, out, stream=given(ds_stream))
        ds_stream.synchronize()
        assert torch.equal(out, full(2 * value))


@pytest.mark.ds_no_race_check("it looks before the launch has run")
def test_a_launch_is_queued_on_the_given_stream_without_waiting(double, full, ds_stream):
    for _ in range(2):
        x, out = full(1), full(0)
        stall(ds_stream, 0.3)
        double(x, out, stream=ds_stream)
        assert not out.cpu().any()
        ds_stream.synchronize()
        assert torch.equal(out, full(2))


def test_a_launch_obeys_with(double, full, ds_stream):
    for value in (1, 2):
        x, out = full(0), full(0)
        with ds_stream:
            stall(ds_stream, 0.05)
            x.fill_(value)
            double(x, out)
        ds_stream.synchronize()
        assert torch.equal(out, full(2 * value))


@pytest.mark.parametrize("selected", [False, True], ids=["stream=", "with"])
def test_a_dropped_input_outlives_the_launch(double, full, ds_stream, selected):
    # Later rounds meet an address that the launcher has seen with another tensor.
    for _ in range(3):
        x, out = full(1), full(0)
        stall(ds_stream, 0.05)
        with ds.stream(ds_stream if selected else None):
            double(x, out, stream=None if selected else ds_stream)
        del x
        reused = [torch.full_like(out, 9) for _ in range(8)]
        ds_stream.synchronize()
        assert torch.equal(out, full(2))
        del reused


@pytest.mark.usefixtures("vendor")
def test_an_input_that_was_given_new_memory_outlives_its_launch(double, full, ds_stream):
    x, out = full(1), full(0)
    for _ in range(20):
        double(x, out, stream=ds_stream)
    ds_stream.synchronize()
    for nbytes in (0, x.nbytes):  # A new block, most likely at the old address.
        x.untyped_storage().resize_(nbytes)
        ds_stream.backend.synchronize()
    x.fill_(3)
    stall(ds_stream, 0.2)
    double(x, out, stream=ds_stream)
    del x
    reused = [torch.full_like(out, 9) for _ in range(8)]
    ds_stream.synchronize()
    assert torch.equal(out, full(6))
    del reused


def test_an_imported_tensor_outlives_the_launch(double, full, ds_stream):
    for _ in range(2):
        x, out = torch.from_dlpack(full(1)), full(0)
        stall(ds_stream, 0.05)
        double(x, out, stream=ds_stream)
        del x
        reused = [torch.full_like(out, 9) for _ in range(8)]
        ds_stream.synchronize()
        assert torch.equal(out, full(2))
        del reused


@pytest.mark.parametrize("given", [False, True])
def test_memory_is_released_after_the_launch(double, full, ds_stream, eventually, given):
    x, out = full(1), full(0)
    storage = weakref.ref(x.untyped_storage())
    for _ in range(20):
        double(x, out, stream=ds_stream if given else None)
    del x
    assert eventually(lambda: storage() is None)


@pytest.mark.usefixtures("vendor")
def test_memory_does_not_grow_while_the_host_runs_ahead(double, full, ds_stream):
    with ds_stream:
        x, addresses = full(1), set()
        stall(ds_stream, 0.1)
        for _ in range(100):
            x = double(x, torch.empty_like(x))
            addresses.add(x.data_ptr())
        assert len(addresses) <= 3
        assert torch.equal(x, full(2**100))


@pytest.mark.ds_backends("cpu")
def test_a_queued_launch_that_finds_its_storage_gone_fails(double, full, ds_stream):
    x = full(1)
    stall(ds_stream, 0.2)
    double(x, full(0), stream=ds_stream)
    free_unseen(x)
    with pytest.raises(ds.DevStreamsError, match="resized"):
        ds_stream.synchronize()


@pytest.mark.ds_no_race_check("it has a race on purpose")
def test_the_checker_sees_what_a_launch_reads_and_writes(double, full, ds_stream):
    x, out = full(1), full(0)
    double(x, out, stream=ds_stream)
    ds_stream.synchronize()
    with ds.check_races():
        double(x, out, stream=ds_stream)
        x.clone()
        ds.current_stream().wait_stream(ds_stream)
        assert torch.equal(out.cpu(), torch.full((N,), 2.0, device="cpu"))
    for touch in (out.clone, x.zero_):
        with pytest.raises(ds.RaceError, match="affine"), ds.check_races():  # noqa: PT012
            double(x, out, stream=ds_stream)
            touch()
        ds_stream.synchronize()


def test_a_bad_stream_is_refused(double, full, ds_backend):
    with pytest.raises(TypeError, match="a stream is"):
        double(full(1), full(0), stream="side")
    if ds_backend.name != "cpu":
        with pytest.raises(ValueError, match="the stream is <CpuStream"):
            double(full(1), full(0), stream=ds.Stream("cpu"))


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_a_kernel(load, full, ds_device, own_streams):
    kernel, totals = load("affine"), [full(0) for _ in range(6)]

    def count(step):
        total = totals[step]
        with ds.stream(ds.Stream(ds_device) if own_streams else None):
            for _ in range(300):
                kernel[4](total, 1.0, None, step, total, 0, N)
        ds.get_backend(ds_device).synchronize(ds_device)

    with ThreadPoolExecutor(len(totals)) as pool:
        list(pool.map(count, range(len(totals))))
    for step, total in enumerate(totals):
        assert torch.equal(total, full(300 * step))


def test_a_new_thread_can_load(load, full):
    x, out = full(1), full(0)
    with ThreadPoolExecutor(1) as pool:
        kernel = pool.submit(load, "split").result()
    assert torch.equal(kernel[4](full(0), x, out, N)[0], full(2))


def test_launches_are_captured_in_a_graph(double, full, capture, ds_stream):
    x, middle, out = full(1), full(0), full(0)
    with capture() as graph:
        double(x, out)
        double(out, middle)
        for _ in range(2):
            double(middle, out, stream=ds_stream)
        ds.current_stream().wait_stream(ds_stream)
    assert not out.any()
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert torch.equal(out, full(8 * value))


def test_a_kernel_can_be_loaded_during_a_capture_and_dropped(load, full, capture):
    out = full(0).int()
    with capture() as graph:
        load("programs")[3](out)
    graph.replay()
    assert out[:4].tolist() == [0, 1, 2, 0]
