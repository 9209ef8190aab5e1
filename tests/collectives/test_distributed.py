"""`fork` around `torch.distributed`, with real process groups on the loopback interface."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import devstreams as ds

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch has no distributed package")

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

GLOO_RANK = """
    import datetime, sys, time
    import torch, torch.distributed as dist
    import devstreams as ds

    rank = int(sys.argv[1])
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", sys.argv[2], timeout, world_size=2, rank=rank)
    group, side = dist.new_group([0, 1]), ds.Stream("cpu")
    for async_op, stream in ((False, side), (True, side), (True, None)):
        t = torch.zeros(1 << 16)
        # The input arrives late on the stream, and the other rank arrives later still.
        ds.testing.stall(side, 0.05)
        ds.copy(t, torch.full_like(t, rank + 1), stream=side)
        if stream is None:
            side.synchronize()
        time.sleep(0.2 * rank)
        branch = ds.fork(stream, dist.all_reduce, t, group=group, async_op=async_op)
        work = branch.join()
        print(t.unique().tolist(), work and work.is_completed())
    dist.destroy_process_group()
"""


def test_a_forked_all_reduce_between_two_gloo_processes(run_python, tmp_path):
    def run(rank):
        store = (tmp_path / "store").as_uri()
        return run_python(GLOO_RANK, str(rank), store, GLOO_SOCKET_IFNAME=LOOPBACK)

    with ThreadPoolExecutor(2) as pool:
        for report in pool.map(run, range(2)):
            assert report.splitlines()[-3:] == ["[3.0] None", "[3.0] True", "[3.0] True"]


@pytest.mark.ds_backends("cuda", "rocm")
def test_a_forked_all_reduce_on_nccl(ds_stream, ds_device, full, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    store = (tmp_path / "store").as_uri()
    dist.init_process_group("nccl", store, world_size=1, rank=0, device_id=ds_device)
    # With one rank a plain sum changes nothing, and would pass in any order.
    triple = dist._make_nccl_premul_sum(3.0)
    try:
        dist.all_reduce(full(0), triple)
        for async_op in (False, True):
            for slow in (ds_stream, ds.current_stream()):
                t, one = full(1), full(1)
                ds.testing.stall(slow, 0.05)
                t.add_(one)
                branch = ds.fork(
                    ds_stream, dist.all_reduce, t, triple, dist.group.WORLD, async_op=async_op
                )
                assert not slow.query()
                branch.join()
                assert t.add_(one).cpu().unique().tolist() == [7]
    finally:
        dist.destroy_process_group()
