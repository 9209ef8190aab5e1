"""Copies of memory that is freed, shared, wrapped, scarce or oddly pinned."""

import contextlib
import gc
import mmap
import time

import numpy as np
import pytest
import torch
from hazards import SIZE, late, scribble, values
from subclasses import Tagged, Wrapper

import devstreams as ds
from devstreams.testing import stall

on_gpus = pytest.mark.ds_backends("cuda", "rocm")

FREES = {
    "the storage's resize_": lambda x: x.untyped_storage().resize_(0),
    "the tensor's resize_": lambda x: x.resize_(4 * SIZE),
    "share_memory_": lambda x: x.share_memory_(),
    "set_": lambda x: x.set_(),
}


@pytest.mark.ds_no_race_check("growing and sharing copy the old contents")
@pytest.mark.parametrize("free", FREES.values(), ids=FREES)
def test_the_pinned_side_may_be_given_other_memory(ds_stream, full, free):
    def pinned(value):
        return [ds.empty_pinned(SIZE).fill_(value) for _ in range(4)]

    x, y, source, target = full(0, SIZE), full(5, SIZE), *pinned(3)[:2]
    stall(ds_stream, 0.2)
    ds.copy(x, source, stream=ds_stream)
    done = ds.copy(target, y, stream=ds_stream)
    free(source)
    free(target)
    strangers = pinned(-1)
    done.synchronize()
    assert values(x) == [3]
    assert values(torch.cat(strangers)) == [-1]


def test_a_queued_source_survives_freeing_its_storage(ds_stream, ds_device, full):
    x, host = full(3, SIZE), ds.empty_pinned(SIZE)
    stall(ds_stream, 0.1)
    done = ds.copy(host, x, stream=ds_stream)
    x.untyped_storage().resize_(0)
    scribble(ds_device)
    done.synchronize()
    assert values(host) == [3]


def test_a_third_streams_tensor_survives_the_wait(ds_stream, ds_device, full):
    third, host = ds.Stream(), ds.empty_pinned(SIZE)
    with third:
        box = [full(3, SIZE)]
    stall(ds_stream, 0.1)
    done = ds.copy(host, box.pop(), stream=ds_stream)
    done.wait()
    with third:
        scribble(ds_device)
    done.synchronize()
    assert values(host) == [3]


class Weight(torch.nn.Parameter):
    pass


@pytest.mark.parametrize(
    "wrap",
    [lambda x: Weight(x, requires_grad=False), lambda x: x.as_subclass(Tagged), Wrapper],
    ids=["parameter", "subclass", "wrapper"],
)
def test_a_subclass_does_not_block_the_host(vendor, ds_stream, full, wrap):
    x, host, back = full(0), ds.empty_pinned(1024).fill_(3), ds.empty_pinned(1024).fill_(0)
    stall(ds_stream, 0.3)
    ds.copy(wrap(x), wrap(host), stream=ds_stream)
    done = ds.copy(wrap(back), wrap(x), stream=ds_stream)
    assert not done.query()
    done.synchronize()
    assert values(back) == [3]


def test_a_wrapper_is_copied_through_its_tensors_and_kept(ds_stream, ds_device, full):
    host = Wrapper(ds.empty_pinned(SIZE))
    version = host._version
    stall(ds_stream, 0.1)
    done = ds.copy(host, Wrapper(full(3, SIZE)), stream=ds_stream)
    scribble(ds_device)
    done.synchronize()
    assert values(host.inner) == [3]
    assert host._version > version


@pytest.mark.parametrize("dtype", [torch.uint4, torch.bits8, torch.float4_e2m1fn_x2])
@pytest.mark.ds_backends("cpu", "cuda", "rocm")
def test_a_dtype_without_operators_moves_as_bytes(put, dtype):
    source = put.noise(6000, 4000)
    there, back = put("device", torch.zeros_like(source)), torch.zeros_like(source)
    ds.copy(there.view(dtype)[:, 1:], source.view(dtype)[:, 1:]).synchronize()
    ds.copy(back.view(dtype), there.view(dtype)).synchronize()
    assert torch.equal(back[:, 1:], source[:, 1:])


def test_no_blocks_of_many_unmergeable_axes(put, places):
    dst, src = (put(place, put.noise(3, 4, 4, 4, 4, 4, seed=len(place))) for place in places)
    before, part = dst.cpu().clone(), np.s_[:, :3, :3, :3, :3, :3]
    ds.copy_blocks(dst[part], src[part], [], []).synchronize()
    assert torch.equal(dst.cpu(), before)


@contextlib.contextmanager
def no_device_memory():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_gpus
@pytest.mark.parametrize("place", ["pinned", "pageable"])
def test_a_full_device_gets_a_method_that_needs_no_memory(put, ds_stream, place):
    source = torch.randn(2048, 2048)
    x, order = put("device", source), torch.randperm(2048)
    half, turned, blocks = put(place, source.half() * 0), *(put(place, source * 0) for _ in "ab")
    with no_device_memory():
        ds.copy(half, x, stream=ds_stream)
        ds.copy(turned.t(), x, stream=ds_stream)
        ds.copy_blocks(blocks, x, order, torch.arange(2048), stream=ds_stream).synchronize()
        ds.copy(x, half, stream=ds_stream).synchronize()
    assert torch.equal(turned.t(), source)
    assert torch.equal(blocks[order], source)
    assert torch.equal(x.cpu(), source.half().float())


@contextlib.contextmanager
def registered(tensor, *pieces):
    runtime, starts = torch.cuda.cudart(), [tensor.data_ptr() + start for start, _ in pieces]
    for address, (start, stop) in zip(starts, pieces, strict=True):
        torch.cuda.check_error(runtime.cudaHostRegister(address, stop - start, 0))
    try:
        yield
    finally:
        for address in starts:
            runtime.cudaHostUnregister(address)


@on_gpus
@pytest.mark.parametrize("gap", [0, 1 << 18], ids=["adjacent", "with a gap"])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, :100], np.s_[:, ::2], np.s_[:8]])
def test_memory_that_is_registered_in_pieces(put, gap, part):
    source = put.noise(1024, 1024)
    host = torch.frombuffer(mmap.mmap(-1, 1 << 20), dtype=torch.uint8).view(1024, 1024)
    x = put("device", source[part] * 0)
    with registered(host, (0, 1 << 19), ((1 << 19) + gap, 1 << 20)):
        ds.copy(x, host.copy_(source)[part]).synchronize()
        ds.copy(host.zero_()[part], x).synchronize()
    assert torch.equal(host[part], source[part])


@on_gpus
def test_releasing_another_librarys_pinned_memory_breaks_no_capture(capture, ds_stream, full):
    cupy = pytest.importorskip("cupy")
    x = full(0)
    for wait in (ds.Event.synchronize, ds.Event.wait):
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(4096), 0)
        host = torch.frombuffer(memory, dtype=torch.float32).fill_(3)
        stall(ds_stream, 0.05)
        wait(ds.copy(x, host, stream=ds_stream))
        del host, memory
        with capture() as graph:
            x.add_(1)
            time.sleep(0.1)
        graph.replay()
        assert values(x) == [4]
        del graph  # Or it would be destroyed inside the next capture.


@on_gpus
@pytest.mark.parametrize("copier", ["sender", "receiver"])
def test_a_tensor_that_two_processes_share_is_kept(run_python, tmp_path, copier):
    (tmp_path / "peers.py").write_text("""
import torch, devstreams as ds

def download(box):
    host, side = ds.empty_pinned(1 << 18), ds.Stream()
    ds.testing.stall(side, 1)
    done = ds.copy(host, box.pop(), stream=side)
    done.wait()
    return lambda: (done.synchronize(), print(host.unique().tolist(), flush=True))

def receive(pipe, copier):
    box = [pipe.recv()]
    finish = download(box) if copier == "receiver" else box.clear() or int
    pipe.send("dropped")
    pipe.recv()
    finish()

def send(copier):
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    peer = context.Process(target=receive, args=(theirs, copier))
    box = [torch.full((1 << 18,), 3.0, device="cuda")]
    peer.start()
    pipe.send(box[0])
    pipe.recv()
    finish = download(box) if copier == "sender" else box.clear() or int
    torch.cuda.ipc_collect()
    [torch.full((1 << 18,), -1.0, device="cuda") for _ in range(4)]
    pipe.send("overwritten")
    finish()
    peer.join()
""")
    assert run_python(f"import peers; peers.send({copier!r})") == "[3.0]"


@pytest.mark.ds_no_race_check("sharing copies the old contents")
def test_the_pinned_side_of_a_copy_inside_a_branch_may_be_shared(vendor, ds_stream, full):
    x, host = full(0, SIZE), ds.empty_pinned(SIZE).fill_(3)
    branch = ds.fork(ds_stream, late(lambda: ds.copy(x, host), 0.2))
    host.share_memory_()
    strangers = [ds.empty_pinned(SIZE).fill_(-1) for _ in range(4)]
    branch.join()
    assert (values(x), values(strangers[0])) == ([3], [-1])


def test_a_pinned_source_may_be_dropped_on_the_default_stream(ds_stream, full):
    x, main = full(0, SIZE), ds.default_stream()
    with main:
        stall(main, 0.1)
        ds.copy(x, ds.empty_pinned(SIZE).fill_(3))
        strangers = [ds.empty_pinned(SIZE).fill_(-1) for _ in range(4)]
        assert (values(x), values(strangers[0])) == ([3], [-1])


def test_copies_that_nobody_waits_for_do_not_exhaust_the_device(vendor, ds_stream, ds_device):
    host, size = ds.empty_pinned(1024), 8 << 20
    gc.collect()
    vendor.empty_cache()
    room = vendor.memory_reserved() + 6 * 4 * size
    vendor.set_per_process_memory_fraction(room / vendor.get_device_properties().total_memory)
    try:
        stall(ds_stream, 0.5)
        for _ in range(12):
            done = ds.copy(host, torch.empty(size, device=ds_device)[:1024], stream=ds_stream)
        done.synchronize()
    finally:
        vendor.set_per_process_memory_fraction(1.0)
    assert ds_stream.query()


def test_a_subclass_that_reads_the_host_at_once_sees_an_earlier_download(vendor, ds_stream, full):
    class Packing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_:
                args = args[0], args[1].clone()
            return super().__torch_function__(func, types, args, kwargs)

    x, y, host = full(3), full(0), ds.empty_pinned(1024).fill_(0)
    stall(ds_stream, 0.1)
    ds.copy(host, x, stream=ds_stream)
    ds.copy(y.as_subclass(Packing), host, stream=ds_stream).synchronize()
    assert values(y) == [3]


def test_one_event_covers_a_wrappers_parts_on_the_host_and_on_the_device(vendor, ds_stream, full):
    class Scaled(Wrapper):
        def __tensor_flatten__(self):
            return ["inner", "scale"], None

    def scaled(inner, scale):
        tensor = Scaled(inner)
        tensor.scale = torch.tensor([scale])
        return tensor

    dst, src = scaled(ds.empty_pinned(1024).fill_(0), 0), scaled(full(3), 2)
    stall(ds.current_stream(), 0.1)
    ds.copy(dst, src).synchronize()
    assert (values(dst.inner), values(dst.scale)) == ([3], [2])


def test_a_staging_buffer_is_not_refilled_before_its_upload(vendor, ds_stream, ds_device, put):
    class SlowLink(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_:
                stall(ds_stream, 0.1)
            return func(*args, **(kwargs or {}))

    sources = [put.noise(1024, seed=seed) for seed in range(2)]
    targets = [put("device", source * 0) for source in sources]
    with SlowLink():
        ds.copy(targets[0], sources[0], stream=ds_stream, method="staged")
    ds.copy(targets[1], sources[1], method="staged").synchronize()
    ds_stream.synchronize()
    assert torch.equal(torch.stack(targets).cpu(), torch.stack(sources))
