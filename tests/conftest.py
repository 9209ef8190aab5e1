"""Fixtures that many of the tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from runtimes.cann import controls

import devstreams as ds


def pytest_collection_modifyitems(items):
    """Once the checker has run on a GPU, torch's trace breaks checkpointing in that process."""
    first = "test_differential.py", "test_branch_features.py", "test_transfer.py"
    items.sort(key=lambda item: item.path.name not in first)


@pytest.fixture
def vendor(ds_backend):
    """`torch.cuda` or `torch.npu`."""
    if ds_backend.device_type == "cpu":
        pytest.skip("torch has no streams, events or graphs of its own on the CPU")
    return torch.get_device_module(ds_backend.device_type)


@pytest.fixture
def graphs(vendor):
    """Skips on a chip that cannot capture graphs."""
    if vendor is not torch.cuda and not controls.has_graphs():
        pytest.skip("the chip has no graphs")


@pytest.fixture
def capture(vendor, graphs):
    """`with capture() as graph:` captures a graph on a new stream."""

    @contextlib.contextmanager
    def capture(stream=None):
        graph = vendor.CUDAGraph() if vendor is torch.cuda else vendor.NPUGraph()
        with vendor.graph(graph, stream=stream or ds.Stream()):
            yield graph

    return capture


@pytest.fixture
def full(ds_device):
    """`full(value)` makes a tensor on the device, and waits until it is filled."""

    def full(value, size=1024):
        tensor = torch.full((size,), float(value), device=ds_device)
        # CUDA loads a kernel at its first use, and that waits out any stall.
        (tensor * 1).add_(0).add_(tensor).clone().fill_(0)
        ds.current_stream(ds_device).synchronize()
        return tensor

    return full


@pytest.fixture
def eventually():
    """`eventually(condition)` is whether the condition comes true within five seconds."""

    def eventually(condition):
        deadline = time.monotonic() + 5
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.005)
        return bool(condition())

    return eventually


@pytest.fixture
def run_python(tmp_path):
    """Runs a program in a new process, which must succeed quietly, and returns what it printed."""

    def run_python(source, *arguments, path=(), **variables):
        ours = Path(ds.__file__).parent.parent, Path(__file__).parent
        folders = [*ours, *path, os.environ.get("PYTHONPATH", "")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source), *arguments],
            capture_output=True,
            text=True,
            timeout=120,
            cwd=tmp_path,
            env=environment,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result.stdout.strip()

    return run_python
