"""What is particular to ROCm. The rest of the suite covers what it shares."""

import ctypes
import mmap
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
from runtimes.hip import hip_on_cuda
from test_headers import tables
from vendor_headers import HEADERS

import devstreams as ds
from devstreams.backends import gpu
from devstreams.backends.cuda import api as cuda_api
from devstreams.backends.rocm import RocmBackend, RocmStream, api

needs_gcc = pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")


def shared_library(path, source, *options):
    path.parent.mkdir(exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", *options, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@needs_gcc
def test_the_library_is_the_one_that_its_client_loaded(tmp_path, run_python):
    hip = "int hipStreamQuery(void *stream) { return 0; }"
    other = shared_library(tmp_path / "other" / "libamdhip64.so", hip)
    linked = shared_library(tmp_path / "a wheel" / "libamdhip64-1f2e.so.7", hip)
    client = shared_library(
        tmp_path / "client.so",
        "int hipStreamQuery(void *); int query(void) { return hipStreamQuery(0); }",
        linked,
    )
    program = """
        import ctypes, sys
        from devstreams.backends.rocm.api import linked_library
        ctypes.CDLL(sys.argv[1])
        print(linked_library(sys.argv[2]))
    """
    assert run_python(program, str(other), str(client)) == str(linked)


@needs_gcc
def test_a_client_without_hip_is_named(tmp_path):
    client = shared_library(tmp_path / "client.so", "int nothing;")
    with pytest.raises(ds.BackendUnavailableError, match=r"client\.so is not linked to a HIP"):
        api.linked_library(str(client))


@pytest.mark.skipif(torch.version.hip is not None, reason="this is a ROCm build of torch")
def test_another_build_of_torch_is_the_reason():
    with pytest.raises(ds.BackendUnavailableError, match="built without ROCm"):
        RocmBackend()


def test_the_table_has_all_that_the_shared_code_looks_up():
    shared = "".join(file.read_text() for file in Path(gpu.__file__).parent.glob("*.py"))
    for part in ("functions", "constants"):
        used = {name for name in getattr(cuda_api.API, part) if f'"{name}"' in shared}
        assert used
        assert used <= set(getattr(api.API, part))


@needs_gcc
@pytest.mark.skipif(HEADERS["rocm"].flags() is None, reason="needs the headers in Triton's wheel")
def test_the_forwarding_library_has_every_function(tmp_path):
    library = tmp_path / "libamdhip64.so"
    hip_on_cuda.build(library)
    listing = subprocess.run(["nm", "-Dj", "--defined-only", library], capture_output=True)
    needed = {each.symbol for table in tables("rocm") for each in table.functions.values()}
    assert needed - set(listing.stdout.decode().split()) == set()


@pytest.mark.ds_backends("rocm")
def test_streams_have_hips_priorities(ds_device):
    assert ds.Stream.priority_range() == (1, -1)
    streams = [ds.Stream(priority=priority) for priority in (9, 1, 0, -1, -9)]
    assert [stream.priority for stream in streams] == [1, 1, 0, -1, -1]
    assert ds.default_stream().priority == 0


@pytest.mark.ds_backends("rocm")
@pytest.mark.parametrize("device", ["rocm", "rocm:0", "cuda", "cuda:0", torch.device("cuda", 0)])
def test_both_names_mean_the_amd_gpu(ds_backend, device):
    stream = ds.Stream(device)
    assert (type(stream), stream.backend) == (RocmStream, ds_backend)
    assert stream.device == torch.device("cuda", 0)
    assert type(ds.as_stream(torch.cuda.Stream())) is RocmStream


@pytest.mark.ds_backends("rocm")
def test_an_error_has_hips_symbol_code_and_text(ds_backend):
    query = ds_backend.driver.checked(api.API.functions["device_attribute"])
    clock_rate = api.API.constants["clock_rate"].value
    message = "hipDeviceGetAttribute failed with 101: invalid device ordinal"
    with pytest.raises(ds.DriverError, match=message) as caught:
        query(ctypes.byref(ctypes.c_int()), clock_rate, 1000)
    assert caught.value.code == 101
    # Torch would take an error that was left behind for that of its next launch.
    assert ctypes.CDLL(ds_backend.driver.path).hipGetLastError() == 0
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.ds_backends("rocm")
def test_a_pinned_range_above_4_gib_is_whole(ds_device):
    nbytes, runtime = (4 << 30) + (1 << 20), torch.cuda.cudart()
    host = torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8)
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), nbytes, 0))
    try:
        x, tail = torch.zeros(1024, dtype=torch.uint8, device=ds_device), host[-1024:].fill_(7)
        assert not ds.plan_copy(x, tail).blocks
        ds.copy(x, tail).synchronize()
        assert x.tolist() == [7] * 1024
    finally:
        runtime.cudaHostUnregister(host.data_ptr())


@pytest.fixture
def forwarder(ds_backend):
    """The path of the forwarding library."""
    if torch.version.hip is not None:
        pytest.skip("this is the real HIP")
    return ds_backend.driver.path


@pytest.fixture
def run_forwarded(forwarder, run_python):
    """`run_python`, over the forwarding library. The program must break none of HIP's rules."""

    def run_forwarded(program, **variables):
        parts = (
            "import sys; from runtimes.hip import hip_on_cuda",
            "hip_on_cuda.load(sys.argv[1]); hip_on_cuda.register(sys.argv[1])",
            textwrap.dedent(program),
            "assert not (breach := hip_on_cuda.take_breach(sys.argv[1])), breach",
        )
        return run_python("\n".join(parts), forwarder, **variables)

    return run_forwarded


@pytest.mark.ds_backends("rocm")
def test_the_forwarding_library_sees_torch_break_the_rules(forwarder, capture, ds_stream, full):
    x, earlier, side = full(0), torch.cuda.Event(), ds.Stream()
    earlier.record(ds_stream)
    with capture(ds_stream):
        with ds_stream.backend.polling():
            earlier.query()
        assert "now captures" in hip_on_cuda.take_breach(forwarder)
        side.wait_stream(ds_stream)
        with side:
            x.add_(1)
        own = torch.cuda.Event()
        own.record(side)
        own.wait(side)
        assert "cycle" in hip_on_cuda.take_breach(forwarder)
        ds_stream.wait_stream(side)


@pytest.mark.ds_backends("rocm")
def test_a_stall_has_its_length_where_the_kernel_counts_the_wall_clock(run_forwarded):
    program = """
        import time, torch, devstreams as ds
        from devstreams.testing import stall
        stream, graph = ds.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):  # The first stall measures the clock.
            stall(stream, 0.1)
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        print(time.perf_counter() - start)
    """
    assert 0.099 <= float(run_forwarded(program, HIP_ON_CUDA_GFX11="1")) < 1


@pytest.mark.ds_backends("rocm")
def test_interprocess_events_whose_handles_are_names(run_forwarded):
    program = """
        import torch, devstreams as ds
        from devstreams.testing import stall
        for name in (b"", b"nonsense", b"/hip_of_no_process", b"/hip_/../../null"):
            try:
                ds.Event.from_ipc_handle(None, name.ljust(64, bytes(1)))
            except ValueError:
                print("refused", end=" ")
        event, producer = ds.Event(interprocess=True), ds.Stream()
        x, total = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
        for _ in range(40):  # HIP's ring has 32 signals.
            producer.wait_stream(ds.current_stream())
            stall(producer, 0.001)
            with producer:
                x += 1
            event.record(producer)
            event.wait()
            total += x
        print(int(total))
    """
    assert run_forwarded(program, HIP_ON_CUDA_NAMED_EVENTS="1") == "refused " * 4 + "820"
