"""Torch's profiler, sync debug mode and sanitizer see our calls."""

import asyncio
import warnings

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall


@pytest.mark.ds_no_race_check("under the checker each operator has two rows")
def test_the_profiler_has_a_row_for_each_call(ds_stream, full):
    source, host = full(1), ds.empty_pinned(1024)
    ds.copy(host, source).synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        done = ds.copy(host, source, stream=ds_stream)
        done.synchronize()
        ds.copy_blocks(host.view(4, 256), source.view(4, 256), [1], [2], stream=ds_stream)
        ds.fork(ds_stream, torch.neg, source).join()
        ds_stream.synchronize()
    rows = {row.key: row.count for row in profile.key_averages() if "devstreams" in row.key}
    assert rows == {
        "devstreams::copy": 1,
        "devstreams::copy_blocks": 1,
        "devstreams::fork": 1,
        "devstreams::synchronize": 2,
    }
    (negation,) = (event for event in profile.events() if event.name == "aten::neg")
    assert negation.cpu_parent.name == "devstreams::fork"


@pytest.fixture
def sync_debug_mode(vendor):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        yield vendor.set_sync_debug_mode
        vendor.set_sync_debug_mode("default")


HOST_WAITS = {
    "stream": lambda stream, x: stream.synchronize(),
    "stream with a timeout": lambda stream, x: stream.synchronize(timeout=5),
    "event": lambda stream, x: stream.record_event().synchronize(),
    "device": lambda stream, x: ds.get_backend().synchronize(),
    "pageable download": lambda stream, x: ds.copy(torch.empty(x.shape), x, stream=stream),
}


@pytest.mark.ds_no_race_check("the checker waits for itself")
@pytest.mark.parametrize("wait", HOST_WAITS.values(), ids=HOST_WAITS)
def test_the_sync_debug_mode_sees_a_host_wait(ds_stream, full, sync_debug_mode, wait):
    x = full(1)
    sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="called a synchronizing") as seen:
        wait(ds_stream, x)
    assert [each.filename for each in seen].count(__file__) == 1
    sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="called a synchronizing"):
        wait(ds_stream, x)


@pytest.mark.ds_no_race_check("the checker waits for itself")
def test_the_sync_debug_mode_allows_what_does_not_block(ds_stream, full, sync_debug_mode):
    x, y, host = full(1), full(0), ds.empty_pinned(1024)
    sync_debug_mode("error")
    stall(ds_stream, 0.02)
    ds.copy(host, ds.fork(ds_stream, torch.add, x, x).join(), stream=ds_stream).wait()
    done = ds.copy_blocks(y.view(4, 256), host.view(4, 256), [0, 3], [2, 1], stream=ds_stream)
    done.query()
    asyncio.run(asyncio.wait_for(done, 5))
    assert len([*ds.prefetch(batch for batch in [host] * 3)]) == 3
    sync_debug_mode("default")
    assert y.sum().item() == 1024


SANITIZED = """
    import asyncio, sys, torch
    import devstreams as ds

    first, second = ds.Stream(), ds.Stream()
    x, y = torch.zeros(2, 4096, device="cuda").unbind()
    host = ds.empty_pinned(4096).zero_()
    torch.cuda.synchronize()
    import torch.cuda._sanitizer as sanitizer  # Late: nothing is allocated after it.
    sanitizer.enable_cuda_sanitizer()

    def timed():
        event = ds.Event(enable_timing=True)
        event.record(first)
        second.wait_event(event)

    def forked():
        with second:
            ds.fork(first, x.neg_).join()

    def blocks():
        with first:
            done = ds.copy_blocks(host.view(64, 64), x.view(64, 64), [*range(32)], [*range(32)])
        second.wait_event(done)

    def polled():
        event = first.record_event()
        while not event.query():
            pass

    orders = {
        "wait_stream": lambda: second.wait_stream(first),
        "nothing": lambda: None,
        "event": lambda: second.wait_event(first.record_event()),
        "generic wait": lambda: torch.Stream.wait_event(second, first.record_event()),
        "stream": first.synchronize,
        "event on the host": lambda: first.record_event().synchronize(),
        "await": lambda: asyncio.run(asyncio.wait_for(first.record_event(), 5)),
        "timed": timed, "fork": forked, "blocks": blocks, "query": polled,
    }
    uses = {"operator": lambda: x.add_(1), "copy": lambda: ds.copy(x, host)}
    for name, order in orders.items():
        for earlier in uses:
            for later in uses:
                torch.cuda.synchronize()
                try:
                    with first:
                        uses[earlier]()
                    order()
                    with second:
                        uses[later]()
                except sanitizer.CUDASanitizerErrors:
                    print(name, earlier, later)
    torch.cuda.synchronize()
    with first:
        x.add_(1)
    try:
        with ds.check_races(), second:
            try:
                ds.copy(x, host)
            except sanitizer.CUDASanitizerErrors:
                ds.copy(y, host)
                host.zero_()
    except ds.RaceError:
        print("the checker goes on")
    torch.cuda.synchronize()
    sanitizer.cuda_sanitizer.disable()
"""


def test_the_sanitizer_reports_races_and_nothing_else(ds_device, run_python):
    if ds_device.type != "cuda":
        pytest.skip("it is the sanitizer of torch.cuda")
    uses = ["operator", "copy"]
    races = [f"nothing {earlier} {later}" for earlier in uses for later in uses]
    assert run_python(SANITIZED).splitlines() == [*races, "the checker goes on"]
