"""The ordering and lifetime rules of `copy`, and what it refuses."""

import threading
import time
import weakref

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall

ACCELERATORS = pytest.mark.usefixtures("vendor")
SHAPES = {
    "flat": lambda t: t.view(-1),
    "rows": lambda t: t[:, 16:80],
    "bytes": lambda t: t[:4, :32:2],
    "transposed": lambda t: t[:8, :8].t(),
}
each_shape = pytest.mark.parametrize("pick", SHAPES.values(), ids=SHAPES)


def zeros(*shape):
    return torch.zeros(shape or (32, 128), dtype=torch.uint8)


def test_every_method_runs_after_the_current_stream(put, places, each_method):
    values, main = put.noise(32, 128), ds.Stream()
    late, src, dst = put("device", values), put(places[1], zeros()), put(places[0], zeros())
    for method, queue in each_method(dst[:, 16:], src[:, 16:]):
        queue().synchronize()
        src.copy_(zeros())
        stall(main, 0.03)
        ds.copy(src, late, stream=main)
        with main:
            done = queue()
        done.synchronize()
        assert torch.equal(dst.cpu()[:, 16:], values[:, 16:]), method
        src.copy_(zeros())


@each_shape
def test_an_upload_right_after_a_download_sees_it(put, each_method, ds_stream, pick):
    first, host, last = put("device", zeros()), put("pinned", zeros()), put("device", zeros())
    downloads = list(each_method(pick(host), pick(first)))
    uploads = list(each_method(pick(last), pick(host)))
    for seed, (down, download) in enumerate(downloads):
        for step, (up, upload) in enumerate(uploads):
            values = put.noise(32, 128, seed=10 * seed + step)
            first.copy_(values)
            stall(ds_stream, 0.002)
            download()
            upload().synchronize()
            assert torch.equal(pick(last.cpu()), pick(values)), (down, up)


@each_shape
@pytest.mark.parametrize("upload", [True, False])
def test_a_pinned_copy_does_not_block(put, ds_stream, stalled, pick, upload):
    pair = pick(put("device", zeros())), pick(put("pinned", zeros()))
    dst, src = pair if upload else pair[::-1]
    assert not ds.plan_copy(dst, src, stream=ds_stream).blocks
    stalled(lambda: ds.copy(dst, src, stream=ds_stream), 0.2)
    assert not ds.copy(dst, src, stream=ds_stream).query()


@pytest.mark.ds_backends("cuda", "rocm")
def test_a_pinned_conjugate_view_does_not_block(put):
    host, device = (
        put(place, torch.ones(64, dtype=torch.cfloat)) for place in ("pinned", "device")
    )
    assert not ds.plan_copy(device, host.conj()).blocks
    assert not ds.plan_copy(host.conj(), device).blocks


@ACCELERATORS
def test_a_pageable_copy_says_that_it_blocks(put, ds_stream):
    dst, src = zeros(), put("device", put.noise(32, 128))
    assert ds.plan_copy(dst, src).blocks
    stall(ds_stream, 0.05)
    ds.copy(dst, src, stream=ds_stream)
    assert torch.equal(dst, src.cpu())


@each_shape
def test_the_event_of_a_repeated_pageable_download_has_every_use(put, ds_stream, pick):
    other, called = ds.Stream(ds_stream.device), threading.Event()
    for seed in (0, 1):
        values = put.noise(32, 128, seed=seed)
        dst, src = zeros(), put("device", values)
        ds_stream.wait_stream(ds.current_stream(ds_stream.device))
        with ds_stream:
            stall(ds_stream, 0.02)
            done = ds.copy(pick(dst), pick(src))
        done.synchronize()
        assert torch.equal(pick(dst), pick(values))
    assert done.query()
    assert done.device == ds_stream.device
    done.synchronize(timeout=0)
    other.wait_event(done)
    done.add_done_callback(lambda event: called.set())
    assert called.wait(5)
    assert done.event_id or done.device.type == "cpu"
    stall(other, 0.2)
    done.record(other)
    assert not done.query()
    done.synchronize()
    assert other.query()


@pytest.mark.parametrize("place", ["pinned", "device"])
@pytest.mark.parametrize("selected", [False, True])
def test_a_dropped_source_is_not_reused(put, ds_stream, stalled, place, selected):
    values = put.noise(32, 128)
    dst, src = put("device", zeros()), put(place, values)
    stalled(lambda: ds.copy(dst[:, :64], put(place, zeros())[:, :64], stream=ds_stream))
    with ds.stream(ds_stream if selected else None):
        done = ds.copy(dst[:, :64], src[:, :64], stream=None if selected else ds_stream)
    del src
    others = [put(place, zeros()) for _ in range(8)]
    done.synchronize()
    assert torch.equal(dst.cpu()[:, :64], values[:, :64])
    del others


@pytest.mark.parametrize("place", ["pinned", "device"])
def test_a_dropped_destination_is_not_reused(put, ds_stream, stalled, place):
    src = put("device", put.noise(32, 128))
    dst = put(place, zeros())
    stalled(lambda: ds.copy(put(place, zeros()), src, stream=ds_stream))
    done = ds.copy(dst, src, stream=ds_stream)
    del dst
    others = [put(place, zeros()) for _ in range(8)]
    done.synchronize()
    assert not any(other.cpu().any() for other in others)


@ACCELERATORS
def test_a_copy_survives_freeing_the_device_storage(put, ds_stream):
    values = put.noise(32, 128)
    dst, src = put("pinned", zeros()), put("device", values)
    stall(ds_stream, 0.05)
    done = ds.copy(dst, src, stream=ds_stream)
    src.untyped_storage().resize_(0)
    others = [put("device", zeros()) for _ in range(8)]
    done.synchronize()
    assert torch.equal(dst, values)
    del others


def test_host_memory_is_released_soon_after(put, ds_stream, eventually):
    dst, src = put("device", zeros()), put("pinned", zeros())
    storage = weakref.ref(src.untyped_storage())
    stall(ds_stream, 0.05)
    ds.copy(dst, src, stream=ds_stream)
    del src
    assert storage() is not None
    assert eventually(lambda: storage() is None)


@ACCELERATORS
def test_recording_the_event_again_keeps_the_memory_until_the_copy_is_done(
    put, ds_stream, stalled, eventually
):
    values, idle = put.noise(32, 128), ds.Stream()
    dst, src = put("device", zeros()), put("pinned", values)
    storage = weakref.ref(src.untyped_storage())
    stalled(lambda: ds.copy(dst, put("pinned", zeros()), stream=ds_stream), 0.5)
    done = ds.copy(dst, src, stream=ds_stream)
    del src
    done.record(idle)
    done.synchronize()
    time.sleep(0.1)
    assert storage() is not None
    assert eventually(lambda: storage() is None)
    assert torch.equal(dst.cpu(), values)


@ACCELERATORS
def test_kept_events_do_not_keep_the_memory_of_many_copies(put, ds_stream, eventually):
    dst, events, storages = put("device", zeros()), [], []
    for _ in range(200):
        src = put("pinned", zeros())
        storages.append(weakref.ref(src.untyped_storage()))
        events.append(ds.copy(dst, src, stream=ds_stream))
    del src
    assert eventually(lambda: not any(storage() for storage in storages))


@ACCELERATORS
def test_a_large_copy_releases_what_other_streams_have_finished(put):
    dst, storages = put("device", zeros(1 << 20)), []
    for stream in [ds.Stream() for _ in range(6)]:
        src = put("pinned", zeros(1 << 20))
        storages.append(weakref.ref(src.untyped_storage()))
        ds.copy(dst, src, stream=stream).synchronize()
    assert sum(storage() is not None for storage in storages) <= 2


def test_a_sparse_tensor_is_refused_after_a_dense_one_with_its_strides(put):
    dst, src = put("device", zeros()), put("pinned", zeros(1, 1) + 1).expand(32, 128)
    for _ in range(2):
        ds.copy(dst, src).synchronize()
    with pytest.raises(ValueError, match="src must be a dense"):
        ds.copy(dst, zeros().to_sparse())
    assert dst.cpu().all()


def test_the_version_counter_moves_at_the_call(put, places, each_method):
    dst, src = put(places[0], zeros()), put(places[1], zeros())
    for method, queue in each_method(dst[:, :64], src[:, :64]):
        before = dst._version, src._version
        queue()
        assert dst._version > before[0], method
        assert src._version == before[1], method


@each_shape
def test_pinned_copies_are_captured(put, capture, pick):
    source, middle, result = put("pinned", zeros()), put("device", zeros()), put("pinned", zeros())
    with capture() as graph:
        ds.copy(pick(middle), pick(source))
        ds.copy(pick(result), pick(middle))
    for seed in range(2):
        source.copy_(put.noise(32, 128, seed=seed))
        graph.replay()
        ds.current_stream().synchronize()
        assert torch.equal(pick(result), pick(source))


def test_a_copy_that_blocks_raises_in_a_capture_and_leaves_it_whole(put, capture, ds_stream):
    dst, src = put("device", zeros()), put("pinned", put.noise(32, 128))
    with capture() as graph:
        for stream in (None, ds_stream):
            with pytest.raises(ds.DevStreamsError, match="capture"):
                ds.copy(dst, zeros(), stream=stream)
        ds.copy(dst, src)
    graph.replay()
    assert torch.equal(dst.cpu(), src)


def test_new_threads_stage_at_the_same_time(put, ds_device):
    values = [put.noise(3 << 20, seed=seed) for seed in range(4)]
    results = [torch.zeros_like(each) for each in values]
    middles = [put("device", each) for each in results]
    pinned = put("pinned", zeros())
    streams = [ds.Stream() for _ in values]

    def work(index):
        ds.copy(middles[index][:4096], pinned.view(-1), stream=streams[index])
        ds.copy(middles[index], values[index], stream=streams[index])
        ds.copy(results[index], middles[index], stream=streams[index]).synchronize()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(map(torch.equal, results, values))


def test_copies_between_two_devices(ds_backend, put):
    if ds_backend.device_count() < 2:
        pytest.skip("it needs two devices")
    values = put.noise(32, 128)
    first, second = (ds_backend.devices[index] for index in (0, 1))
    for stream in (None, ds.Stream(first), ds.Stream(second)):
        dst = zeros().to(second)
        ds.copy(dst, values.to(first), stream=stream).synchronize()
        assert torch.equal(dst.cpu(), values)
    late, src = values.to(first), zeros().to(first)
    for _ in range(2):
        src.copy_(zeros())
        dst.copy_(zeros())
        stall(ds.current_stream(first), 0.05)
        ds.copy(src, late)
        ds.memcpy_2d(dst, src, 128, 128, 128, 32)
        assert torch.equal(dst.cpu(), values)
    host = put("pinned", zeros())
    ds.copy(host[:, :64], dst[:, :64]).synchronize()
    assert torch.equal(host[:, :64], values[:, :64])
    with pytest.raises(ValueError, match="but the stream is"):
        ds.copy(dst, host, stream=ds.Stream(first))


@ACCELERATORS
def test_a_stream_of_another_backend_is_refused(put):
    with pytest.raises(ValueError, match="but the stream is"):
        ds.copy(put("device", zeros()), zeros(), stream=ds.Stream("cpu"))


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda t, new: (t, 1.0), TypeError, "src must be a tensor"),
        (lambda t, new: ([t], t), TypeError, "dst must be a tensor"),
        (lambda t, new: (t, new()[:, :5]), ValueError, r"\(32, 5\), which does not fit"),
        (lambda t, new: (t[0], new()), ValueError, "does not fit"),
        (lambda t, new: (t[:1].expand(32, 128), new()), ValueError, "overlaps itself"),
        (lambda t, new: (t.as_strided((8, 8), (4, 1)), new()[:8, :8]), ValueError, "itself"),
        (lambda t, new: (t[1:], t[:-1]), ValueError, "overlap"),
        (lambda t, new: (t[:, :32], t[:, :32].t()), ValueError, "overlap"),
        (lambda t, new: (t, t[3]), ValueError, "overlap"),
        (lambda t, new: (t, torch.empty(32, 128, device="meta")), ValueError, "src is a meta"),
        (lambda t, new: (t, zeros().to_sparse()), ValueError, "src must be a dense"),
        (lambda t, new: (t, freed(new())), ValueError, "src needs bytes 0 to 4096"),
        (lambda t, new: (freed(new()), t), ValueError, "dst needs bytes"),
    ],
)
def test_bad_tensors_are_refused_and_nothing_is_written(put, ds_stream, arguments, error, message):
    values = put.noise(32, 128)
    memory = put("device", values)
    dst, src = arguments(memory, lambda: put("device", zeros()))
    with pytest.raises(error, match=message):
        ds.copy(dst, src, stream=ds_stream)
    ds_stream.synchronize()
    assert torch.equal(memory.cpu(), values)


def test_a_method_that_cannot_do_the_copy_is_refused(put):
    dst, src = put("device", torch.zeros(4)), put("pinned", torch.zeros(4, dtype=torch.int32))
    with pytest.raises(ValueError, match="'contiguous' cannot do this copy"):
        ds.copy(dst, src, method="contiguous")
    with pytest.raises(ValueError, match="'fast' is not a method"):
        ds.copy(dst, src, method="fast")
    with pytest.raises(TypeError, match="method must be a string"):
        ds.copy(dst, src, method=1)


@pytest.mark.ds_backends("cuda", "rocm", "npu")
def test_the_method_follows_the_shape(put):
    host, device = put("pinned", zeros(1 << 12, 1 << 10)), put("device", zeros(1 << 12, 1 << 10))
    assert ds.plan_copy(device, host).method == "contiguous"
    assert ds.plan_copy(device[:, :512], host[:, :512]).method == "pitched"
    assert ds.plan_copy(device[:, ::2], host[:, ::2]).method in ("bounced", "kernel")
    staged = ds.plan_copy(device, zeros(1 << 12, 1 << 10)).method == "staged"
    assert staged == (torch.get_num_threads() > 1)
    assert ds.plan_copy(device[0], zeros(1 << 10)).method in ("torch", "contiguous")


@pytest.mark.ds_backends("cuda")
def test_without_triton_the_bytes_are_the_same(run_python):
    program = """
        import sys
        sys.modules["triton"] = None
        import torch, devstreams as ds
        host = ds.empty_pinned(512, 64).normal_()
        device = torch.zeros(512, 64, device="cuda")
        plan = ds.plan_copy(device[:, ::8], host[:, ::8])
        assert "kernel" not in (plan.method, *plan.alternatives) and not plan.blocks
        ds.copy(device[:, ::8], host[:, ::8])
        assert torch.equal(device.cpu()[:, ::8], host[:, ::8])
        order = torch.randperm(512)
        ds.copy_blocks(device, host, range(512), order)
        print(torch.equal(device.cpu(), host[order]))
    """
    assert run_python(program) == "True"


@pytest.mark.parametrize("part", [slice(None), slice(0, 64), slice(0, 128, 2)])
def test_a_repeated_copy_is_checked_like_the_first(put, places, ds_stream, part):
    values = put.noise(34, 128)
    memory, whole = put(places[0], zeros(34, 128)), put(places[1], values)
    for first, stream in ((0, None), (0, None), (1, None), (0, ds_stream), (2, ds_stream)):
        memory.copy_(zeros(34, 128))
        dst, src, version = memory[:32, part], whole[first : first + 32, part], memory._version
        ds.copy(dst, src, stream=stream).synchronize()
        assert torch.equal(memory.cpu()[:32, part], values[first : first + 32, part])
        assert memory._version > version
    with pytest.raises(ValueError, match="overlap"):
        ds.copy(dst, memory[1:33, part])
    with pytest.raises(ValueError, match="src needs bytes"):
        ds.copy(dst, freed(put(places[1], values)[:32, part]))


@pytest.mark.ds_backends("cpu", "cuda", "rocm")
def test_a_repeated_copy_still_follows_gradients_and_lazy_signs(put, places):
    dst, src = put(places[0], torch.zeros(4)), put(places[1], torch.ones(4, dtype=torch.complex64))
    for view, expected in ((src.real, 1), (src.real, 1), ((src * 1j).conj().imag, -1)):
        ds.copy(dst, view).synchronize()
        assert dst.tolist() == [expected] * 4
    ds.copy(dst, src.real.detach().requires_grad_()).synchronize()
    assert dst.grad_fn is not None
