"""What is particular to `NpuStream`: its pools, its flags, and torch_npu's other classes."""

import ctypes
import gc
import importlib.util
from pathlib import Path

import pytest
import torch
from hazards import next_owner
from runtimes.cann.controls import simulator

import devstreams as ds
from devstreams.backends.npu import NpuStream
from devstreams.testing import stall

on_npu = pytest.mark.ds_backends("npu")


def flagged(stream):
    """torch_npu's own record of the flag, for which it has a getter only in C++."""
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    library = ctypes.CDLL(str(package / "lib/libtorch_npu.so"))
    getter = library._ZN7c10_npu9NPUStream22isDataPreprocessStreamEv
    getter.restype = ctypes.c_bool
    with stream:  # The getter ignores its object, and reads the current stream.
        return getter(ctypes.create_string_buffer(16))


def exhaust(**options):
    streams = []
    while len(streams) < 1000:
        try:
            streams.append(NpuStream(**options))
        except ds.DevStreamsError as error:
            return streams, str(error)
    pytest.fail("the pool has no limit")


@pytest.fixture
def external_handle(ds_device):
    runtime, handle = ctypes.CDLL("libascendcl.so"), ctypes.c_void_p()
    assert runtime.aclrtCreateStream(ctypes.byref(handle)) == 0
    yield handle.value
    assert runtime.aclrtDestroyStream(handle) == 0


@pytest.mark.skipif(importlib.util.find_spec("torch_npu"), reason="torch_npu is installed")
def test_without_torch_npu_the_class_imports_and_says_why_it_is_unusable():
    with pytest.raises(ds.BackendUnavailableError, match="torch_npu did not import"):
        NpuStream()


@on_npu
def test_a_stream_is_torch_npus(ds_stream):
    assert type(ds_stream) is NpuStream
    assert isinstance(ds_stream, torch.npu.Stream)
    with torch.npu.stream(ds_stream):
        assert ds.current_stream() == ds_stream
        assert torch.npu.current_stream().npu_stream == ds_stream.native_handle
    assert ds.default_stream().native_handle == torch.npu.default_stream().npu_stream != 0


@on_npu
@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 32), ({"priority": -3}, 32), ({"is_sync_launch": True}, 4)],
)
def test_an_exhausted_pool_gives_its_limit_and_recovers(options, limit):
    streams, error = exhaust(**options)
    assert f"at most {limit} streams of this kind" in error
    assert len({stream.native_handle for stream in streams}) == len(streams)
    dropped = streams.pop().pack()
    assert NpuStream(**options).pack() == dropped


@on_npu
def test_a_small_pool_gets_back_the_streams_that_were_once_current(run_python):
    program = """
        import torch, devstreams as ds
        from devstreams.backends.npu import NpuStream
        for _ in range(6):
            torch.npu.set_stream(NpuStream(is_sync_launch=True))
        ds.set_stream(NpuStream(is_sync_launch=True))
        torch.npu.set_stream(torch.npu.default_stream())
        print(len({NpuStream(is_sync_launch=True) for _ in range(4)}))
    """
    assert run_python(program) == "4"


@on_npu
def test_a_smaller_pool_is_measured_and_not_assumed(run_python):
    program = """
        import devstreams as ds
        streams = {ds.Stream() for _ in range(8)}
        try:
            ds.Stream()
        except ds.DevStreamsError as error:
            print(len(streams), ds.get_backend().max_streams, error)
    """
    report = run_python(program, STREAMS_PER_DEVICE="8")
    assert report.startswith("8 8 the npu backend has at most 8 streams")


@on_npu
def test_our_streams_keep_clear_of_those_that_torch_npu_hands_out(run_python):
    program = """
        import torch, devstreams as ds
        pairs = [(torch.npu.Stream(), ds.Stream()) for _ in range(16)]
        print(len({stream.npu_stream for pair in pairs for stream in pair}))
    """
    assert run_python(program) == "32"


@on_npu
@pytest.mark.parametrize(("requested", "pool"), [(-100, -1), (-1, -1), (0, 0), (7, 0)])
def test_a_negative_priority_is_handed_to_torch_npu(requested, pool):
    stream = ds.Stream(priority=requested)
    assert stream.priority == 0
    assert stream.priority_range() == NpuStream.priority_range() == (0, 0)
    assert stream in [torch.npu.Stream(priority=pool) for _ in range(32)]


@on_npu
def test_a_sync_launch_stream_is_one_of_torch_npus(ds_stream):
    stream = NpuStream(priority=-1, is_sync_launch=True)
    theirs = [torch.npu.SyncLaunchStream() for _ in range(4)]
    assert stream in [ds.as_stream(each) for each in theirs]
    assert all(ds.as_stream(each).is_sync_launch for each in theirs)
    assert ds.Stream.unpack(*stream.pack()).is_sync_launch
    assert not ds_stream.is_sync_launch
    assert not ds.default_stream().is_sync_launch


@on_npu
@pytest.mark.parametrize("value", [2, 0.0, None, "yes"])
def test_flags_take_only_a_bool(ds_stream, value):
    with pytest.raises(TypeError, match="is_sync_launch must be True or False"):
        NpuStream(is_sync_launch=value)
    with pytest.raises(TypeError, match="flag must be True or False"):
        ds_stream.set_data_preprocess_stream(value)
    assert not flagged(ds_stream)


@on_npu
def test_is_sync_launch_does_not_hide_other_mistakes(ds_stream):
    with pytest.raises(TypeError, match="priority"):
        NpuStream(priority="high", is_sync_launch=True)
    with pytest.raises(TypeError, match="stream_id"):
        NpuStream(is_sync_launch=True, **ds_stream.pack()._asdict())


@on_npu
def test_the_preprocess_flag_goes_on_this_stream_and_not_the_current_one(ds_backend, ds_stream):
    stream = NpuStream(ds_backend.device_count() - 1)
    with ds_stream:
        stream.set_data_preprocess_stream(True)
        assert ds.current_stream() == ds_stream
    assert (flagged(stream), flagged(ds_stream)) == (True, False)
    assert ds.Stream.unpack(*stream.pack()).is_data_preprocess_stream
    assert not ds_stream.is_data_preprocess_stream
    stream.set_data_preprocess_stream(False)
    assert (flagged(stream), stream.is_data_preprocess_stream) == (False, False)


@on_npu
def test_arguments_are_taken_as_torch_npu_takes_them():
    assert NpuStream(is_sync_launch=1).is_sync_launch
    stream = NpuStream(is_sync_launch=0)
    assert not stream.is_sync_launch
    stream.set_data_preprocess_stream(is_data_preprocess_stream=True)
    assert flagged(stream)
    stream.set_data_preprocess_stream()
    assert not flagged(stream)


@on_npu
def test_an_external_event_may_be_waited_for_before_its_record(ds_stream, full):
    x, event, producer = full(1), torch.npu.ExternalEvent(), ds.Stream()
    ds_stream.wait_event(event)
    with ds_stream:
        x.mul_(2)
    try:
        with pytest.raises(TimeoutError):
            ds_stream.synchronize(0.05)
        with producer:
            x.add_(2)
    finally:
        producer.record_event(event)
    ds_stream.synchronize()
    assert x.cpu().unique().tolist() == [6]


@on_npu
def test_the_preprocess_flag_is_cleared_when_the_stream_is_recycled():
    stream = NpuStream()
    stream.set_data_preprocess_stream(True)
    gc.collect()
    key = stream.pack()
    del stream
    recycled = next_owner(key)
    assert (flagged(recycled), recycled.is_data_preprocess_stream) == (False, False)


@on_npu
def test_an_external_stream_is_refused_before_torch_npu_can_abort(external_handle, full):
    external, x = torch.npu.ExternalStream(external_handle), full(1)
    host = ds.empty_pinned(x.shape)
    for call in (
        lambda: ds.Stream.from_handle(external_handle),
        lambda: ds.Stream.from_handle(0),
        lambda: ds.as_stream(external),
        lambda: ds.copy(x, host, stream=external),
        lambda: ds.record_stream(x, external),
    ):
        with pytest.raises(ValueError, match="not one of torch's own streams"):
            call()
    with torch.npu.stream(external), pytest.raises(ValueError, match="cannot borrow"):
        ds.copy(x, host)
    assert ds.current_stream() != external


@on_npu
def test_a_handle_of_torch_npus_own_is_that_stream(full):
    theirs = torch.npu.Stream()
    wrapped = torch.npu.ExternalStream(theirs.npu_stream)
    assert ds.Stream.from_handle(theirs.npu_stream) == ds.as_stream(wrapped) == theirs
    x, host = full(1), ds.empty_pinned(1024).fill_(2)
    with torch.npu.stream(wrapped):
        ds.copy(x, host).synchronize()
    assert x.cpu().unique().tolist() == [2]


@on_npu
@pytest.mark.parametrize("stream_id", [-1, 1, 33, 68, 999, (1 << 32) + 96])
def test_an_id_that_torch_npu_would_misread_is_refused(ds_stream, stream_id):
    with pytest.raises(ValueError, match="stream_id"):
        ds.Stream.unpack(stream_id, ds_stream.device_index, ds_stream.device_type)


@on_npu
@pytest.mark.parametrize("waiter", ["Stream", "SyncLaunchStream", "generic"])
@pytest.mark.parametrize("kind", ["ours", "vendor", "generic"])
def test_every_mix_of_classes_orders_the_work(ds_stream, full, waiter, kind):
    theirs = torch.Stream("npu") if waiter == "generic" else getattr(torch.npu, waiter)()
    event = {"ours": ds.Event, "vendor": torch.npu.Event, "generic": torch.Event}[kind]()
    x = full(0)
    stall(ds_stream, 0.03)
    with ds_stream:
        x.fill_(1)
    ds_stream.record_event(event)
    # torch's own streams take our events, and any of their events once the stream is ours.
    (theirs if kind == "ours" else ds.as_stream(theirs)).wait_event(event)
    with ds.stream(theirs):
        assert x.cpu().unique().tolist() == [1]


@on_npu
def test_a_negative_size_never_reaches_the_allocator():
    before = torch.npu.memory_allocated()
    with pytest.raises(ValueError, match="-1"):
        ds.raw_alloc(-1)
    assert torch.npu.memory_allocated() == before


@on_npu
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("keep", [False, True])
def test_memory_is_guarded_after_its_address_moves_to_another_stream(run_python, reset, keep):
    program = f"""
        import torch, devstreams as ds
        first, second = ds.Stream(), ds.Stream()
        kept = torch.empty({int(keep)}, device="npu")
        for owner in (first, second) * 3:
            with owner:
                x = torch.empty(1 << 22, device="npu")
                address = x.data_ptr()
                ds.testing.stall(first, 0.1)
                ds.record_stream([x, kept], first)
                del x
                print(torch.empty(1 << 22, device="npu").data_ptr() == address)
            torch.npu.synchronize()
            torch.npu.empty_cache()
            if {reset}:
                torch.npu.reset_accumulated_memory_stats()
    """
    assert run_python(program).split() == ["True", "False"] * 3


@on_npu
def test_a_stream_list_goes_into_torch_npus_scatter(ds_backend):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    x = torch.arange(8.0, device="npu:0")
    streams = ds.as_stream_list([None, ds.Stream(1)], devices=[0, 1])
    stall(streams[1], 0.3)
    after_the_stall = streams[1].record_event()
    parts = torch.nn.parallel.comm.scatter(x, [0, 1], streams=streams)
    ds.current_stream(0).synchronize()  # The source's stream makes the copy.
    assert after_the_stall.query(), "the copy did not follow the work on its stream"
    streams.synchronize()
    assert [part.device.index for part in parts] == [0, 1]
    assert [part.tolist() for part in parts] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(RuntimeError, match="device"):
        torch.nn.parallel.comm.scatter(x, [0, 1], streams=ds.StreamList([None, ds.Stream(0)]))


@on_npu
@pytest.mark.parametrize("supported", [True, False], ids=["batch copies", "no batch copies"])
@pytest.mark.parametrize("upload", [True, False], ids=["upload", "download"])
def test_more_blocks_than_one_batch_takes_arrive_on_any_chip(ds_backend, upload, supported):
    device = torch.device("npu", ds_backend.device_count() - 1)
    values = torch.arange(5000 * 64, dtype=torch.int32).reshape(5000, 64)
    order = torch.randperm(5000, generator=torch.Generator().manual_seed(0))
    host = ds.empty_pinned(values.shape, dtype=values.dtype).copy_(values)
    dst, src = (values.to(device), host)[:: 1 if upload else -1]
    dst.zero_()
    simulator().simSupportBatchCopies(supported)
    try:
        ds.copy_blocks(dst, src, list(range(5000)), order, stream=ds.Stream(device)).synchronize()
    finally:
        simulator().simSupportBatchCopies(True)
    assert torch.equal(dst.cpu(), values[order])
