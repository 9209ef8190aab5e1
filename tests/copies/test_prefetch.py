"""`prefetch`."""

import _thread
import collections
import dataclasses
import gc
import threading
import types
import weakref

import pytest
import torch
from subclasses import Tagged
from torch.utils.data import DataLoader, TensorDataset

import devstreams as ds
from devstreams.testing import stall

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: torch.Tensor
    name: str


def first(tensor):
    return int(tensor.cpu().view(-1)[0])


def test_containers_keep_their_types_and_the_source_is_unchanged(put, ds_device):
    t = [torch.full((2, 3), float(value)) for value in range(7)]
    batch = {
        "pair": Pair(t[0], [put("pinned", t[1]), None, "text"]),
        "sample": Sample(t[2], "cat"),
        "user": collections.UserDict(a=t[3]),
        "default": collections.defaultdict(list, a=(t[4].t(),)),
        "proxy": types.MappingProxyType({"a": put("device", t[5])}),
        "size": t[6].shape,
    }
    (moved,) = ds.prefetch([batch])
    assert {k: type(v) for k, v in moved.items()} == {k: type(v) for k, v in batch.items()}
    tensors = [
        moved["pair"].x, moved["pair"].y[0], moved["sample"].image, moved["user"]["a"],
        moved["default"]["a"][0], moved["proxy"]["a"],
    ]  # fmt: skip
    assert [tensor.cpu()[0, 0].item() for tensor in tensors] == list(range(6))
    assert {tensor.device for tensor in tensors} == {ds_device}
    assert (moved["pair"].y[1:], moved["sample"].name, moved["size"]) == (
        [None, "text"],
        "cat",
        (2, 3),
    )
    assert batch["user"]["a"] is t[3]
    assert batch["sample"].image is t[2]


def test_containers_with_their_own_constructors_are_moved(ds_device):
    class Clip(list):
        def __init__(self, frame, name):
            super().__init__([frame])
            self.name = name

    class Record(collections.abc.Mapping):
        def __init__(self, key, value):
            self.key, self.value = key, value

        def __getitem__(self, key):
            return {self.key: self.value}[key]

        def __iter__(self):
            return iter([self.key])

        def __len__(self):
            return 1

    one = torch.ones(2)
    batch = Clip(one, "cat"), collections.deque([one], maxlen=3), Record("x", one)
    ((clip, window, record),) = ds.prefetch([batch])
    assert (type(clip), clip.name, window.maxlen) == (Clip, "cat", 3)
    assert [(t.device, first(t)) for t in (*clip, *window, record["x"])] == [(ds_device, 1)] * 3
    assert batch[0][0] is batch[1][0] is one


def test_batches_on_a_device_come_to_the_cpu(put):
    ((full, empty),) = ds.prefetch([[put("device", torch.ones(n)) for n in (2, 0)]], "cpu")
    assert (full.is_cpu, empty.is_cpu, full.tolist()) == (True, True, [1, 1])


def test_a_pinned_batch_that_only_torch_can_upload_follows_the_current_stream(put):
    host, late = put("pinned", torch.zeros(64)), put("device", torch.ones(64))
    stall(ds.current_stream(), 0.1)
    ds.copy(host, late)
    (moved,) = ds.prefetch([torch._neg_view(host)])
    assert first(moved) == -1


def test_other_objects_are_moved_by_their_own_method(ds_device):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    (moved,) = ds.prefetch([packed])
    assert (moved.data.device, moved.batch_sizes.device.type) == (ds_device, "cpu")


def test_a_data_loader_keeps_its_length_and_order_in_each_epoch(ds_device):
    loader = DataLoader(TensorDataset(torch.arange(10.0), torch.arange(10)), batch_size=4)
    batches = ds.prefetch(loader, ds_device)
    assert len(batches) == 3
    for _ in range(2):
        assert [y.cpu().tolist() for _, y in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert not hasattr(ds.prefetch(iter([])), "__len__")
    assert list(ds.prefetch([])) == []


@pytest.mark.parametrize("place", ["pinned", "pageable", "device"])
def test_the_source_may_refill_one_buffer(put, place):
    buffer = put(place, torch.zeros(1 << 18))

    def source():
        for step in range(6):
            yield buffer.copy_(torch.full((1 << 18,), float(step)))

    kept = []
    for batch in ds.prefetch(source()):
        stall(ds.current_stream(), 0.005)
        kept.append(batch)
    assert [batch.cpu().unique().tolist() for batch in kept] == [[step] for step in range(6)]


def test_a_slow_consumer_reads_each_batch_before_its_memory_is_reused(put, ds_stream):
    batches = [put("pinned", torch.full((1 << 16,), float(step))) for step in range(8)]
    results = [put("device", torch.zeros(1 << 16)) for _ in batches]
    ds_stream.wait_stream(ds.current_stream())
    with ds_stream:
        for result, batch in zip(results, ds.prefetch(batches, depth=1), strict=True):
            stall(ds_stream, 0.01)
            result.copy_(batch)
    ds_stream.synchronize()
    assert [first(result) for result in results] == list(range(8))


@pytest.mark.parametrize("depth", [1, 3])
def test_it_reads_no_more_than_depth_batches_ahead(ds_backend, depth):
    taken = []
    source = (taken.append(step) or torch.ones(4) for step in range(9))
    ahead = [len(taken) - 1 - step for step, _ in enumerate(ds.prefetch(source, depth=depth))]
    assert ahead == [min(depth, 8 - step) for step in range(9)]


class NoDetails(KeyError):
    def __len__(self):
        return 0


@pytest.mark.parametrize("error", [KeyError, NoDetails])
def test_the_sources_exception_comes_after_its_earlier_batches(ds_backend, error):
    def source():
        yield torch.zeros(2)
        yield torch.ones(2)
        raise error("bad record")

    batches = iter(ds.prefetch(source()))
    assert [first(next(batches)), first(next(batches))] == [0, 1]
    with pytest.raises(KeyError, match="bad record"):
        next(batches)
    assert list(batches) == []


@pytest.mark.ds_backends("npu")
def test_ctrl_c_in_a_wait_loses_no_batch(put):
    batches = ds.prefetch([put("pinned", torch.full((4,), step)) for step in range(3)])
    expected = list(map(first, batches))
    epoch = iter(batches)
    stall(ds.current_stream(), 1)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        next(epoch)
    assert list(map(first, epoch)) == expected == [0, 1, 2]


def test_break_closes_the_source_and_frees_the_batches(ds_backend, eventually):
    closed, storages = [], []

    def source():
        try:
            while True:
                tensor = torch.ones(4)
                storages.append(weakref.ref(tensor.untyped_storage()))
                yield tensor
        finally:
            closed.append(True)

    for _ in ds.prefetch(source()):
        break
    assert closed
    assert eventually(lambda: not any(storage() for storage in storages))


def test_new_epochs_grow_nothing(ds_backend, put):
    batches = [put("pinned", torch.ones(1 << 20)) for _ in range(12)]
    module = torch.get_device_module(ds_backend.device_type)

    def usage_after(epochs):
        for _ in range(epochs):
            for _ in ds.prefetch(batches):
                stall(ds.current_stream(), 0.001)
            ds_backend.synchronize()
        reserved = module.memory_reserved() if ds_backend.name != "cpu" else 0
        threads = collections.Counter(thread.name for thread in threading.enumerate())
        return threads, len(ds_backend.streams), reserved

    gc.collect()
    early, late = usage_after(3), usage_after(6)
    assert late[0] <= early[0]  # The idle workers of earlier tests may end meanwhile.
    assert late[1] == early[1]
    assert late[2] <= early[2] + (20 << 20)  # One segment of the allocator.


def test_the_host_cannot_run_far_ahead_of_the_consumer(vendor):
    batches = [torch.ones(1 << 18) for _ in range(12)]
    marks = []
    for _ in ds.prefetch(batches):
        stall(ds.current_stream(), 0.01)
        marks.append(ds.current_stream().record_event())
        if len(marks) < 10:
            assert sum(not mark.query() for mark in marks) <= 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), TypeError, "batches must be iterable"),
        (([], None, 0), ValueError, "depth must be 1 or more"),
        (([], None, 1.5), TypeError, "depth must be an integer"),
        (([], "tpu"), ValueError, "not a backend"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ds.prefetch(*arguments)


@pytest.mark.parametrize("kind", ["array", "subclass", "requires grad", "in an object"])
def test_the_source_may_refill_anything(ds_device, kind):
    class Holder:
        pass

    tensor, holder = torch.zeros(4, device="cpu" if kind == "array" else ds_device), Holder()
    holder.tensor = tensor
    batch = {
        "array": lambda: tensor.numpy(),
        "subclass": lambda: tensor.as_subclass(Tagged),
        "requires grad": lambda: tensor.detach().requires_grad_(),
        "in an object": lambda: holder,
    }[kind]()

    def source():
        for value in range(5):
            tensor.fill_(value)
            yield batch

    seen = [first(torch.as_tensor(getattr(b, "tensor", b)).detach()) for b in ds.prefetch(source())]
    assert seen == [0, 1, 2, 3, 4]


def test_a_loop_that_breaks_resumes_where_it_stopped(ds_backend):
    batches = ds.prefetch(torch.full((4,), value) for value in range(6))
    seen = []
    for _ in range(3):
        for batch in batches:
            seen.append(first(batch))
            if len(seen) % 2 == 0:
                break
    assert seen == [0, 1, 2, 3, 4, 5]


def test_ctrl_c_during_an_upload_loses_no_batch(ds_backend):
    interrupts = [KeyboardInterrupt]

    class Slow:
        def to(self, device):
            if interrupts:
                raise interrupts.pop()

    batches = ds.prefetch((torch.full((4,), n), Slow() if n == 2 else None) for n in range(5))
    seen = []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(first(batch) for batch, _ in batches)
    seen.extend(first(batch) for batch, _ in batches)
    assert seen == [0, 1, 2, 3, 4]


def test_tied_tensors_stay_tied_and_a_namespace_is_moved(ds_device):
    weight = torch.ones(4)
    (moved,) = ds.prefetch([types.SimpleNamespace(a=weight, b=[weight, weight.detach()])])
    assert moved.a is not weight
    assert moved.a.device == ds_device
    assert {tensor.data_ptr() for tensor in moved.b} == {moved.a.data_ptr()}
