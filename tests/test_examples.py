"""Each example checks itself against its serial version, with and without the race checker."""

import importlib.util
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"

pytestmark = pytest.mark.ds_backends("cpu", "cuda", "npu")

TWICE = """
import runpy, sys, devstreams as ds
path = sys.argv.pop()
runpy.run_path(path, run_name="__main__")
with ds.check_races():
    runpy.run_path(path, run_name="__main__")
"""
CHECKED = """
import runpy, sys, devstreams as ds
with ds.check_races():
    runpy.run_path(sys.argv.pop(), run_name="__main__")
"""
TORCHRUN = "from torch.distributed.run import main; main()"
PYTEST = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.parametrize(
    "name", ["weight_streaming", "paged_cache", "two_experts", "activation_offload"]
)
def test_an_example_matches_its_serial_version(name, ds_backend, run_python):
    if name in ("weight_streaming", "activation_offload") and not importlib.util.find_spec(
        "transformers"
    ):
        pytest.skip("it needs transformers, from the `examples` extra")
    report = run_python(TWICE, str(EXAMPLES / f"{name}.py"), DEVSTREAMS_BACKEND=ds_backend.name)
    assert report.count("same ") == 2


@pytest.mark.ds_backends("cpu", "cuda")
@pytest.mark.parametrize("checked", [False, True], ids=["plain", "checked"])
def test_data_parallel_training_matches_serial(checked, ds_backend, run_python, tmp_path):
    # NCCL wants a device for each process.
    ranks = 2 if ds_backend.name == "cpu" else min(2, ds_backend.device_count())
    (tmp_path / "checked.py").write_text(CHECKED)
    report = run_python(
        TORCHRUN,
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--nproc-per-node={ranks}",
        *(["checked.py"] if checked else []),
        str(EXAMPLES / "data_parallel.py"),
        DEVSTREAMS_BACKEND=ds_backend.name,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    assert report.count("same weights") == ranks


def test_a_users_tests_pass(ds_backend, run_python):
    options = "-p", "devstreams.pytest_plugin", "--noconftest", "--ds-backend", ds_backend.name
    assert "2 passed" in run_python(PYTEST, *options, str(EXAMPLES / "test_upload.py"))
