"""A loop that waits reserves what careful torch does, however far the host runs ahead."""

import gc

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall

BYTES, STEPS = 12 << 20, 16

pytestmark = pytest.mark.ds_no_race_check("the checker keeps notes on every allocation")


def download(host, side, new):
    ds.copy(host, new(), stream=side).wait()


def upload(host, side, new):
    ds.copy(new(), host, stream=side).wait()


def download_then_wait_for_the_stream(host, side, new):
    ds.copy(host, new(), stream=side)
    ds.current_stream().wait_stream(side)


def download_inside_with(host, side, new):
    x = new()
    side.wait_stream(ds.current_stream())
    with side:
        done = ds.copy(host, x)
    done.wait()


def upload_on_the_current_stream(host, side, new):
    ds.copy(new(), host)


def blocks_out(host, side, new):
    ds.copy_blocks(host.view(4, -1), new().view(4, -1), [0, 2], [3, 1], stream=side).wait()


def blocks_in(host, side, new):
    ds.copy_blocks(new().view(4, -1), host.view(4, -1), [0, 2], [3, 1], stream=side).wait()


def a_forks_input(host, side, new):
    ds.fork(side, lambda x: x.zero_() is None, new()).join()


def a_forks_closure(host, side, new):
    x = new()
    ds.fork(side, lambda: x.zero_() is None).join()


def a_forks_result(host, side, new):
    ds.fork(side, new).join().zero_()


def a_copy_inside_a_fork(host, side, new):
    ds.fork(side, ds.copy, host, new()).join()


@pytest.fixture
def transfers_reserved(vendor):
    """How many tensors' worth of memory a loop reserves while the device is far behind."""

    def transfers_reserved(loop):
        loop(2)
        vendor.synchronize()
        gc.collect()
        vendor.empty_cache()
        before = vendor.memory_reserved()
        vendor.reset_peak_memory_stats()
        stall(ds.current_stream(), 0.3)
        loop(STEPS)
        vendor.synchronize()
        return (vendor.max_memory_reserved() - before) / BYTES

    return transfers_reserved


@pytest.mark.parametrize(
    "step",
    [
        download, upload, download_then_wait_for_the_stream, download_inside_with,
        upload_on_the_current_stream, blocks_out, blocks_in, a_forks_input, a_forks_closure,
        a_forks_result, a_copy_inside_a_fork,
    ],
)  # fmt: skip
def test_a_loop_that_waits_reuses_its_memory(transfers_reserved, ds_stream, ds_device, step):
    host = ds.empty_pinned(BYTES, dtype=torch.uint8)

    def loop(count):
        for _ in range(count):
            step(host, ds_stream, lambda: torch.empty_like(host, device=ds_device))

    assert transfers_reserved(loop) <= 3  # Careful torch reserves one.


def test_prefetch_reserves_its_depth(transfers_reserved):
    host = ds.empty_pinned(BYTES, dtype=torch.uint8)

    def loop(count):
        for batch in ds.prefetch([host] * count, depth=1):
            batch.zero_()

    assert transfers_reserved(loop) <= 4  # Careful torch has one in use and one on its way.
