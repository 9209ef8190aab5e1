"""What is particular to ROCm. The rest of the suite covers what it shares."""

import ctypes
import shutil
import subprocess

import pytest
import torch
from runtimes.hip import hip_on_cuda
from test_headers import tables
from vendor_headers import HEADERS

import devstreams as ds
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
    assert set(api.API.functions) >= set(cuda_api.API.functions)
    assert set(api.API.constants) >= set(cuda_api.API.constants)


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
