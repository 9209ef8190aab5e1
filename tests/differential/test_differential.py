"""Small real programs give the same results with side streams as without.

`DEVSTREAMS_TEST_SEEDS=100:3000` runs a longer campaign.
"""

import contextlib
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from programs import SIDES, Run, draw
from torch.nn.attention import SDPBackend, sdpa_kernel

import devstreams as ds

SEEDS = range(*map(int, os.environ.get("DEVSTREAMS_TEST_SEEDS", "0:60").split(":")))

#: What torch cannot run on each kind of device here.
LACKING = {
    "cuda": set(),
    "cpu": {"capture", "reduce-overhead"},
    "npu": {"capture", "reduce-overhead", "DDP", "FSDP2", "llama"},
}
MISSING = set() if importlib.util.find_spec("transformers") else {"llama"}


@pytest.fixture
def program(seed, ds_device, tmp_path, monkeypatch):
    program = draw(seed, LACKING[ds_device.type] | MISSING)
    with contextlib.ExitStack() as stack:
        if ("DDP" in program or "FSDP2" in program) and not dist.is_initialized():
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
            monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
            library = dist.get_default_backend_for_device(ds_device)
            dist.init_process_group(library, (tmp_path / "store").as_uri(), world_size=1, rank=0)
            stack.callback(dist.destroy_process_group)
        if "compile" in program or "reduce-overhead" in program:
            stack.callback(torch.compiler.reset)
        if "double backward" in program:  # The fused kernels have no second derivative.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield program


def assert_same(program, got, wanted):
    # A branch casts a weight anew under autocast, so gradients are summed with other roundings.
    tolerance = 1e-2 if "autocast" in program else 1e-5
    for position, (mine, right) in enumerate(zip(got, wanted, strict=True)):
        assert (mine - right).norm() <= tolerance * right.norm(), f"result {position} of {program}"


@pytest.mark.ds_no_race_check("it turns the checker on itself")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_overlap_changes_no_result(ds_backend, ds_device, program, seed):
    sides = {name: ds.Stream() for name in SIDES}
    used = {
        "caller": True,
        "first": program.overlap != "copies only",
        "second": program.overlap in ("nested", "mapped"),
        "copies": "copies in hooks" in program,
    }
    # Torch's operators ignore a CPU stream, so there the checker judges their order.
    on_cpu = ds_device.type == "cpu"
    stalled = ["copies"] if on_cpu else [name for name in used if used[name]]
    # Each run has its own numbers, so that stale memory is wrong.
    wanted = [Run(program, ds_device, 10 * seed + turn).results() for turn in range(len(stalled))]
    if "reduce-overhead" in program:  # Torch 2.11 mixes up the graphs of runs that share a tree.
        torch.compiler.reset()
    for turn, slow in enumerate(stalled):
        run = Run(program, ds_device, 10 * seed + turn, sides, slow, 0.02)
        with ds.check_races() if on_cpu else contextlib.nullcontext():
            got = run.results()
        assert_same(f"{program}, with {slow} stalled", got, wanted[turn])
