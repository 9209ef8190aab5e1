"""`pin`, and the large buffers of `empty_pinned`."""

import ctypes
import mmap
import time
import weakref

import numpy as np
import pytest
import torch
from hazards import values

import devstreams as ds
from devstreams.testing import stall

LARGE = (130 << 20) + 12


@pytest.fixture
def registers(ds_backend):
    if not ds_backend.can_register or not ds.pin(torch.ones(8).share_memory_()).is_pinned():
        pytest.skip("the backend registers no memory")


def on_pages(count=4096):
    """Ordinary memory that starts a page, as an NPU needs."""
    return torch.frombuffer(mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE), dtype=torch.float32)


def is_mapped(address):
    with open("/proc/self/maps") as lines:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return any(start <= address < stop for start, stop in spans)


def from_a_file(folder):
    np.zeros(4096, np.float32).tofile(folder / "data")
    return torch.from_file(str(folder / "data"), shared=False, size=4096)


KINDS = {
    "ordinary": lambda _: torch.zeros(4096),
    "on pages": lambda _: on_pages(),
    "shared": lambda _: torch.zeros(4096).share_memory_(),
    "mapped": from_a_file,
}


@pytest.mark.parametrize("kind", KINDS)
def test_memory_is_pinned_where_it_lies(ds_backend, ds_stream, full, tmp_path, kind):
    host, x = KINDS[kind](tmp_path), full(3, 4096)
    address, nest = (
        host.data_ptr(),
        {"a": [host[5:], None if x.is_cpu else x], "b": torch.empty(0), "c": 1},
    )
    assert ds.pin(nest) is nest
    assert ds.pin(host) is host
    assert host.data_ptr() == address
    if ds_backend.can_register and (kind != "ordinary" or ds_backend.name != "npu"):
        assert host.is_pinned()
        assert not ds.plan_copy(host, x).blocks
    stall(ds_stream, 0.02)
    ds.copy(host, x, stream=ds_stream).synchronize()
    assert values(host) == [3]
    ds.copy(x[::2], host.add_(1)[::2], stream=ds_stream).wait()
    assert values(x) == [3, 4]


def test_neighbours_in_one_page_are_each_right(ds_device):
    hosts = [torch.full((24,), float(at)) for at in range(200)]
    ds.pin(hosts[::2]), ds.pin(hosts[::3])
    for moved in (ds.transfer(hosts, ds_device).join(), [each.to(ds_device) for each in hosts]):
        assert [values(each) for each in moved] == [[at] for at in range(200)]


def test_a_module_is_pinned_and_still_trains(ds_device):
    layer = ds.pin(torch.nn.Linear(64, 64))
    layer(torch.ones(64)).sum().backward()
    assert values(layer.bias.grad) == [1]
    assert torch.equal(ds.transfer(layer.state_dict(), ds_device).join()["bias"].cpu(), layer.bias)


def test_what_holds_no_tensors_is_refused():
    with pytest.raises(TypeError, match="tensor or a container"):
        ds.pin(np.ones(4))


@pytest.mark.ds_backends("cpu")
@pytest.mark.parametrize("pinned", [False, True])
def test_the_checker_takes_pinned_memory_for_the_hosts(ds_stream, pinned):
    with ds.check_races():
        host, x = torch.ones(8), torch.zeros(8)
        ds.copy(x, ds.pin(host) if pinned else host, stream=ds_stream).wait()
        if pinned:  # The stream has waited, and the host has not.
            with pytest.raises(ds.RaceError):
                host.zero_()
        else:
            host.zero_()
    assert values(x) == [1]


@pytest.mark.usefixtures("registers")
class TestRegistered:
    def test_a_failure_leaves_nothing_pinned(self, full):
        pages = mmap.mmap(-1, 3 * 4096, mmap.MAP_PRIVATE)
        nest = [
            torch.frombuffer(pages, dtype=torch.uint8, count=4096, offset=at) for at in (0, 8192)
        ]
        protect = ctypes.CDLL(None).mprotect
        assert protect(ctypes.c_void_p(nest[1].data_ptr()), 4096, 0) == 0
        with pytest.raises(ds.DriverError, match="4096 bytes could not be pinned"):
            ds.pin(nest)
        assert not any(each.is_pinned() for each in nest)
        assert values(full(1) + 1) == [2]

    def test_torch_cannot_free_it_behind_the_drivers_back(self, ds_device, ds_stream, full):
        host, x = ds.pin(on_pages()), full(3, 4096)
        for resize in (host.resize_, host.untyped_storage().resize_):
            with pytest.raises(RuntimeError, match="not resizable"):
                resize(1 << 20)
        host.resize_(4096)
        stall(ds_stream, 0.05)
        with ds_stream:
            host.copy_(x, non_blocking=True)
        assert host.share_memory_().is_pinned()
        assert values(host) == [3]
        ds.copy(x, host.add_(1)).wait()
        assert values(x) == [4]

    def test_it_lasts_for_another_storage_that_lies_in_it(self, full, eventually):
        array, x = on_pages().numpy(), full(0, 1024)
        whole, part = ds.pin(torch.from_numpy(array[1024:])), torch.from_numpy(array[2048:3072])
        ds.copy(x, part.fill_(1)).synchronize()
        with pytest.raises(ValueError, match="overlaps"):
            ds.pin(torch.from_numpy(array))
        del whole
        time.sleep(0.6)
        assert part.is_pinned()
        ds.copy(x, part.fill_(2)).synchronize()
        assert values(x) == [2]
        del part
        assert eventually(lambda: not torch.from_numpy(array[1024:]).is_pinned())

    @pytest.mark.parametrize(
        "make", [lambda: ds.pin(on_pages()), lambda: ds.empty_pinned(LARGE // 4)]
    )
    def test_it_is_released_only_after_torchs_own_copy(self, vendor, full, eventually, make):
        host, x, theirs = make(), full(0, 4096), vendor.Stream()
        host[:4096], address, storage = 7, host.data_ptr(), weakref.ref(host.untyped_storage())
        stall(ds.as_stream(theirs), 1)
        with vendor.stream(theirs):
            x.copy_(host[:4096], non_blocking=True)
        del host
        time.sleep(0.6)
        assert is_mapped(address)
        make()[:4096] = 9
        theirs.synchronize()
        assert values(x) == [7]
        assert eventually(lambda: storage() is None)

    def test_a_storage_that_only_starts_in_it_is_not_taken_for_pinned(self, full):
        array, x = on_pages().numpy(), full(0, 4096)
        start, whole = ds.pin(torch.from_numpy(array[:1024])), torch.from_numpy(array).fill_(3)
        with pytest.raises(ValueError, match="overlaps"):
            ds.pin(whole)
        ds.copy(x, whole).synchronize()
        assert values(x) == values(start) == [3]

    def test_shared_memory_that_is_received_again_stays_pinned(self, run_python):
        program = """
            import pickle, time, torch, devstreams as ds
            from multiprocessing.reduction import ForkingPickler
            sent = torch.ones(4096).share_memory_()
            messages = [bytes(ForkingPickler.dumps(sent)) for _ in range(4)]
            del sent
            for message in messages:
                received = ds.pin(pickle.loads(message))
                time.sleep(0.5)
                print(received.is_pinned())
                del received
                time.sleep(0.22)
        """
        assert run_python(program).split() == ["True"] * 4

    def test_it_is_not_released_during_a_capture(self, capture, full, eventually):
        host, x = ds.pin(on_pages()), full(1)
        storage = weakref.ref(host.untyped_storage())
        with capture() as graph:
            del host
            time.sleep(0.6)
            assert storage() is not None
            x.add_(1)
        graph.replay()
        assert values(x) == [2]
        assert eventually(lambda: storage() is None)

    def test_a_large_buffer_takes_its_size_and_gives_it_back(self, run_python):
        program = """
            import os, time, torch, devstreams as ds
            def resident():
                with open("/proc/self/statm") as file:
                    return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
            ds.empty_pinned(33 << 20)
            time.sleep(1.5)
            before, most = resident(), 0
            host = ds.empty_pinned(300, 1 << 20, dtype=torch.uint8).fill_(1)
            print(host.is_pinned(), tuple(host.shape), 297 <= resident() - before <= 310)
            for _ in range(20):
                host = ds.empty_pinned(300, 1 << 20, dtype=torch.uint8)
                host[:, ::4096] = 1
                most = max(most, resident() - before)
                torch.get_device_module(ds.current_device()).synchronize()
            print(most < 4 * 300)
            del host
            def comes_back():  # New memory is zero. A busy host may free the old one first.
                ds.empty_pinned(300, 1 << 20, dtype=torch.uint8)[0, 1] = 7
                time.sleep(0.25)
                return bool(ds.empty_pinned(300, 1 << 20, dtype=torch.uint8)[0, 1] == 7)
            print(any(comes_back() for _ in range(20)))
            time.sleep(2)
            print(resident() - before < 20)
        """
        assert run_python(program).split("\n") == ["True (300, 1048576) True", *["True"] * 3]

    def test_a_forking_loader_reads_it_and_the_device_still_sees_the_parents_writes(
        self, run_python
    ):
        program = """
            import mmap, torch, devstreams as ds
            from torch.utils.data import DataLoader, TensorDataset
            pages = torch.frombuffer(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE), dtype=torch.float32)
            hosts = ds.pin([pages, torch.empty(1 << 18), torch.empty(64)])
            hosts.append(ds.empty_pinned(33 << 20))
            hosts = [host[:64].fill_(1) for host in hosts]
            x = torch.zeros(64, device=ds.current_device())
            batches = iter(DataLoader(TensorDataset(*hosts), 64, num_workers=1))
            print([int(each.sum()) for each in next(batches)])
            for host in hosts:
                ds.copy(x, host.fill_(2)).synchronize()
                ds.copy(host, x + x).synchronize()
            print([int(host.sum()) for host in hosts])
        """
        assert run_python(program).split("\n") == [str([64] * 4), str([256] * 4)]


def test_more_than_the_host_has_is_refused():
    with pytest.raises(RuntimeError, match=r"(?i)memory|cannot give"):
        ds.empty_pinned(1 << 48, dtype=torch.uint8)
