"""The check itself: its message, its threads, its limits and what it leaves behind."""

import asyncio
import concurrent.futures
import copy
import gc
import re
import sys
import threading
import tracemalloc
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist

import devstreams as ds

pytestmark = pytest.mark.ds_no_race_check("racy on purpose, or about the check itself")


def race(stream, x):
    with stream:
        x.fill_(2)
    return x + 1


def test_the_message_names_the_operators_streams_lines_and_fix(ds_stream, full):
    main, side, x = ds.current_stream(), ds_stream, full(1)
    del ds_stream
    with pytest.raises(ds.RaceError) as caught, ds.check_races():  # noqa: PT012
        with side:
            line = sys._getframe().f_lineno
            x.mul_(2)
        torch.nn.functional.relu(x)
    assert str(caught.value).splitlines() == [
        f"unordered read after a write, in a (1024,) float32 tensor on {x.device}",
        f"  first: aten.mul_ writes it on side = {side!r}",
        f'         File "{__file__}", line {line + 1}',
        "           x.mul_(2)",
        f"  then:  aten.relu reads it on main = {main!r}",
        f'         File "{__file__}", line {line + 2}',
        "           torch.nn.functional.relu(x)",
        "  fix:   call main.wait_stream(side) between the two",
    ]


def test_the_fix_for_a_dropped_tensor_is_record_stream(ds_stream, full):
    fix = re.escape("ds.record_stream(tensor, ds_stream) before dropping it")
    with ds.check_races():
        x = full(1)
        with ds_stream:
            x.add_(1)
        del x
        with pytest.raises(ds.RaceError, match=fix):
            full(1)


def test_timing_does_not_matter(ds_stream, full):
    """The work is long done, but nothing in the program says so."""
    with ds.check_races():
        x = full(1)
        with ds_stream:
            x.fill_(2)
        threading.Event().wait(0.05)
        with pytest.raises(ds.RaceError):
            x + 1


def test_a_query_that_fails_orders_nothing(ds_stream, full):
    host, x = ds.empty_pinned(1024), full(1)
    with ds.check_races():
        ds.testing.stall(ds_stream, 0.2)
        done = ds.copy(host, x, stream=ds_stream)
        assert not done.query()
        assert not ds_stream.query()
        with pytest.raises(ds.RaceError, match="host read"):
            host.numpy()


def test_the_racy_call_does_not_run_and_checking_goes_on(ds_stream, full):
    with ds.check_races():
        x, host = full(1), ds.empty_pinned(1024)
        for _ in range(2):
            ds.copy(host, x, stream=ds_stream)
            with pytest.raises(ds.RaceError, match="host read"):
                host.tolist()
            x + 1
        ds.copy(host, x, stream=ds_stream)
        with pytest.raises(ds.RaceError, match="write after a read"):
            ds.copy(x, torch.zeros_like(x))
        assert x.tolist() == [1] * 1024


def test_saving_an_unfinished_download_is_a_host_read(ds_stream, full, tmp_path):
    host = ds.empty_pinned(1024)
    with ds.check_races():
        ds.copy(host, full(1), stream=ds_stream)
        with pytest.raises(ds.RaceError, match="pickling reads it on the host"):
            torch.save({"weight": host}, tmp_path / "checkpoint")


@pytest.mark.parametrize("read", [copy.deepcopy, numpy.from_dlpack])
def test_copying_or_exporting_an_unfinished_download_is_a_host_read(ds_stream, full, read):
    host = ds.empty_pinned(1024)
    with ds.check_races():
        ds.copy(host, full(1), stream=ds_stream).wait()
        with pytest.raises(ds.RaceError, match="host read"):
            read(host)


def test_block_indices_are_read_by_the_host(ds_device, ds_stream, full):
    index, x, y = ds.empty_pinned(1, dtype=torch.int64).zero_(), full(0), full(1)
    with ds.check_races():
        ds.copy(index, torch.ones(1, dtype=torch.int64).to(ds_device), stream=ds_stream).wait()
        with pytest.raises(ds.RaceError, match="host read"):
            ds.copy_blocks(x, y, index, [0])


@pytest.mark.parametrize("where", [0, slice(2, 5)], ids=str)
def test_assigning_a_number_is_a_host_write(full, where):
    host = ds.empty_pinned(1024).zero_()
    with ds.check_races():
        ds.copy(full(0), host)
        with pytest.raises(ds.RaceError, match="host write to an unfinished upload"):
            host[where] = 1
        ds.copy(full(0), host)
        host[0].copy_(full(2)[0])  # A download, which the stream orders.
        assert host[0] == 2


@pytest.mark.ds_backends("cpu", "cuda", "rocm")
def test_batch_norm_writes_its_statistics_in_inference_mode(ds_device, ds_stream, full):
    with torch.inference_mode():
        layer, x = torch.nn.BatchNorm1d(4).to(ds_device), full(1).view(-1, 4)
        with ds.check_races():
            with ds_stream:
                layer(x)
            with pytest.raises(ds.RaceError, match="read after a write"):
                layer.running_mean + 1


def test_a_tensor_that_grows_drops_its_old_memory(ds_stream, full):
    with ds.check_races():
        x = full(1)
        with ds_stream:
            x.add_(1)
        x.resize_(1 << 16)
        with pytest.raises(ds.RaceError, match="reused"):
            full(1)


@pytest.mark.parametrize("dim", [0, 1])
def test_an_index_meets_exactly_the_views_that_hold_its_entries(ds_device, ds_stream, full, dim):
    picked = [0, 3, 7]
    index = torch.tensor(picked).to(ds_device)
    for start in range(8):
        for length in range(1, 9 - start):
            x, found = full(0, 64).view(8, 8), False
            with ds.check_races():
                with ds_stream:
                    x.narrow(dim, start, length).fill_(1)
                try:
                    x.index_select(dim, index)
                except ds.RaceError:
                    found = True
                ds_stream.synchronize()
            assert found == any(start <= entry < start + length for entry in picked)


def test_a_block_is_still_checked_when_an_earlier_tasks_block_ends(ds_stream, full):
    async def first():
        with ds.check_races():
            await asyncio.sleep(0)

    async def second():
        with ds.check_races():
            await asyncio.sleep(0)
            with pytest.raises(ds.RaceError):
                race(ds_stream, full(1))

    async def both():
        await asyncio.gather(first(), second())

    asyncio.run(both())
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_download_by_to_is_unfinished_too(vendor, full):
    with ds.check_races():
        host = full(1).to("cpu", non_blocking=True)
        with pytest.raises(ds.RaceError, match="host read"):
            host.sum()


def test_a_backward_operator_runs_on_the_stream_of_its_forward(ds_stream, full):
    """So it still reads its saved tensor there, after that has been dropped."""
    with ds.check_races():
        weights = [full(1).requires_grad_() for _ in range(2)]
        early, x = weights[0] * full(2), full(3)
        ds_stream.wait_stream(ds.current_stream())
        with ds_stream:
            late = weights[1] * x
        ds.current_stream().wait_stream(ds_stream)
        ds.record_stream(late, ds.current_stream())
        del x
        with pytest.raises(ds.RaceError, match="reused") as caught:
            (early + late).sum().backward()
    assert f"aten.mul reads it on ds_stream = {ds_stream!r}" in str(caught.value)
    assert str(caught.value).count("(early + late).sum().backward()") == 2


def test_a_race_on_a_new_thread_is_raised_when_the_block_ends(ds_stream, full):
    x, results = full(1), []
    with pytest.raises(ds.RaceError, match="x.fill_"), ds.check_races():  # noqa: PT012, RUF043
        thread = threading.Thread(target=lambda: results.append(race(ds_stream, x)))
        thread.start()
        thread.join()
    assert len(results) == 1


def test_an_older_thread_joins_the_check_with_a_block_of_its_own(ds_stream, full):
    def read():
        with ds.check_races():
            return x + 1

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        x = pool.submit(full, 1).result()
        with ds.check_races():
            with ds_stream:
                x.fill_(2)
            assert isinstance(pool.submit(read).exception(), ds.RaceError)


def test_nothing_is_left_on_any_thread(ds_stream, full):
    def state():
        race(ds_stream, full(1))
        return torch._C._len_torch_dispatch_stack(), sys.getprofile(), threading.getprofile()

    before = state()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with ds.check_races(), ds.check_races():
            pool.submit(full, 1).result()
        assert pool.submit(state).result() == state() == before


def test_an_inner_block_shares_the_outer_ones_history(ds_stream, full):
    with ds.check_races():
        x = full(1)
        with ds.check_races(), ds_stream:
            x.fill_(2)
        with pytest.raises(ds.RaceError):
            x + 1


def test_it_keeps_no_tensor_alive(ds_stream, full):
    with ds.check_races():
        x = full(1) + 1
        storage = weakref.ref(x.untyped_storage())
        del x
        gc.collect()
        assert storage() is None


@pytest.mark.parametrize("pattern", ["rows", "every other row", "columns", "backwards"])
def test_an_old_write_is_not_forgotten_among_many(ds_stream, full, pattern):
    x = full(0, 2000 * 2).view(2000, 2)
    rows = {"every other row": range(0, 2000, 2), "backwards": range(1999, 999, -1)}
    rows = rows.get(pattern, range(1000))
    with ds.check_races():
        with ds_stream:
            for row in rows:
                (x[row, :1] if pattern == "columns" else x[row]).fill_(1)
        for row in sorted(set(range(2000)) - set(rows))[::50]:
            x[row].fill_(2)
        with pytest.raises(ds.RaceError):
            x[rows[3]].fill_(2)


def test_memory_does_not_grow_with_the_number_of_operators(ds_stream, full):
    x, main = full(0, 4096), ds.current_stream()

    def run(steps):
        for step in steps:
            ds_stream.wait_stream(main)
            with ds_stream:
                x[step : step + 1].add_(1)
            main.wait_event(ds_stream.record_event())
            x[:2] + 1
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with ds.check_races():
        tracemalloc.start()
        try:
            early, late = run(range(600)), run(range(600, 2400))
        finally:
            tracemalloc.stop()
    assert late - early < 100_000


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring is used instead")
def test_a_profiler_is_not_displaced():
    sys.setprofile(profiler := lambda *arguments: None)
    try:
        with pytest.raises(ds.DevStreamsError, match="profiler"), ds.check_races():
            pass
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_neither_tool_is_imported_until_it_is_used_and_no_device_is_started(run_python):
    source = """
        import sys, torch, devstreams as ds
        ds.check_races, ds.timeline
        machinery = "devstreams._races.",
        print([name for name in sys.modules if name.startswith(machinery)])
        with ds.check_races(), ds.timeline():
            torch.ones(2).sum().item()
        print(torch.cuda.is_initialized(), "torch._dynamo" in sys.modules)
    """
    assert run_python(source).splitlines() == ["[]", "False False"]


@pytest.mark.parametrize("way", ["copy_", "to", "ours"])
def test_a_copy_between_devices_is_ordered_with_both_current_streams(ds_backend, way):
    if ds_backend.device_count() < 2:
        pytest.skip("it needs two devices")
    here, there = ds_backend.devices[0], ds_backend.devices[1]
    side = ds.Stream(there)
    with ds.check_races():
        x, y = torch.ones(8, device=here), torch.zeros(8, device=there)
        if way == "ours":
            ds.copy(y, x)
        else:
            y = y.copy_(x) if way == "copy_" else x.to(there)
        x.add_(1)
        assert (y + 1).tolist() == [2] * 8
        y.copy_(x)
        with side, pytest.raises(ds.RaceError, match="read after a write"):
            y + 1


def test_a_backward_pass_that_raises_keeps_nothing_alive(full):
    def fail(gradient):
        raise ValueError("from a hook")

    with ds.check_races():
        loss = (full(1).requires_grad_() * 2).sum()
        loss.register_hook(fail)
        with pytest.raises(ValueError, match="from a hook"):
            loss.backward()
        storage = weakref.ref(loss.untyped_storage())
        del loss
        gc.collect()
        assert storage() is None


@pytest.mark.ds_backends("cpu", "cuda")
def test_a_bucket_may_not_be_touched_while_it_is_reduced(ds_stream, full, tmp_path, monkeypatch):
    library = "gloo" if ds_stream.device.type == "cpu" else "nccl"
    monkeypatch.setenv(
        f"{library.upper()}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
    )
    dist.init_process_group(library, (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        with ds.check_races():
            for async_op in (False, True):
                bucket = full(1) * 2
                ds.fork(ds_stream, dist.all_reduce, bucket, async_op=async_op).join()
                assert bucket.add_(1).tolist() == [3] * 1024
            branch = ds.fork(ds_stream, dist.all_reduce, bucket)
            with pytest.raises(ds.RaceError, match=r"c10d\.allreduce_ writes it"):
                bucket.sum()
            branch.join()
    finally:
        dist.destroy_process_group()
