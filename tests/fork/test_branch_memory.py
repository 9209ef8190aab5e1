"""A branch keeps what its function touches, however that was reached, and nothing else."""

import functools
import types
import weakref

import numpy as np
import pytest
import torch
from hazards import SIZE, late, scribble, values
from subclasses import Tagged, Wrapper

import devstreams as ds
from devstreams.testing import stall


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def doubled(self):
        return self.tensor * 2


class Slotted:
    __slots__ = ("tensor", "unset")

    def __init__(self, tensor):
        self.tensor = tensor


class Layer(torch.nn.Module):
    def forward(self):
        return self.tensor * 2


def as_a_modules_attribute(holder):
    layer = Layer()
    layer.tensor, holder.tensor = holder.tensor, None
    holder.drop = lambda: delattr(layer, "tensor")
    return layer


def as_a_gradient(holder):
    leaf = torch.empty_like(holder.tensor)
    leaf.grad, holder.tensor = holder.tensor, None
    holder.drop = lambda: setattr(leaf, "grad", None)
    return lambda: leaf.grad * 2


def in_a_wrapper(holder):
    holder.tensor = Wrapper(holder.tensor)
    return lambda: (holder.tensor * 2).inner


def in_a_subclass(holder):
    holder.tensor = holder.tensor.as_subclass(Tagged)
    return lambda: (holder.tensor * 2).as_subclass(torch.Tensor)


WAYS = {
    "closure": lambda holder: lambda: holder.tensor * 2,
    "bound method": lambda holder: holder.doubled,
    "partial": lambda holder: functools.partial(Holder.doubled, holder),
    "view": lambda holder: lambda: holder.tensor[:].view(-1) * 2,
    "keyword": lambda holder: lambda: torch.mul(input=holder.tensor, other=2),
    "list": lambda holder: lambda: torch.cat([holder.tensor]) * 2,
    "operator": lambda holder: lambda: torch.ops.aten.mul.Scalar(holder.tensor, 2),
    "module": as_a_modules_attribute,
    "gradient": as_a_gradient,
    "wrapper": in_a_wrapper,
    "subclass": in_a_subclass,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_tensor_survives_being_dropped_however_it_was_reached(ds_stream, ds_device, full, way):
    holder = Holder(full(3, SIZE))
    holder.drop = lambda: delattr(holder, "tensor")
    branch = ds.fork(ds_stream, late(way(holder)))
    holder.drop()
    scribble(ds_device)
    assert values(branch.join()) == [6]


def test_a_tensor_that_the_function_itself_replaces_survives(ds_stream, ds_device, full):
    cache = Holder(full(3, SIZE))

    def step():
        cache.tensor = cache.tensor * 2

    branch = ds.fork(ds_stream, late(step))
    scribble(ds_device)
    branch.join()
    assert values(cache.tensor) == [6]


def test_what_the_function_left_in_an_object_is_safe_to_drop(ds_stream, ds_device, full):
    cache, x = Holder(None), full(3, SIZE)
    ds.fork(ds_stream, lambda: setattr(cache, "tensor", x * 2)).join()
    stall(ds.current_stream(), 0.1)
    kept = cache.tensor * 1
    cache.tensor = None
    with ds_stream:
        scribble(ds_device)
    assert values(kept) == [6]


@pytest.mark.parametrize("returned", [False, True], ids=["hidden", "also returned"])
def test_a_table_that_one_branch_caches_is_ready_for_the_next(ds_stream, full, returned):
    one = full(1)
    table = functools.cache(lambda: one * 5)
    streams = ds.as_stream_list([ds_stream, ds.Stream()])
    first = table if returned else lambda: table() * 1
    results = streams.map(lambda use: use(), [late(first), lambda: (table() * 3).cpu()])
    assert [values(result) for result in results] == [[5], [15]]


def test_the_functions_temporaries_are_freed_as_it_runs(ds_stream, full):
    def chain(x):
        storages = []
        for _ in range(10):
            x = x * 1
            storages.append(weakref.ref(x.untyped_storage()))
        return sum(storage() is not None for storage in storages)

    assert ds.fork(ds_stream, chain, full(1)).join() == 1


@pytest.mark.parametrize("passed", [True, False], ids=["argument", "closure"])
def test_an_input_survives_freeing_its_storage(ds_stream, ds_device, full, passed):
    x = full(3, SIZE)
    branch = ds.fork(ds_stream, late(lambda *given: x * 2), *[x] * passed)
    x.untyped_storage().resize_(0)
    scribble(ds_device)
    assert values(branch.join()) == [6]
    assert x.untyped_storage().nbytes() == 0


def test_the_function_may_free_its_own_input(ds_stream, ds_device, full):
    def consume(x):
        result = x * 2
        x.untyped_storage().resize_(0)
        return result

    branch = ds.fork(ds_stream, late(consume), full(3, SIZE))
    scribble(ds_device)
    assert values(branch.join()) == [6]


@pytest.mark.parametrize("kind", [Holder, Slotted, lambda x: types.SimpleNamespace(tensor=x)])
def test_record_stream_looks_into_plain_objects(ds_stream, ds_device, full, kind):
    holder = kind(full(3, SIZE))
    with ds_stream:
        result = late(torch.mul)(holder.tensor, 2)
    ds.record_stream({"a": holder}, ds_stream)
    del holder.tensor
    scribble(ds_device)
    ds_stream.synchronize()
    assert values(result) == [6]


def test_a_generator_function_is_refused_before_it_runs(ds_stream):
    def steps():
        yield pytest.fail("not called")

    for stream in (ds_stream, None):
        with pytest.raises(TypeError, match="generator"):
            ds.fork(stream, steps)


@pytest.mark.parametrize("reader", ["operator", "copy", "data"])
def test_a_table_that_a_branch_caches_is_ready_for_the_caller(ds_stream, full, reader):
    one, host, holder = full(1), ds.empty_pinned(1024), full(0)
    table = functools.cache(lambda: one * 5)
    fn = (lambda: setattr(holder, "data", one * 5)) if reader == "data" else lambda: table() * 2
    branch = ds.fork(ds_stream, late(fn))
    if reader == "copy":
        method = next(each for each in ds.plan_copy(host, one).alternatives if each != "kernel")
        ds.copy(host, table(), stream=ds.Stream(), method=method).synchronize()
    assert values(host if reader == "copy" else holder if reader == "data" else table() * 1) == [5]
    branch.join()
    assert type(table()) is type(holder) is torch.Tensor


def test_what_a_branch_leaves_behind_costs_no_overlap_until_it_is_used(vendor, ds_stream, full):
    cache, x = Holder(None), full(1)
    branch = ds.fork(ds_stream, late(lambda: setattr(cache, "tensor", x * 2), 0.3))
    assert (cache.tensor.shape, cache.tensor.size(dim=0), values(x)) == ((1024,), 1024, [1])
    assert not ds_stream.query()
    branch.join()
    assert type(cache.tensor) is torch.Tensor


@pytest.mark.parametrize("how", ["dropped", "freed", "made on a third stream"])
def test_a_result_is_not_reused_while_the_caller_reads_it(ds_stream, ds_device, full, how):
    x, maker = full(3, SIZE), ds.Stream() if "third" in how else ds_stream

    def fn():
        with maker:
            y = x * 2
        ds_stream.wait_stream(maker)
        return y

    result = ds.fork(ds_stream, fn).join()
    maker.synchronize()
    kept = late(torch.mul)(result, 1)
    if how == "freed":
        result.untyped_storage().resize_(0)
    else:
        del result
    with maker:
        scribble(ds_device)
    assert values(kept) == [6]


def test_temporaries_that_were_made_out_of_sight_do_not_pile_up(ds_stream):
    def loop():
        storages = []
        for _ in range(100):
            batch = torch.from_numpy(np.ones(4))
            storages.append(weakref.ref(batch.untyped_storage()))
            ds_stream.synchronize()
        return sum(storage() is not None for storage in storages)

    assert ds.fork(ds_stream, loop).join() <= 12


def test_many_inputs_survive_being_dropped_by_the_function(ds_stream, ds_device, full):
    box = [full(1, SIZE) for _ in range(20)]
    branch = ds.fork(ds_stream, late(lambda: sum(box.pop() for _ in range(20))))
    strangers = [scribble(ds_device) for _ in range(5)]
    assert values(branch.join()) == [20]
    assert values(strangers[0][0]) == [-1]


def test_a_capture_does_not_reuse_what_another_of_its_streams_reads(capture, ds_stream, full):
    x, target = full(1, SIZE), full(0, SIZE)
    with capture():
        source = x * 1
        address = source.data_ptr()
        done = ds.copy(target, source, stream=ds_stream)
        del source
        reused = [(x * 1).data_ptr() == address]
        done.wait()
        result = ds.fork(ds_stream, torch.mul, x, 2).join()
        address = result.data_ptr()
        target.copy_(result)
        del result
        with ds_stream:
            reused.append(torch.empty_like(x).data_ptr() == address)
    assert reused == [False, False]


def test_record_stream_works_under_functionalize(ds_stream, ds_device, full):
    box = [full(3, SIZE)]
    with ds_stream:
        result = late(torch.mul)(box[0], 2)
    torch.func.functionalize(lambda: ds.record_stream(box.pop(), ds_stream))()
    scribble(ds_device)
    ds_stream.synchronize()
    assert values(result) == [6]


def test_a_function_may_return_a_generator(ds_stream):
    assert len([*ds.fork(ds_stream, lambda: torch.nn.Linear(1, 1).parameters()).join()]) == 2
