"""A branch keeps what its function touches, however that was reached, and nothing else."""

import functools
import types
import weakref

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


def test_a_table_that_one_branch_caches_is_ready_for_the_next(ds_stream, full):
    one = full(1)
    table = functools.cache(lambda: one * 5)
    streams = ds.as_stream_list([ds_stream, ds.Stream()])
    results = streams.map(lambda use: use(), [late(lambda: table() * 2), lambda: table() * 3])
    assert [values(result) for result in results] == [[10], [15]]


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

    with pytest.raises(TypeError, match="generator"):
        ds.fork(ds_stream, steps)
