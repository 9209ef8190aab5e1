"""`transfer`, and `await` on a branch."""

import asyncio
import collections
import dataclasses
import weakref

import pytest
import torch
from hazards import SIZE, late, scribble, values
from torch.utils.checkpoint import checkpoint

import devstreams as ds
from devstreams.testing import stall

Pair = collections.namedtuple("Pair", "first second")
Record = dataclasses.make_dataclass("Record", ["first", "second"])


@pytest.fixture(params=["current", "side"])
def stream(request, ds_stream):
    return ds_stream if request.param == "side" else None


@pytest.mark.parametrize("place", ["pageable", "pinned", "device"])
def test_a_nest_goes_to_the_device_and_back(ds_backend, ds_device, put, stream, place):
    originals = [put.noise(size, seed=size) for size in (0, 1, 33, 4096, 300_000, *range(50, 90))]
    tied, columns = put(place, torch.rand(3, 5)), put(place, torch.rand(4, 6))
    value = {
        "many": [put(place, each) for each in originals],
        "tied": Pair(tied, tied.detach()),
        "strided": columns[:, ::2],
        "transposed": columns.T,
        "step": 7,
    }
    there = ds.transfer(value, ds_device, stream=stream).join()
    back = ds.transfer(there, "cpu", stream=stream).join()
    for nest, device in ((there, ds_device), (back, torch.device("cpu"))):
        assert {each.device for each in nest["many"]} == {device}
        assert all(torch.equal(a.cpu(), b) for a, b in zip(nest["many"], originals, strict=True))
        assert nest["tied"].first is nest["tied"].second
        assert nest["tied"].first.data_ptr() != tied.data_ptr()
        assert torch.equal(nest["strided"].cpu(), columns.cpu()[:, ::2])
        assert torch.equal(nest["transposed"].cpu(), columns.cpu().T)
        assert nest["step"] == 7
    assert ds_backend.is_host or all(each.is_pinned() for each in back["many"][1:])


def test_it_follows_the_current_stream_and_keeps_its_sources(ds_device, ds_stream, full):
    for device in (ds_device, "cpu"):
        sources, other = [full(0, SIZE // 8) for _ in range(10)], ds.Stream()
        stall(other, 0.05)
        ds.copy(sources, [full(1, SIZE // 8)] * 10, stream=other).wait()
        stall(ds_stream, 0.1)
        branch = ds.transfer(sources, device, stream=ds_stream)
        del sources
        taken = [torch.full((SIZE // 8,), -1.0, device=ds_device) for _ in range(20)]
        assert ([values(each) for each in branch.join()], len(taken)) == ([[1]] * 10, 20)


def test_a_dropped_result_is_not_reused_while_it_is_read(ds_device, ds_stream, put):
    hosts = [put("pinned", torch.full((SIZE,), float(value))) for value in range(4)]
    sums = []
    for host in hosts:
        result = ds.transfer([host], ds_device, stream=ds_stream).join()
        sums.append(late(torch.clone, 0.02)(result[0]))
        del result
        with ds_stream:
            scribble(ds_device)
    assert [values(each) for each in sums] == [[0], [1], [2], [3]]


def test_a_download_that_is_dropped_writes_to_nobodys_memory(ds_stream, full, eventually):
    source = full(1)
    ds.transfer(source, "cpu", stream=ds_stream).join()
    stall(ds_stream, 0.1)
    ds.transfer(source, "cpu", stream=ds_stream)
    others, kept = (
        [ds.empty_pinned(1024).fill_(2) for _ in range(4)],
        weakref.ref(source.untyped_storage()),
    )
    del source
    ds_stream.synchronize()
    assert [values(each) for each in others] == [[2]] * 4
    assert eventually(lambda: kept() is None)


def test_gradients_flow_through_it(ds_device, ds_stream):
    weight = torch.ones(4, requires_grad=True)
    moved = ds.transfer([weight, torch.full((4,), 3.0)], ds_device, stream=ds_stream).join()
    (moved[0] * moved[1]).sum().backward()
    assert values(weight.grad) == [3]


def test_bad_input_is_refused(ds_device):
    loop = {"a": torch.ones(1)}
    loop["b"] = [loop]
    with pytest.raises(ValueError, match=r"at \['b'\]\[0\]: the container contains itself"):
        ds.transfer(loop, ds_device)
    with pytest.raises(ValueError, match=r"at \['b'\].second: src is a meta"):
        ds.transfer({"a": torch.ones(1), "b": Record(1, torch.ones(1, device="meta"))}, ds_device)
    with pytest.raises(ValueError, match="tpu"):
        ds.transfer([], "tpu")


def test_await_gives_the_result_once_it_is_there(ds_device, ds_stream, full):
    def negate(x):
        return -x, ds.current_stream().record_event()

    async def main():
        ticks, x = 0, full(2)
        stall(ds_stream, 0.1)
        download = asyncio.ensure_future(ds.transfer({"x": x}, "cpu", stream=ds_stream))
        while not download.done():
            ticks += 1
            await asyncio.sleep(0.002)
        assert ticks > 5
        assert values(download.result()["x"]) == [2]
        for stream in (ds_stream, None):
            result, end = await ds.fork(stream, late(negate, 0.05), x)
            assert end.query()
            assert values(result) == [-2]

    asyncio.run(main())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_runs_on_transferred_layers(ds_device, ds_stream, compiled):
    layers = [torch.nn.Linear(16, 16) for _ in range(4)]
    x = torch.rand(8, 16, requires_grad=True)
    expected = torch.nn.Sequential(*layers)(x)
    states = [layer.state_dict() for layer in layers]

    def forward(x):
        ahead = ds.transfer(states[0], ds_device, stream=ds_stream)
        for following in [*states[1:], {}]:
            state = ahead.join()
            stall(ds_stream, 0.01)
            ahead = ds.transfer(following, ds_device, stream=ds_stream)
            x = torch.nn.functional.linear(x, state["weight"], state["bias"])
        return x

    run = torch.compile(forward, backend="eager") if compiled else forward
    leaf = x.detach().to(ds_device).requires_grad_()
    output = checkpoint(run, leaf, use_reentrant=False)
    output.sum().backward()
    torch.testing.assert_close(output.detach().cpu(), expected.detach())
    torch.testing.assert_close(leaf.grad.cpu(), torch.autograd.grad(expected.sum(), x)[0])


def test_a_container_is_only_ever_given_tensors(ds_device):
    class Strict(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value.detach())

    moved = ds.transfer(Strict(x=torch.ones(2)), ds_device).join()
    assert (type(moved), moved["x"].tolist()) == (Strict, [1, 1])


@pytest.mark.parametrize("grad", [False, True])
def test_a_snapshot_of_parameters_is_new(ds_device, grad):
    weight = torch.nn.Parameter(torch.ones(8, device=ds_device))
    with torch.set_grad_enabled(grad):
        snapshots = [ds.transfer([weight], place).join()[0] for place in ("cpu", ds_device)]
    with torch.no_grad():
        weight.zero_()
    assert [each.tolist() for each in snapshots] == [[1] * 8] * 2
    assert grad or snapshots[0].is_pinned() == (ds_device.type != "cpu")
