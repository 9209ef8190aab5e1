"""Raw memory, pinned memory and `record_stream`, and that a long run leaks nothing."""

import collections
import ctypes
import gc
import itertools
import sys
import threading
import types
import weakref

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall


def test_raw_blocks_do_not_overlap(ds_stream):
    pointers = sorted(ds.raw_alloc(1000, stream) for stream in (None, None, ds_stream))
    assert pointers[0] > 0
    assert min(pointers[1] - pointers[0], pointers[2] - pointers[1]) >= 1000
    for pointer in pointers:
        ds.raw_delete(pointer)


@pytest.mark.ds_backends("cpu")
def test_raw_memory_holds_bytes(ds_backend):
    pointer = ds.raw_alloc(5)
    ctypes.memmove(pointer, b"bytes", 5)
    assert ctypes.string_at(pointer, 5) == b"bytes"
    ds.raw_delete(pointer)


def test_raw_memory_is_the_caching_allocators(vendor, ds_stream):
    gc.collect()
    before = vendor.memory_allocated()
    pointer = ds.raw_alloc(1 << 16, ds_stream)
    assert vendor.memory_allocated() - before >= 1 << 16
    ds.raw_delete(pointer)
    assert vendor.memory_allocated() <= before


def test_zero_bytes_is_the_null_pointer(ds_backend):
    assert ds.raw_alloc(0) == 0
    ds.raw_delete(0)


def test_an_unknown_pointer_is_not_freed(full):
    tensor, freed = full(1), ds.raw_alloc(8)
    ds.raw_delete(freed)
    for pointer in (freed, tensor.data_ptr(), 12345, -1):
        with pytest.raises(ValueError, match="raw_alloc"):
            ds.raw_delete(pointer)
    with pytest.raises(TypeError, match="ptr"):
        ds.raw_delete(None)


@pytest.mark.parametrize(
    ("size", "error"),
    [(-1, ValueError), (1 << 63, ValueError), (1.0, TypeError), (True, TypeError)],
)
def test_a_bad_size_is_refused(ds_backend, size, error):
    with pytest.raises(error, match="nbytes"):
        ds.raw_alloc(size)
    with pytest.raises(error, match=r"size\[1\]"):
        ds.empty_pinned(2, size)


def test_running_out_of_memory_raises(ds_backend):
    with pytest.raises(RuntimeError, match="memory"):
        ds.raw_alloc(1 << 50)


def test_pinned_memory_is_on_the_host(ds_backend, ds_device):
    with torch.device(ds_device):
        tensor = ds.empty_pinned((2, 3), dtype=torch.int16, device=ds_device)
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.int16, "cpu")
    assert ds_backend.is_pinned(tensor[1])
    assert not ds_backend.is_pinned(torch.empty(2))
    assert ds.empty_pinned(0, 4).shape == (0, 4)


def test_record_stream_keeps_nested_tensors_from_reuse(ds_stream, ds_device, full):
    box = {"a": [full(3, 1 << 18), None]}
    ds.record_stream(box, ds_stream)
    with ds_stream:
        stall(ds_stream, 0.1)
        result = box.pop("a")[0] * 2
    torch.full((1 << 18,), -1.0, device=ds_device)
    ds_stream.synchronize()
    assert result.cpu().unique().tolist() == [6]
    with pytest.raises(TypeError, match="tensors"):
        ds.record_stream(ds_stream, ds_stream)


def test_host_memory_is_held_while_in_use_and_then_released(ds_stream, eventually):
    host = ds.empty_pinned(8)
    alive = weakref.ref(host.untyped_storage())
    stall(ds_stream, 0.3)
    ds.record_stream(host, ds_stream)
    del host
    assert alive() is not None
    assert eventually(lambda: alive() is None)
    assert ds_stream.query()


def test_rounds_of_streams_forks_events_and_copies_grow_nothing(ds_backend, full):
    x, host = full(1, 16), ds.empty_pinned(16)

    def rounds(count):
        for _ in range(count):
            stream = ds.Stream()
            ds.fork(stream, torch.clone, x).join()
            # Each is waited for, since the events of a backlog are kept for reuse.
            finished = threading.Event()
            stream.record_event().add_done_callback(lambda _, finished=finished: finished.set())
            ds.copy(host, x, stream=stream).synchronize()
            assert finished.wait(5)
        gc.collect()
        return sys.getallocatedblocks(), threading.active_count()

    # Earlier tests may leave thousands of events for reuse, and each grows once. A leak goes on.
    later_blocks, threads = rounds(200)
    for _ in range(8):
        blocks, (later_blocks, later_threads) = later_blocks, rounds(2000)
        if later_blocks - blocks < 1000:
            break
    assert later_blocks - blocks < 1000
    assert later_threads <= threads + 32  # A dropped CPU stream's thread ends after a while.


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"a": x}.values(),
        lambda x: iter([x]),
        lambda x: types.SimpleNamespace(a=collections.deque([x])),
        lambda x: torch.nn.ParameterList([x]),
    ],
    ids=["view", "iterator", "namespace", "module"],
)
def test_record_stream_looks_into_any_container(ds_stream, wrap):
    host = ds.empty_pinned(8)
    alive = weakref.ref(host.untyped_storage())
    stall(ds_stream, 0.2)
    ds.record_stream(wrap(host), ds_stream)
    del host
    gc.collect(1)
    assert alive() is not None or ds_stream.query()
    with pytest.raises(TypeError, match="container"):
        ds.record_stream(object(), ds_stream)


@pytest.mark.ds_backends("cpu", "cuda", "rocm")
@pytest.mark.ds_no_race_check("it counts calls")
def test_streams_that_were_used_and_dropped_cost_a_copy_nothing(ds_backend, full):
    x, small = full(0, 1 << 18), ds.empty_pinned(4)

    def calls_in_a_copy():
        count, host = itertools.count(), ds.empty_pinned(1 << 18)
        sys.setprofile(lambda *_: next(count))
        ds.copy(x, host, stream=side)
        sys.setprofile(None)
        side.synchronize()
        return next(count)

    side = ds.Stream()
    before = max(calls_in_a_copy(), calls_in_a_copy())
    for stream in [ds.Stream() for _ in range(300)]:
        ds.copy(x[:4], small, stream=stream).synchronize()
    assert min(calls_in_a_copy(), calls_in_a_copy()) <= before + 20
