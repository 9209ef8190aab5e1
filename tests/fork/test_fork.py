"""`fork`, `Branch` and `StreamList`."""

import asyncio
import collections
import dataclasses
import weakref

import pytest
import torch
from hazards import SIZE, late, scribble, values

import devstreams as ds
from devstreams.testing import stall


@dataclasses.dataclass
class Batch:
    tokens: object


Pair = collections.namedtuple("Pair", "left right")


def test_fork_calls_the_function_now_on_the_stream(ds_stream):
    def fn(a, *, stream, fn):
        return ds.current_stream(), a, stream, fn

    branch = ds.fork(ds_stream, fn, 1, stream=2, fn=3)
    assert ds.current_stream() == ds.default_stream()
    assert branch.join() == branch.join() == (ds_stream, 1, 2, 3)


def test_a_branch_comes_after_earlier_work_and_before_later_work(ds_stream, full):
    x = full(1)
    stall(ds.current_stream(), 0.1)
    x.add_(1)
    branch = ds.fork(ds_stream, late(lambda x: x * 10), x)
    assert values(branch.join().add_(1)) == [21]


def test_a_join_does_not_wait_for_later_work_on_the_stream(ds_stream, full):
    branch = ds.fork(ds_stream, lambda x: x * 2, full(1))
    stall(ds_stream, 0.4)
    assert values(branch.join()) == [2]
    assert not ds_stream.query()


def test_a_branch_can_be_joined_on_several_streams(ds_stream, full):
    branch = ds.fork(ds_stream, late(lambda x: x * 2), full(1))
    for stream in (ds.Stream(), ds.Stream()):
        with stream:
            assert values(branch.join()) == [2]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: [x], lambda box: box.pop()),
        (lambda x: {"a": (Pair(0, Batch(x)),)}, lambda box: box.pop("a")[0].right.tokens),
        (lambda x: torch.nn.Parameter(x), lambda x: x.detach()),
    ],
    ids=["plain", "emptied list", "nested", "parameter"],
)
def test_inputs_survive_being_dropped(ds_stream, ds_device, full, wrap, unwrap):
    branch = ds.fork(ds_stream, late(lambda box: unwrap(box) * 2), box=wrap(full(3, SIZE)))
    scribble(ds_device)
    assert values(branch.join()) == [6]


def test_an_input_survives_a_change_of_its_data(ds_stream, ds_device, full):
    x, other = full(3, SIZE), full(0)
    branch = ds.fork(ds_stream, late(lambda x: x * 2), x)
    x.data = other
    scribble(ds_device)
    assert values(branch.join()) == [6]


def test_an_input_from_a_third_stream_survives_the_join(ds_stream, ds_device, full):
    third = ds.Stream()
    with third:
        box = [full(3, SIZE)]
    result = ds.fork(ds_stream, late(lambda x: x * 2), box.pop()).join()
    with third:
        scribble(ds_device)
    assert values(result) == [6]


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: {"y": y}], ids=["plain", "nested"])
def test_a_result_is_safe_to_drop_on_the_joining_stream(ds_stream, ds_device, full, wrap):
    result = ds.fork(ds_stream, lambda x: wrap(x * 2), full(3, SIZE)).join()
    stall(ds.current_stream(), 0.1)
    kept = (result["y"] if isinstance(result, dict) else result) * 1
    del result
    with ds_stream:
        scribble(ds_device)
    assert values(kept) == [6]


def test_memory_does_not_grow_when_the_host_runs_ahead(vendor, ds_stream, ds_device, full):
    total, addresses = full(0, SIZE), set()
    stall(ds.current_stream(), 0.2)
    for _ in range(20):
        x = torch.ones(SIZE, device=ds_device)
        addresses.add(x.data_ptr())
        ds.fork(ds_stream, lambda x: total.add_(x) is None, x).join()
        del x
    assert len(addresses) == 1
    assert values(total) == [20]


def test_inputs_are_released_at_the_join(ds_stream, full):
    x = full(1)
    alive = weakref.ref(x.untyped_storage())
    branch = ds.fork(ds_stream, lambda x: x * 2, x)
    del x
    assert alive() is not None
    branch.join()
    assert alive() is None


def test_a_dropped_branch_joins_the_stream_it_forked_from(ds_stream, full):
    x = full(1)
    branch = ds.fork(ds_stream, late(lambda x: x.add_(1)), x)
    with ds.Stream():
        del branch
    assert values(x) == [2]


def test_a_function_that_raises_is_joined_first(ds_stream, full):
    def fail(x):
        x.add_(1)
        ds.set_stream(ds.Stream())
        raise KeyError

    x = full(1)
    with pytest.raises(KeyError) as _kept:  # Its traceback keeps the branch from being dropped.
        ds.fork(ds_stream, late(fail), x)
    assert ds.current_stream() == ds.default_stream()
    assert values(x) == [2]


def test_forks_nest_and_may_reuse_a_stream(ds_stream, full):
    def outer(x):
        inner = ds.fork(ds.Stream(), late(lambda x: x * 2), x)
        return ds.fork(ds_stream, lambda x: x * 3, x).join().add_(inner.join())

    assert values(ds.fork(ds_stream, outer, full(1)).join()) == [5]


def test_a_container_that_holds_itself_is_walked_once(ds_stream, full):
    box = [full(2)]
    box.append(box)
    assert values(ds.fork(ds_stream, lambda box: box[0] * 2, box).join()) == [4]


@pytest.mark.ds_backends("cpu", "cuda", "rocm")
def test_sparse_tensors_pass_through(ds_stream, ds_device):
    x = torch.eye(3).to_sparse().to(ds_device)
    for sparse in (x, x.to_sparse_csr()):
        assert ds.fork(ds_stream, lambda x: x * 2, sparse).join().to_dense().sum().item() == 6


def test_gradients_flow_through_a_branch(ds_stream, full):
    x = full(1).requires_grad_()
    (ds.fork(ds_stream, late(lambda x: x * 3), x).join() + x).sum().backward()
    assert values(x.grad) == [4]


def test_no_stream_means_in_place(ds_stream):
    with ds_stream:
        assert ds.fork(None, ds.current_stream).join() == ds_stream


def test_fork_refuses_bad_arguments(ds_stream):
    with pytest.raises(TypeError, match="callable"):
        ds.fork(ds_stream, None)
    with pytest.raises(TypeError, match="a stream is"):
        ds.fork("side", print)


def test_a_stream_list_keeps_none_in_place(ds_stream, ds_device):
    streams = ds.as_stream_list((None, torch.Stream(**ds_stream.pack()._asdict())))
    assert list(streams) == [None, ds_stream]
    assert isinstance(streams[1], ds.Stream)
    assert isinstance(streams[1:], ds.StreamList)
    with pytest.raises(TypeError):
        streams[0] = ds_stream
    current = ds.current_stream()
    assert list(ds.as_stream_list(streams, [ds_device] * 2)) == [current, ds_stream]
    assert list(ds.as_stream_list(None, [ds_device])) == [current]


@pytest.mark.parametrize("entry", ["junk", 0, 1.5, []])
def test_a_bad_entry_is_named_by_position(ds_stream, entry):
    with pytest.raises(TypeError, match=r"streams\[1\]"):
        ds.as_stream_list([ds_stream, entry, ds_stream])


def test_a_stream_list_must_be_a_sequence_that_fits_the_devices(ds_stream, ds_device):
    for wrong in ("", "junk", ds_stream, None, {ds_stream}):
        with pytest.raises(TypeError, match="sequence"):
            ds.as_stream_list(wrong)
    with pytest.raises(ValueError, match="1 streams for 2 devices"):
        ds.as_stream_list([ds_stream], [ds_device] * 2)
    with pytest.raises(ValueError, match=r"devices\[1\]"):
        ds.as_stream_list([None, None], [ds_device, 99])


def test_a_stream_on_the_wrong_device_is_named(vendor, ds_stream):
    with pytest.raises(ValueError, match=r"streams\[0\] is on .*, but devices\[0\] is cpu"):
        ds.as_stream_list([ds_stream], ["cpu"])


def test_map_forks_one_call_per_stream(ds_stream, full):
    streams = ds.as_stream_list([ds_stream, None, ds.Stream()])
    call = late(lambda x, factor: (ds.current_stream(), x * factor))
    results = streams.map(call, [full(1), full(2), full(3)], iter([10, 20, 30]))
    assert [stream for stream, _ in results] == [ds_stream, ds.default_stream(), streams[2]]
    assert [values(tensor) for _, tensor in results] == [[10], [40], [90]]
    with pytest.raises(ValueError, match=r"iterables\[0\] has 1 items"):
        streams.map(pytest.fail, ["not called"])


def test_map_joins_the_earlier_calls_when_one_raises(ds_stream, full):
    x = full(1)
    with pytest.raises(AttributeError):
        ds.as_stream_list([ds_stream, None]).map(lambda x: late(x.add_)(1), [x, None])
    assert values(x) == [2]


def test_an_input_that_autograd_saved_outlives_the_backward_pass(ds_stream, full):
    def gradient():
        other, weight = full(1).requires_grad_(), full(1).requires_grad_()
        early = other * full(7)  # Its backward runs last, and allocates on this stream.
        late = ds.fork(ds_stream, torch.mul, weight, full(3)).join()
        late.register_hook(lambda _: ds.testing.stall(ds_stream, 0.05))
        (early + late).sum().backward()
        return weight.grad.tolist()

    assert gradient() == gradient() == [3] * 1024


@pytest.mark.parametrize("view", [torch.conj, lambda x: x.conj().imag], ids=["conj", "neg"])
def test_a_lazy_view_guards_the_memory_behind_it(vendor, ds_stream, ds_device, view):
    x = torch.ones(SIZE, dtype=torch.complex64).to(ds_device)
    address = x.data_ptr()
    stall(ds_stream, 0.2)
    ds.record_stream(view(x), ds_stream)
    del x
    assert torch.empty(SIZE, dtype=torch.complex64, device=ds_device).data_ptr() != address


def test_fork_works_under_function_transforms(ds_stream, full):
    def doubled(x):
        return ds.fork(ds_stream, lambda x: x * 2, x).join()

    assert values(torch.vmap(doubled)(full(1))) == [2]
    if ds_stream.device.type == "cpu":  # Elsewhere torch's engine refuses `grad` across streams.
        assert values(torch.func.grad(lambda x: doubled(x).sum())(full(1))) == [2]


def test_a_coroutine_function_is_refused(ds_stream):
    with pytest.raises(TypeError, match="coroutine"):
        ds.fork(ds_stream, asyncio.sleep, 0)


def test_a_stream_list_waits_for_every_stream_within_one_timeout(ds_stream):
    streams = ds.as_stream_list([ds.Stream(), None, ds_stream])
    stall(ds_stream, 0.3)
    with pytest.raises(TimeoutError):
        streams.synchronize(timeout=0.05)
    streams.synchronize()
    assert ds_stream.query()
