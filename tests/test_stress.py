"""Everything at once, on many threads and under each of CUDA's allocators."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall

SIZE = 4096


def mixed_work(device, seed, rounds, double=lambda x: x * 2):
    """Sends numbers up, through forks and back, dropping everything as early as it can."""
    choose, wrong, pending = random.Random(seed), [], threading.Semaphore(0)

    def check(host, expected):
        def callback(event):
            if host.unique().tolist() != [expected]:
                wrong.append((seed, expected))
            pending.release()

        return callback

    for number in range(rounds):
        with ds.stream(choose.choice([None, ds.Stream(device)])):
            side = ds.Stream(device, priority=choose.randint(-2, 0))
            if choose.random() < 0.1:
                stall(side, 0.002)
            x = torch.empty(SIZE, device=device)
            column = ds.empty_pinned(SIZE, choose.choice([1, 2]), device=device).fill_(number)[:, 0]
            ds.copy(x, column, stream=side).wait()
            branch = ds.fork(ds.Stream(device), double, x)
            del x, column
            host = ds.empty_pinned(SIZE, device=device)
            ds.copy(host, branch.join(), stream=side).add_done_callback(check(host, 2 * number))
            # A cycle leaves the stream and the branch to the collector, on any thread.
            cycle = [side, branch]
            cycle.append(cycle)
        if number % 16 == 0:
            gc.collect(1)
    assert all(pending.acquire(timeout=60) for _ in range(rounds))
    return wrong


def check_eight_threads(ds_backend, ds_device, caplog, **options):
    # A backend with few streams cannot leave them waiting for the collector on eight threads.
    threads = 8 if ds_backend.max_streams is None else 2

    def storm(first_seed):
        with ThreadPoolExecutor(threads) as pool:
            jobs = [
                pool.submit(mixed_work, ds_device, first_seed + n, 40, **options)
                for n in range(threads)
            ]
            assert [job.result() for job in jobs] == [[]] * threads
        ds_backend.synchronize()
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        counts = [storm(seed) for seed in (0, 100, 200)]
    finally:
        sys.setswitchinterval(interval)
    assert counts[2] - counts[0] < 20
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_eight_threads_get_right_values_in_flat_memory(ds_backend, ds_device, caplog):
    check_eight_threads(ds_backend, ds_device, caplog)


def test_running_out_of_memory_in_a_branch_loses_nothing(ds_stream, ds_device, full):
    def greedy(x):
        stall(ds_stream, 0.05)
        x.add_(1)
        return torch.empty(1 << 46, device=ds_device)

    x = full(1)
    with pytest.raises(RuntimeError, match="memory"):
        ds.fork(ds_stream, greedy, x)
    assert ds.current_stream() == ds.default_stream()
    assert ds.fork(ds_stream, lambda x: x * 2, x).join().cpu().unique().tolist() == [4]


def test_data_loader_workers_can_use_streams(ds_device, run_python):
    program = """
        import sys, torch, devstreams as ds
        busy = ds.Stream(sys.argv[1])
        ds.testing.stall(busy, 0.2)
        busy.record_event().add_done_callback(id)

        def collate(numbers):
            batch = torch.zeros(len(numbers))
            ds.copy(batch, torch.tensor(numbers), stream=ds.Stream("cpu")).synchronize()
            return batch

        loader = torch.utils.data.DataLoader(
            range(8), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
        )
        print([batch.cpu().sum().item() for batch in ds.prefetch(loader, sys.argv[1])])
    """
    assert run_python(program, str(ds_device)) == "[1.0, 5.0, 9.0, 13.0]"


@pytest.mark.ds_backends("cuda")
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_other_allocators(ds_backend, run_python, setting, request):
    program = """
        import torch, devstreams as ds
        from test_stress import mixed_work
        ds.raw_delete(ds.raw_alloc(1 << 20, ds.Stream()))
        side, host = ds.Stream(), ds.empty_pinned(1 << 22)
        x = torch.ones(1 << 22, device="cuda")
        ds.testing.stall(side, 0.1)
        done = ds.copy(host, x, stream=side)
        x.untyped_storage().resize_(0)
        torch.zeros(1 << 22, device="cuda")
        done.synchronize()
        print(host.unique().tolist(), mixed_work(torch.device("cuda", 0), 0, 100))
    """
    output = run_python(program, path=[request.path.parent], PYTORCH_CUDA_ALLOC_CONF=setting)
    assert output == "[1.0] []"
