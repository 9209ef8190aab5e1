"""Import, exit, forked children, the registry and the command line, each in a new process."""

import pytest

import devstreams as ds

MAIN = "import runpy; runpy.run_module('devstreams', run_name='__main__')"

TOY = """
from devstreams import BackendUnavailableError
from devstreams.backends.cpu import CpuBackend

class Toy(CpuBackend):
    name = "toy"

def absent():
    raise BackendUnavailableError("no card is plugged in")
"""


def test_import_starts_nothing(run_python):
    run_python("""
        import sys, threading
        import devstreams, devstreams.pytest_plugin
        assert "torch" not in sys.modules
        from devstreams import *
        import torch
        assert threading.active_count() == 1
        assert not torch.cuda.is_initialized()
        assert not {"torch._dynamo", "triton", "devstreams.backends.cpu"} & set(sys.modules)
        assert {"Stream", "testing"} <= set(dir(devstreams))
    """)


def test_the_cpu_is_always_the_last_backend(ds_backend, ds_device):
    names = ds.available_backends()
    assert names[-1] == "cpu"
    assert ds_backend.name in names
    assert ds.get_backend() is ds.get_backend(ds_device) is ds.get_backend(ds_backend.name)
    assert ds_backend.device_count() >= 1


def test_an_unusable_backend_gives_the_reason():
    absent = next(name for name in ("npu", "rocm") if name not in ds.available_backends())
    with pytest.raises(ds.BackendUnavailableError, match=f"the {absent} backend cannot be used: ."):
        ds.Stream(f"{absent}:0")
    with pytest.raises(ValueError, match=r"choose from .*cpu"):
        ds.get_backend("tpu")


def test_other_packages_add_backends(run_python, tmp_path):
    (tmp_path / "toy.py").write_text(TOY)
    metadata = tmp_path / "toy-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[devstreams.backends]\ntoy = toy:Toy\nabsent = toy:absent\nbroken = missing:Backend\n"
    )
    report = run_python(MAIN, "info", path=[tmp_path], DEVSTREAMS_BACKEND="toy")
    assert "absent: unavailable: no card is plugged in" in report
    assert "No module named 'missing'" in report
    assert "cpu: available" in report
    assert report.endswith("default: toy")


def test_the_override_chooses_the_default_or_is_named_in_the_error(run_python):
    program = """
        import os, devstreams as ds
        try:
            ds.Stream()
        except ValueError as error:
            print(error)
        os.environ["DEVSTREAMS_BACKEND"] = "cpu"
        print(ds.Stream().device)
    """
    error, device = run_python(program, DEVSTREAMS_BACKEND="tpu").splitlines()
    assert error.startswith("DEVSTREAMS_BACKEND=tpu")
    assert device == "cpu"


def test_exit_with_work_in_flight(ds_device, run_python):
    program = """
        import sys, time, torch, devstreams as ds
        stream, x = ds.Stream(sys.argv[1]), torch.ones(1 << 20, device=sys.argv[1])
        host = ds.empty_pinned(1 << 20, device=x.device)
        branch = ds.fork(stream, torch.clone, x)
        done = stream.record_event()
        done.synchronize()
        ds.testing.stall(stream, 3600 if x.is_cpu else 0.3)
        for _ in range(50):
            ds.copy(host, x, stream=stream).add_done_callback(id)
        done.add_done_callback(lambda event: time.sleep(0.2))
        done.add_done_callback(lambda event: print("called"))
    """
    assert run_python(program, str(ds_device)) == "called"


def test_a_forked_child_can_use_the_cpu(ds_device, run_python):
    program = """
        import os, sys, threading, warnings, torch, devstreams as ds
        warnings.simplefilter("ignore")
        device_stream, stream, lost = ds.Stream(sys.argv[1]), ds.Stream("cpu"), ds.Stream("cpu")
        for each in (device_stream, stream, lost):
            ds.testing.stall(each, 0.5)
            each.record_event().add_done_callback(id)
        ds.copy(torch.zeros(2), torch.ones(2), stream=lost)
        follower = ds.Stream("cpu")
        follower.wait_stream(lost)
        if os.fork() == 0:
            del device_stream
            target, called = torch.zeros(2), threading.Event()
            ds.copy(target, torch.ones(2), stream=stream).add_done_callback(lambda e: called.set())
            print(called.wait(20), target.tolist(), ds.available_backends(), flush=True)
            try:
                follower.synchronize()
            except ds.DevStreamsError as error:
                print(error, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        lost.synchronize()
    """
    worked, failure = run_python(program, str(ds_device)).splitlines()
    assert worked == "True [1.0, 1.0] ['cpu']"
    assert "forked" in failure


def test_the_demo_matches_its_serial_run(ds_device, run_python):
    report = run_python(MAIN, "demo", "--device", str(ds_device), "--width", "512")
    assert "matches the serial run" in report
    assert f"backend     {ds_device.type}" in report.replace("rocm", "cuda")


FORKED = """
    import os, sys, torch
    import devstreams as ds

    exec(sys.argv[1])
    if os.fork() == 0:
        try:
            print(ds.Stream().device.type, flush=True)
        except ds.BackendUnavailableError as error:
            print(error, flush=True)
        target, on_cpu = torch.zeros(2), ds.Stream.unpack(*ds.Stream("cpu").pack())
        ds.copy(target, torch.ones(2)).wait(on_cpu)
        print(target.tolist(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    "before", ["ds.available_backends()", "ds.Stream()", "torch.ones(1).to('{}')"]
)
def test_a_child_keeps_its_accelerator_or_says_that_it_is_lost(ds_backend, run_python, before):
    if ds_backend.name not in ("cuda", "npu"):
        pytest.skip("it needs an accelerator that a new process finds by itself")
    kind = ds_backend.device_type
    found, copied = run_python(FORKED, before.format(kind)).splitlines()
    assert copied == "[1.0, 1.0]"
    assert found == kind if before == "ds.available_backends()" else "forked" in found
