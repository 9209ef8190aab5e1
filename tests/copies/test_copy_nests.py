"""`copy` and `prepare_copy` of many tensors."""

import dataclasses
import random
import sys
import types
import weakref

import pytest
import torch
from hazards import SIZE, scribble, values

import devstreams as ds
from devstreams.testing import stall


@dataclasses.dataclass
class Layer:
    key: torch.Tensor
    value: torch.Tensor
    name: str = "layer"


@pytest.fixture(params=["copy", "prepared"])
def copy(request):
    """`copy(dst, src)` returns a function that queues the copy."""
    if request.param == "prepared":
        return ds.prepare_copy
    return lambda dst, src: lambda stream=None: ds.copy(dst, src, stream=stream)


@pytest.mark.parametrize("seed", range(3))
def test_ranges_of_any_size_and_alignment_move_and_nothing_else(ds_stream, put, places, copy, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 15, 16, 17, 4096, 8200, 70_001]) for _ in range((3, 40, 400)[seed])]
    sizes += [300_000, 1 << 20]
    total = sum(sizes) + 48 * len(sizes)
    expected, original = put.noise(total, seed=1), put.noise(total, seed=2)
    dst, src = put(places[0], expected), put(places[1], original)
    dsts, srcs, start = [], [], 0
    for size in sizes:
        to, source = (start + rng.choice([0, 0, 0, 16, 3]) for _ in range(2))
        dsts.append(dst[to : to + size])
        srcs.append(src[source : source + size])
        expected[to : to + size] = original[source : source + size]
        start += (size + 47) // 16 * 16
    run = copy(dsts, srcs)
    for stream in (None, ds_stream, ds_stream):
        run(stream).synchronize()
        assert torch.equal(dst.cpu(), expected)


def test_containers_are_paired_by_key_and_every_kind_of_pair_moves(ds_stream, put, copy):
    def nest(place, fill, dtype=torch.float32):
        def new(*shape, dtype=torch.float32):
            return put(place, fill(shape).to(dtype))

        return {
            "layers": [Layer(new(2, 3), new(2, 3)) for _ in range(12)],
            "strided": new(4, 8)[:, ::2],
            "converted": new(5, dtype=dtype),
            "rest": types.SimpleNamespace(step=3, scalar=new(), on_host=fill((4,))),
        }

    dst, src = nest("device", torch.zeros, torch.float16), nest("pinned", torch.ones)
    src = dict(reversed(src.items()))
    versions = dst["layers"][5].key._version, dst["strided"]._version
    stall(ds_stream, 0.05)
    copy(dst, src)(ds_stream).wait()
    found = [layer.value for layer in dst["layers"]] + [dst["strided"], dst["converted"]]
    assert {*map(tuple, map(values, [*found, dst["rest"].scalar]))} == {(1,)}
    ds_stream.synchronize()
    assert values(dst["rest"].on_host) == [1]
    assert dst["layers"][5].key._version > versions[0]
    assert dst["strided"]._version > versions[1]


def test_a_state_dict_with_tied_weights_is_loaded(ds_device, ds_stream, copy):
    def model():
        layers = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(6)])
        layers[5].weight = layers[0].weight
        return layers

    trained, blank, x = model(), model().to(ds_device), torch.ones(2, 8)
    copy(blank.state_dict(), trained.state_dict())(ds_stream).wait()
    torch.testing.assert_close(blank(x.to(ds_device)).cpu(), trained(x))


def itself(tensor):
    loop = [tensor]
    loop.append({"again": loop})
    return loop


BAD = {
    "a key": (lambda d, s: ({"a": d[0]}, {"a": s[0], "b": s[1]}), ValueError, r"only src has \['b"),
    "a length": (lambda d, s: ({"a": d[:2]}, {"a": s[:3]}), ValueError, r"at \['a'\]: .* of 2"),
    "a kind": (lambda d, s: ([d[0], {0: d[1]}], [s[0], [s[1]]]), ValueError, r"at \[1\]"),
    "a number": (lambda d, s: ([d[0], d[1]], [s[0], 3]), TypeError, r"at \[1\]"),
    "a set": (lambda d, s: ([d[0], {d[1]}], [s[0], {s[1]}]), TypeError, r"at \[1\]"),
    "a shape": (
        lambda d, s: ([d[0], Layer(d[1], d[2])], [s[0], Layer(s[1], s[2][:1])]),
        ValueError,
        r"at \[1\].value: dst has shape",
    ),
    "meta": (lambda d, s: (d[:2], [s[0], s[1].to("meta")]), ValueError, r"at \[1\]: src is a meta"),
    "a cycle": (lambda d, s: (itself(d[0]), itself(s[0])), ValueError, r"'again'\]: .* itself"),
    "twice": (
        lambda d, s: ([d[0], d[1], d[0]], s[:3]),
        ValueError,
        r"dst at \[0\] .* dst at \[2\]",
    ),
    "a part": (
        lambda d, s: ([d[0][:5], d[1], d[0][4:]], [s[0][:5], s[1], s[2][4:]]),
        ValueError,
        r"dst at \[0\] overlaps dst at \[2\]",
    ),
    "a source": (lambda d, s: (d[:2], [s[0], d[0]]), ValueError, r"dst at \[0\] .* src at \[1\]"),
    "a leaf": (
        lambda d, s: ([d[0], d[1].detach().requires_grad_()], s[:2]),
        ValueError,
        r"at \[1\]: .*no_grad",
    ),
}


@pytest.mark.parametrize(("make", "error", "message"), BAD.values(), ids=BAD)
def test_a_bad_nest_is_refused_with_its_path_and_nothing_moves(
    put, full, copy, make, error, message
):
    dsts, srcs = [full(0, 8) for _ in range(3)], [put("pinned", torch.ones(8)) for _ in range(3)]
    with pytest.raises(error, match=message):
        copy(*make(dsts, srcs))()
    assert [values(dst) for dst in dsts] == [[0]] * 3


@pytest.mark.parametrize("count", [4, 200])
def test_interleaved_destinations_do_not_overlap(ds_device, put, count):
    matrix, rows = torch.zeros(3, count, device=ds_device), torch.rand(count + 1, 3)
    columns, sources = [*matrix.unbind(1)], [*put("pinned", rows)]
    ds.copy(columns, sources[:-1]).synchronize()
    assert torch.equal(matrix.cpu(), rows[:-1].T)
    with pytest.raises(ValueError, match=rf"dst at \[0\] overlaps dst at \[{count}\]"):
        ds.copy([*columns, matrix[1, :3]], sources)


def test_an_empty_nest_is_ordered(ds_stream, full, copy):
    source, target, other = full(1), full(0), ds.Stream()
    stall(other, 0.05)
    ds.copy(target, source, stream=other).wait()
    copy({}, {})(ds_stream).synchronize()
    assert other.query()


@pytest.mark.parametrize("freed", ["dropped", "resized"])
def test_the_tensors_may_be_freed_at_once(ds_stream, ds_device, full, copy, freed):
    srcs, dsts = [full(1, SIZE // 8) for _ in range(12)], [full(0, SIZE // 8) for _ in range(12)]
    run = copy(dsts, srcs)
    for _ in range(2):
        run(ds_stream).synchronize()
    for dst in dsts:
        dst.fill_(0)
    stall(ds_stream, 0.1)
    done = run(ds_stream)
    while freed == "resized" and srcs:
        srcs.pop().untyped_storage().resize_(0)
    del run, srcs
    others = (
        [torch.full((SIZE // 8,), -1.0, device=ds_device) for _ in range(24)],
        scribble(ds_device),
    )
    done.synchronize()
    assert ([values(dst) for dst in dsts], len(others)) == ([[1]] * 12, 2)


def test_pinned_tensors_do_not_block_and_can_be_captured(ds_stream, put, full, copy, capture):
    hosts, dsts = (
        [put("pinned", torch.ones(100)) for _ in range(20)],
        [full(0, 100) for _ in range(20)],
    )
    run = copy(dsts, hosts)
    run().synchronize()
    stall(ds_stream, 0.2)
    assert not run(ds_stream).query()
    ds_stream.synchronize()
    with capture() as graph:
        run(ds_stream).wait()
    for host in hosts:
        host.fill_(2)
    graph.replay()
    assert [values(dst) for dst in dsts] == [[2]] * 20


@pytest.mark.parametrize("change", ["data", "set_", "resize"])
def test_a_prepared_copy_follows_new_memory(ds_stream, full, change):
    dsts, srcs = [full(0) for _ in range(10)], [full(1) for _ in range(10)]
    run = ds.prepare_copy(dsts, srcs)
    for _ in range(3):
        run(ds_stream).wait()
    old = dsts[3].data.fill_(5)
    if change == "resize":
        dsts[3].untyped_storage().resize_(0)
        old = full(5)
        with pytest.raises(ValueError, match=r"at \[3\]: dst needs bytes"):
            run(ds_stream)
        dsts[3].untyped_storage().resize_(old.nbytes)
    elif change == "data":
        dsts[3].data = full(0)
    else:
        dsts[3].set_(full(0))
    run.run(ds_stream).wait()
    assert (values(dsts[3]), values(old)) == ([1], [5])


def test_a_prepared_copy_keeps_its_tensors_only_while_it_lives(ds_stream, full, eventually):
    dsts, kept = [full(0) for _ in range(10)], full(1)
    run, storage = ds.prepare_copy(dsts, [kept] * 10), weakref.ref(dsts[0].untyped_storage())
    del dsts
    for _ in range(3):
        run(ds_stream).synchronize()
    assert storage() is not None
    del run
    assert eventually(lambda: storage() is None)


@pytest.mark.ds_no_race_check("it turns the checker on itself")
def test_the_checker_sees_each_pair(ds_stream, put, full, copy):
    dsts, srcs = [full(0) for _ in range(10)], [put("pinned", torch.ones(1024)) for _ in range(10)]
    run = copy(dsts, srcs)
    with ds.check_races():
        for _ in range(3):
            run(ds_stream).wait()
            dsts[7].add_(1)
        done = run(ds_stream)
        with pytest.raises(ds.RaceError):
            dsts[7].add_(1)
        done.synchronize()


@pytest.mark.ds_no_race_check("the checker keeps a history of each tensor")
@pytest.mark.ds_backends("cpu", "cuda")
def test_work_grows_with_the_count(ds_device):
    def calls(count):
        dst, src = torch.zeros(count, 4, device=ds_device), torch.rand(count, 4)
        dsts, srcs, made = dst.unbind(), src.unbind(), []
        sys.setprofile(lambda *event: made.append(None))
        try:
            done = ds.copy(dsts, srcs)
        finally:
            sys.setprofile(None)
        done.synchronize()
        assert torch.equal(dst.cpu(), src)
        return len(made)

    assert calls(20_000) < 11 * calls(2_000)


def test_the_timeline_has_nests_layers_and_transfers(ds_device, ds_stream, put, full):
    dsts, srcs = [full(0) for _ in range(10)], [put("pinned", torch.ones(1024)) for _ in range(10)]
    calls = {
        "copy": lambda: ds.copy(dsts, srcs, stream=ds_stream),
        "copy_blocks": lambda: ds.copy_blocks(dsts, srcs, [1], [2], stream=ds_stream),
        "transfer": lambda: ds.transfer(srcs, ds_device, stream=ds_stream).join(),
    }
    for name, call in calls.items():
        with ds.timeline() as timeline:
            call()
            ds_stream.synchronize()
        assert name.replace("transfer", "copy") in {span.name for span in timeline.spans}


def test_an_urgent_copy_takes_the_kernel(ds_backend, put, full):
    if ds_backend.name != "cuda":
        pytest.skip("it needs the kernel")
    dst, src, urgent = full(0, 1 << 18), put("pinned", torch.ones(1 << 18)), ds.Stream(priority=-1)
    methods = [ds.plan_copy(dst, src, stream=each).method for each in (ds.Stream(), urgent)]
    assert methods == ["contiguous", "kernel"]
    ds.copy(dst, src, stream=urgent).wait()
    ds.copy([src[:99]], [full(3, 99)], stream=urgent).synchronize()
    assert (values(dst), values(src[:99]), values(src[99:])) == ([1], [3], [1])


@pytest.mark.ds_no_race_check("sharing reads the memory that the download writes")
@pytest.mark.parametrize("moved", ["dst", "src"])
def test_pinned_memory_may_be_shared_while_a_nest_is_copied(ds_stream, full, moved):
    host, x = ds.empty_pinned(1024).fill_(5), full(7)
    nests = host.chunk(8), x.chunk(8)
    stall(ds_stream, 0.05)
    done = ds.copy(*(nests if moved == "dst" else nests[::-1]), stream=ds_stream)
    host.share_memory_()
    others = [torch.ones(1024) for _ in range(8)] + [ds.empty_pinned(1024).fill_(1)]
    done.synchronize()
    assert values(x) == ([7] if moved == "dst" else [5])
    assert all(values(each) == [1] for each in others)


def test_a_view_of_a_parameter_is_refused_before_anything_moves(ds_device, full):
    first, weight = full(0), torch.nn.Parameter(torch.zeros(2, 1024, device=ds_device))
    with pytest.raises(ValueError, match=r"at \[1\]: dst is a leaf"):
        ds.copy([first, weight[0]], [full(1), full(1)])
    assert values(first) == [0]


def test_a_prepared_copy_follows_a_change_of_dtype(ds_device):
    dst, src = (
        torch.zeros(8, dtype=torch.half, device=ds_device),
        ds.empty_pinned(8).half().fill_(1),
    )
    run = ds.prepare_copy([dst], [ds.pin(src.share_memory_())])
    dst.data = dst.data.view(torch.bfloat16)
    run().synchronize()
    assert dst.cpu().tolist() == [1] * 8
