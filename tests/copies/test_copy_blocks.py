"""`copy_blocks`."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

import devstreams as ds
from devstreams.testing import stall


def expect(before, values, to, source, dim=0):
    to, source = torch.as_tensor(to, dtype=torch.int64), torch.as_tensor(source, dtype=torch.int64)
    return before.index_copy(dim, to, values.index_select(dim, source))


def test_random_caches_match_indexing_by_every_method(put, places, each_method):
    rng = random.Random(0)
    for seed in range(40):
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.randrange(6))] + [rng.choice([1, 5, 32])]
        dim = rng.randrange(-len(shape), len(shape))
        dtype = rng.choice([torch.uint8, torch.int16, torch.int32, torch.int64])
        caches = []
        for side, place in enumerate(places):
            shape[dim] = rng.randrange(1, 9)
            padded = [length + rng.choice([0, 0, 1]) for length in shape]
            values = put.noise(*padded, seed=2 * seed + side).to(dtype)
            caches.append((values, put(place, values), tuple(map(slice, shape))))
        (before, memory, part), (values, whole, its) = caches
        dst, src = memory[part], whole[its]
        to = rng.sample(range(dst.shape[dim]), rng.randrange(dst.shape[dim] + 1))
        source = rng.choices(range(src.shape[dim]), k=len(to))
        expected = before.clone()
        expected[part] = expect(before[part], values[its], to, source, dim)
        for method, queue in each_method(dst, src, to, source, dim=dim):
            memory.copy_(before)
            version = memory._version
            queue().synchronize()
            assert torch.equal(memory.cpu(), expected), (method, seed)
            assert memory._version > version


@pytest.mark.parametrize(("count", "size"), [(9000, 256), (5, 3 << 19)], ids=["many", "large"])
def test_more_blocks_than_one_call_or_buffer_takes(put, places, each_method, count, size):
    before, values = put.noise(count + 3, size, seed=1), put.noise(count + 3, size)
    generator = torch.Generator().manual_seed(0)
    to, source = (torch.randperm(count + 3, generator=generator)[:count] for _ in range(2))
    dst, expected = put(places[0], before), expect(before, values, to, source)
    for method, queue in each_method(dst, put(places[1], values), to, source):
        dst.copy_(before)
        queue().synchronize()
        assert torch.equal(dst.cpu(), expected), method


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize("default", [True, False])
def test_large_blocks_keep_their_place_in_the_stream(put, ds_stream, upload, default):
    stream = ds.default_stream() if default else ds_stream
    values, order = put.noise(40, 1 << 20), torch.arange(39, -1, -1)
    places = ("device", "pinned") if upload else ("pinned", "device")
    dst, src = (put(place, torch.zeros_like(values)) for place in places)
    late, result = put("device", values), put("device", torch.zeros_like(values))
    ds.copy_blocks(dst, src, range(40), order).synchronize()
    with stream:
        stall(stream, 0.05)
        ds.copy(src, late)
        ds.copy_blocks(dst, src, range(40), order)
        ds.copy(result[-8:], dst[-8:])
        ds.copy(result[:-8], dst[:-8]).synchronize()
    assert torch.equal(result.cpu(), values[order])


@pytest.mark.parametrize(
    "form",
    [tuple, np.array, torch.tensor, lambda index: torch.tensor(index, dtype=torch.int32),
     lambda index: torch.tensor([[i, 0] for i in index])[:, 0]],
)  # fmt: skip
def test_indices_of_every_form(put, form):
    values = put.noise(6, 16)
    dst = put("device", torch.zeros_like(values))
    ds.copy_blocks(dst, put("pinned", values), form([5, 1, 2]), range(3)).synchronize()
    assert torch.equal(dst.cpu(), expect(torch.zeros_like(values), values, [5, 1, 2], [0, 1, 2]))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_no_indices_copy_nothing_whatever_their_dtype(put, form):
    dst = put("device", torch.zeros(3, 4))
    ds.copy_blocks(dst, put("pinned", torch.ones(3, 4)), form([]), form([])).synchronize()
    assert not dst.cpu().any()


@pytest.mark.ds_backends("cpu")
@pytest.mark.parametrize("width", [1, 16, 8192])
def test_blocks_of_many_rows_take_little_host_memory(put, each_method, width):
    count = min(1000, (1 << 15) // width)
    values, order = put.noise(200, count, width), torch.arange(count).flip(0)
    dst = torch.zeros_like(values)
    for method, queue in each_method(dst, values, range(count), order, dim=1):
        dst.zero_()
        tracemalloc.start()
        try:
            queue().synchronize()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert torch.equal(dst, values.flip(1)), method
        assert peak < 1 << 20, method


def test_one_pair_of_caches_takes_lists_of_every_length(put, places, ds_stream):
    rng, values = random.Random(0), put.noise(2, 150, 64)
    expected = put.noise(2, 150, 64, seed=1)
    dst, src = put(places[0], expected), put(places[1], values)
    for count in (1, 0, 2, 16, 17, 19, 49, 55, 128, 150, 3):
        to, source = rng.sample(range(150), count), rng.choices(range(150), k=count)
        ds.copy_blocks(dst, src, to, source, dim=1, stream=ds_stream if count % 2 else None).wait()
        ds.current_stream().synchronize()
        expected = expect(expected, values, to, source, 1)
        assert torch.equal(dst.cpu(), expected), count


@pytest.mark.parametrize("count", [100, 20_000])
def test_the_indices_may_lie_in_the_destination(put, each_method, count):
    generator = torch.Generator().manual_seed(0)
    order, source = (torch.randperm(count, generator=generator) for _ in range(2))
    dst, values = order.clone(), torch.arange(count)
    for method, queue in each_method(dst, put("device", values), dst, source):
        dst.copy_(order)
        queue().synchronize()
        assert torch.equal(dst, expect(order, values, order, source)), method


def test_a_reversed_array_of_one_index(put, places, each_method):
    values, index = put.noise(4, 3, 1), np.arange(1)[::-1]
    dst = put(places[0], torch.zeros_like(values))
    for method, queue in each_method(dst, put(places[1], values), index, index, dim=1):
        dst.copy_(torch.zeros_like(values))
        queue().synchronize()
        assert torch.equal(dst.cpu()[:, 0], values[:, 0]), method


def test_a_long_list_within_one_cache_is_checked(put):
    values = put.noise(2001, 16)
    cache, to, source = put("device", values), torch.arange(1000), torch.arange(1000, 2000)
    with pytest.raises(ValueError, match="block 1000 of dst is also read"):
        ds.copy_blocks(cache, cache, to + 1, source)
    ds.copy_blocks(cache, cache[1:], to + 1, source).synchronize()
    assert torch.equal(cache.cpu(), expect(values, values, to + 1, source + 1))


def test_the_indices_may_change_right_after_the_call(put, places, each_method, stalled):
    values, before = put.noise(64, 256), put.noise(64, 256, seed=1)
    dst, to, source = put(places[0], before), torch.arange(0, 64, 2), list(range(32))
    expected = expect(before, values, to, source)
    for method, queue in each_method(dst, put(places[1], values), to, source):
        stalled(queue, 0.02)
        dst.copy_(before)
        done = queue()
        to += 1
        source.reverse()
        done.synchronize()
        assert torch.equal(dst.cpu(), expected), method
        to -= 1
        source.reverse()


def test_pinned_blocks_do_not_block_and_outlive_their_tensor(put, ds_stream, stalled):
    values, order = put.noise(200, 1024), torch.arange(199, -1, -1)
    dst, src = put("device", torch.zeros_like(values)), put("pinned", values)
    assert not ds.plan_copy_blocks(dst, src, order, order).blocks
    blank = put("pinned", torch.zeros_like(values))
    stalled(lambda: ds.copy_blocks(dst, blank, range(200), order, stream=ds_stream), 0.3)
    done = ds.copy_blocks(dst, src, range(200), order, stream=ds_stream)
    assert not done.query()
    del src
    put("pinned", torch.zeros_like(values))
    done.synchronize()
    assert torch.equal(dst.cpu(), values[order])


@pytest.mark.parametrize("size", [64, 1 << 16])
def test_a_graph_keeps_its_indices(put, capture, size):
    order = torch.arange(39, -1, -1)
    src, dst = put("pinned", put.noise(40, size)), put("device", put.noise(40, size))
    with capture() as graph:
        ds.copy_blocks(dst, src, range(40), order)
    for seed in (1, 2):
        ds.copy_blocks(dst, src, range(40), range(40)).synchronize()
        src.copy_(put.noise(40, size, seed=seed))
        graph.replay()
        assert torch.equal(dst.cpu(), src[order])


@pytest.mark.parametrize("place", ["pinned", "device"])
def test_many_queued_lists_each_keep_their_indices(put, place, each_method, ds_stream, stalled):
    rng, values = random.Random(0), put.noise(200, 64)
    dst, src = put("device", put.noise(60, 200, 64, seed=1)), put(place, values)
    expected, streams = dst.cpu().clone(), (ds_stream, ds.Stream(ds_stream.device))
    for method, queue in each_method(dst[0], src, [0, 1], [0, 1]):
        if method == "looped":  # It has no table, and would fill the driver's queue.
            continue
        stalled(queue)
        stall(streams[1], 0.05)
        expected[0, :2] = values[:2]
        for layer in range(1, 60):
            count = rng.choice([1, 15, 16, 17, 80, 128, 129, 200])
            to, source = rng.sample(range(200), count), rng.choices(range(200), k=count)
            ds.copy_blocks(dst[layer], src, to, source, stream=rng.choice(streams), method=method)
            expected[layer, to] = values[source]
        ds.as_stream_list(streams).synchronize()
        assert torch.equal(dst.cpu(), expected), method


def test_a_graph_keeps_its_indices_among_many_short_lists(put, capture, ds_stream):
    order = list(range(39, -1, -1))
    src, dst = put("pinned", put.noise(40, 64)), put("device", put.noise(40, 64, seed=1))
    with ds_stream:
        ds.copy_blocks(dst, src, range(40), range(40)).synchronize()
    with capture() as graph:
        ds.copy_blocks(dst, src, range(40), order, stream=ds_stream).wait()
    for _ in range(100):
        ds.copy_blocks(dst, src, range(40), range(40), stream=ds_stream).synchronize()
    graph.replay()
    assert torch.equal(dst.cpu(), src[order])


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (-1, IndexError, r"src_index\[999\] is -1,"),
        (1 << 32, IndexError, rf"src_index\[999\] is {1 << 32},"),
        (1 << 63, IndexError, "more than 64 bits"),
        (1.0, TypeError, "must hold integers"),
    ],
)
def test_the_end_of_a_long_list_is_checked(put, last, error, message):
    dst, src = put("device", torch.zeros(1000, 4)), put("pinned", torch.ones(1000, 4))
    with pytest.raises(error, match=message):
        ds.copy_blocks(dst, src, range(1000), [*range(999), last])
    assert not dst.cpu().any()


@pytest.mark.parametrize("last", [7, 99_999])
def test_a_repeat_is_found_in_a_cache_far_longer_than_the_list(put, last):
    dst, src = put("device", torch.zeros(100_000, 1)), put("pinned", torch.ones(81, 1))
    to = [99_999, *range(79)]
    with pytest.raises(ValueError, match=f"names block {last} more than once"):
        ds.copy_blocks(dst, src, [*to, last], range(81))
    ds.copy_blocks(dst, src, [*to, 500], range(81)).synchronize()
    assert dst.cpu().flatten().nonzero().flatten().tolist() == sorted([*to, 500])


@pytest.mark.usefixtures("vendor")
def test_the_event_of_an_empty_download_still_follows_the_stream(put, ds_stream):
    dst, src = put("pageable", torch.zeros(4, 4)), put("device", torch.ones(4, 4))
    with ds_stream:
        ds.copy_blocks(dst, src, [0], [0])
        stall(ds_stream, 0.2)
        assert not ds.copy_blocks(dst, src, [], []).query()


def test_dtypes_are_converted(put, places):
    values = put.noise(6, 16).float()
    dst = put(places[0], torch.zeros(6, 16, dtype=torch.float16))
    ds.copy_blocks(dst, put(places[1], values), [4, 0], [1, 2]).synchronize()
    assert torch.equal(dst.cpu().float(), expect(torch.zeros(6, 16), values, [4, 0], [1, 2]))


def test_gradients_reach_the_blocks_that_were_read(put):
    leaf, dst = put("device", torch.ones(4, 2)).requires_grad_(), put("device", torch.zeros(3, 2))
    ds.copy_blocks(dst, leaf, [0, 2], [3, 3])
    dst.sum().backward()
    assert leaf.grad[:, 0].tolist() == [0, 0, 0, 2]


def test_blocks_move_within_one_cache(put, each_method):
    values = put.noise(2, 10, 16)
    cache = put("device", values)
    for method, queue in each_method(cache, cache[:, 2:], [0, 9, 4], [0, 0, 5], dim=1):
        cache.copy_(values)
        queue().synchronize()
        assert torch.equal(cache.cpu(), expect(values, values, [0, 9, 4], [2, 2, 7], 1)), method


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda t: {"dst_index": [0, 100]}, IndexError, r"dst_index\[1\] is 100, but dst has 100"),
        (lambda t: {"src_index": [-1, 0]}, IndexError, r"src_index\[0\] is -1"),
        (lambda t: {"src_index": [0, 1 << 70]}, IndexError, "more than 64 bits"),
        (lambda t: {"dst_index": [3, 3]}, ValueError, "names block 3 more than once"),
        (lambda t: {"dst_index": [*range(99), 7], "src_index": range(100)}, ValueError, "block 7"),
        (lambda t: {"dst_index": range(100), "src_index": range(1, 101)}, IndexError, r"\[99\]"),
        (lambda t: {"dst_index": [0]}, ValueError, "1 entries, but src_index has 2"),
        (lambda t: {"dst_index": [0, 1.0]}, TypeError, "must hold integers"),
        (lambda t: {"dst_index": [True, False]}, TypeError, "mask"),
        (lambda t: {"dst_index": torch.tensor([True, False])}, TypeError, "must hold integers"),
        (lambda t: {"dst_index": list(torch.tensor([True, False]))}, TypeError, "mask"),
        (lambda t: {"dst_index": torch.arange(2).to_sparse()}, ValueError, "dense tensor"),
        (lambda t: {"dst_index": torch.ones(2)}, TypeError, "must hold integers"),
        (lambda t: {"dst_index": torch.tensor([[0, 1]])}, ValueError, "one dimension"),
        (lambda t: {"dst_index": torch.arange(2, device="meta")}, ValueError, "on the host"),
        (lambda t: {"dst_index": "01"}, TypeError, "a list or a tensor"),
        (lambda t: {"dim": 2}, IndexError, "dim is 2"),
        (lambda t: {"dim": "0"}, TypeError, "dim must be an integer"),
        (lambda t: {"dst": t[:, :8]}, ValueError, "may differ only in dimension 0"),
        (lambda t: {"dst": t[:1].expand(100, 16)}, ValueError, "overlaps itself"),
        (lambda t: {"src": t, "src_index": [1, 2]}, ValueError, "block 1 of dst is also read"),
        (lambda t: {"src": t[1:], "src_index": [5, 0]}, ValueError, "block 1 of dst"),
        (lambda t: {"src": t.view(-1)[8:-8].view(99, 16)}, ValueError, "do not line up"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(put, ds_stream, changes, error, message):
    values = put.noise(100, 16)
    dst, src = put("device", values), put("pinned", torch.zeros_like(values))
    arguments = {"dst": dst, "src": src, "dst_index": [0, 1], "src_index": [2, 3]}
    ds.copy_blocks(**arguments | {"dst": dst.clone()}, stream=ds_stream)  # A good one like it.
    with pytest.raises(error, match=message):
        ds.copy_blocks(**arguments | changes(dst), stream=ds_stream)
    ds_stream.synchronize()
    assert torch.equal(dst.cpu(), values)


@pytest.mark.ds_backends("cuda")
def test_capturing_without_end_is_refused_before_it_takes_the_hosts_memory(run_python):
    program = """
        import torch, devstreams as ds
        dst, src = torch.zeros(2, 1 << 20, 4, device="cuda")
        order = torch.randperm(1 << 20)
        ds.copy_blocks(dst, src, order, order, method="kernel")
        try:
            for count in range(100):
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    dst.zero_()
                    ds.copy_blocks(dst, src, order, order, method="kernel")
        except ds.DevStreamsError as error:
            print(count, error)
    """
    assert run_python(program).startswith("16 captured copies of blocks and nests")


def test_more_long_lists_than_there_are_spare_tables_keep_their_indices(put, ds_stream, stalled):
    source = put.noise(300, 64)
    src, dst = put("pinned", source), put("device", put.noise(12, 300, 64, seed=1))
    orders = [torch.arange(300).roll(shift) for shift in range(12)]
    stalled(lambda: ds.copy_blocks(dst[0], src, range(300), orders[0], stream=ds_stream), 0.2)
    for target, order in zip(dst, orders, strict=True):
        done = ds.copy_blocks(target, src, range(300), order, stream=ds_stream)
    done.synchronize()
    assert torch.equal(dst.cpu(), torch.stack([source[order] for order in orders]))
