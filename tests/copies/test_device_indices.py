"""`copy_blocks` with indices that are on the device."""

import asyncio

import pytest
import torch
from hazards import values

import devstreams as ds
from devstreams.testing import stall

ACCELERATORS = pytest.mark.ds_backends("cuda", "rocm", "npu")


@pytest.fixture
def index(ds_device):
    return lambda *entries, dtype=torch.int64: torch.tensor(entries, dtype=dtype).to(ds_device)


@pytest.fixture
def caches(put):
    """Eight blocks of zeros between two that are not the cache's, and blocks of 1 to 6."""
    whole = put("device", torch.zeros(10, 256))
    return whole, whole[1:-1], put("pinned", torch.arange(1.0, 7).repeat(256, 1).T.contiguous())


def blocks(tensor):
    return [value for block in tensor for value in values(block)]


@pytest.fixture
def unwaited(caches, index):
    """Skips where the host has to read the indices."""
    plan = ds.plan_copy_blocks(*caches[1:], index(0), index(0))
    if plan.method != "kernel":
        assert plan.blocks or caches[0].is_cpu
        pytest.skip("the copy kernel does not run here")
    assert not plan.blocks


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("converted", [False, True])
def test_blocks_move_and_minus_one_skips(put, places, index, ds_stream, dtype, converted):
    expected, original = put.noise(3, 9, 100), put.noise(3, 7, 100, seed=1)
    expected = expected.float() if converted else expected
    dst, src = put(places[0], expected), put(places[1], original)
    to, source = index(8, -1, 0, 5, -1, dtype=dtype), index(2, 3, 6, -1, -1, dtype=dtype)
    ds.copy_blocks(dst, src, to, source, dim=1, stream=ds_stream).synchronize()
    expected[:, [8, 0]] = original[:, [2, 6]].to(expected.dtype)
    assert torch.equal(dst.cpu(), expected)


@pytest.mark.parametrize("entries", [(), (-1, -1)])
def test_nothing_may_move(caches, index, entries):
    whole, dst, src = caches
    ds.copy_blocks(dst, src, index(*entries), index(*entries)).synchronize()
    assert values(whole) == [0]


def test_the_indices_are_read_in_stream_order_and_may_be_dropped(caches, index, put, ds_stream):
    whole, dst, src = caches
    to, source, later = index(0, 1), index(0, 0), put("pinned", torch.tensor([7, 2]))
    ds.copy_blocks(dst, src, index(-1, -1), source, stream=ds_stream).synchronize()
    stall(ds.current_stream(), 0.05)
    ds.copy(to, later)
    stall(ds_stream, 0.1)
    done = ds.copy_blocks(dst, src, to, source, stream=ds_stream)
    del to, source
    reused = [index(4, 5) for _ in range(4)]
    done.synchronize()
    assert blocks(whole) == [0, 0, 0, 1, 0, 0, 0, 0, 1, 0]
    assert all(each.tolist() == [4, 5] for each in reused)


def test_indices_that_the_copying_stream_writes_are_read_after_that(caches, index, put, ds_stream):
    (whole, dst, src), to, source = caches, index(0), index(4)
    stall(ds_stream, 0.1)
    ds.copy(to, put("pinned", torch.tensor([3])), stream=ds_stream)
    ds.copy_blocks(dst, src, to, source, stream=ds_stream).synchronize()
    assert blocks(whole) == [0, 0, 0, 0, 5, 0, 0, 0, 0, 0]


def test_each_layer_gets_its_blocks(put, index, ds_stream):
    layers = [put("device", torch.arange(4.0).repeat(300, 1).T + 10 * at) for at in range(3)]
    ds.copy_blocks(layers, layers, index(0, -1), index(3, 1), stream=ds_stream).wait()
    assert [blocks(layer) for layer in layers] == [[3, 1, 2, 3], [13, 11, 12, 13], [23, 21, 22, 23]]


BAD = {
    "past dst": ((8, 2), (0, 4)),
    "past src": ((0, 2), (6, 4)),
    "negative": ((-2, 2), (0, 4)),
    "2**32": ((1 << 32, 2), (0, 4)),
    "the least": ((0, 2), (-1 << 63, 4)),
    "twice": ((5, 2, 5), (0, 4, 1)),
}


@ACCELERATORS
@pytest.mark.parametrize(("to", "source"), BAD.values(), ids=BAD)
def test_a_bad_entry_moves_nothing_and_raises_at_the_wait(caches, index, to, source):
    whole, dst, src = caches
    done = ds.copy_blocks(dst, src, index(*to), index(*source))
    done.wait()
    with pytest.raises(IndexError, match="entry 0 "):
        done.synchronize()
    done.synchronize()
    assert blocks(whole) == [0, 0, 0, 5, 0, 0, 0, 0, 0, 0]


@ACCELERATORS
def test_a_block_that_is_read_is_not_written(put, index):
    cache = put("device", torch.arange(5.0).repeat(256, 1).T.contiguous())
    done = ds.copy_blocks(cache[1:], cache, index(3, 0), index(1, 3))

    async def wait():
        await done

    with pytest.raises(IndexError, match="entry 1 "):
        asyncio.run(wait())
    assert blocks(cache) == [0, 1, 2, 3, 1]


@ACCELERATORS
def test_bad_lists_are_refused_at_once(caches, index):
    whole, dst, src = caches
    for error, message, *lists in (
        (ValueError, "src_index is on the host", index(0), [0]),
        (ValueError, "dst_index is on cpu", torch.tensor([0]), index(0)),
        (ValueError, "has 2 entries", index(0, 1), index(0)),
        (ValueError, "one dimension", index(0)[None], index(0)),
        (TypeError, "integers", index(0, dtype=torch.float32), index(0)),
    ):
        with pytest.raises(error, match=message):
            ds.copy_blocks(dst, src, *lists)
    assert values(whole) == [0]


@pytest.mark.usefixtures("unwaited")
def test_the_host_does_not_wait(caches, index, ds_stream, stalled):
    lists = index(1), index(2)
    stalled(lambda: ds.copy_blocks(*caches[1:], *lists, stream=ds_stream), 0.3)
    assert not ds.copy_blocks(*caches[1:], *lists, stream=ds_stream).query()


@pytest.mark.usefixtures("unwaited")
def test_a_graph_takes_new_indices(caches, index, capture, ds_stream):
    (whole, dst, src), to, source = caches, index(-1, -1), index(0, 0)
    ds.copy_blocks(dst, src, to, source).synchronize()
    with capture() as graph:
        ds.copy_blocks(dst, src, to, source, stream=ds_stream).wait()
    for new in ([(0, 7), (1, 2)], [(3, -1), (5, 5)], [(8, 4), (0, 6)]):
        to.copy_(index(*new[0])), source.copy_(index(*new[1]))
        graph.replay()
    assert blocks(whole) == [0, 2, 0, 0, 6, 0, 0, 0, 3, 0]


@pytest.mark.usefixtures("unwaited")
def test_the_checker_sees_which_blocks_move(caches, index, ds_stream):
    (_, dst, src), lists = caches, (index(1, -1), index(2, 3))
    with ds.check_races():
        done = ds.copy_blocks(dst, src, *lists, stream=ds_stream)
        dst[7].sum()
        with pytest.raises(ds.RaceError):
            dst[1].sum()
        done.wait()
