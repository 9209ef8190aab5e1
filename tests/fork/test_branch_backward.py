"""What hooks do in a backward pass is ordered against a branch's nodes, as if there were none."""

import pytest
import torch
from hazards import SIZE, late, scribble, values
from subclasses import Wrapper
from torch.autograd.graph import saved_tensors_hooks

import devstreams as ds
from devstreams.testing import stall

pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")


@pytest.fixture
def leaf(full):
    """`leaf(value)` requires grad. The kernels that these tests use have been loaded."""
    x = full(1, SIZE).requires_grad_()
    (x * x * 2 + x).sum().backward()
    scribble(x.device)
    return lambda value: full(value, SIZE).requires_grad_()


def slow_backward(y, stream):
    y.register_hook(lambda _: stall(stream, 0.1))
    return y


def test_a_later_hook_may_overwrite_what_the_branch_read(ds_stream, full, leaf):
    x, slot = leaf(1), full(3, SIZE)
    h = x * 1
    later = leaf(1) * 1  # Its node runs right after the branch's.
    y = slow_backward(ds.fork(ds_stream, torch.mul, h, slot).join(), ds_stream)
    later.register_hook(lambda _: slot.data.fill_(-1) * 0)
    (later + y).sum().backward()
    assert values(x.grad) == [3]


def test_a_later_hook_may_read_a_gradient_that_the_branch_accumulated(ds_stream, leaf):
    weight, seen = leaf(1), []
    weight.grad = weight.detach() * 5
    later = leaf(1) * 1
    y = ds.fork(ds_stream, torch.mul, weight, 2).join()
    slow_backward(weight, ds_stream)
    later.register_hook(lambda _: seen.append(weight.grad * 1))
    (later + y).sum().backward()
    assert values(seen[0]) == [7]


def test_an_earlier_hook_may_give_a_weight_its_memory_back(ds_stream, full, leaf):
    x, weight, main = leaf(1), full(3, SIZE), ds.current_stream()

    def gather(gradient):
        weight.untyped_storage().resize_(4 * SIZE)
        stall(main, 0.1)
        weight.data.fill_(4)

    y = ds.fork(ds_stream, torch.mul, x, weight).join()
    earlier = leaf(1) * 1
    earlier.register_hook(gather)
    weight.untyped_storage().resize_(0)
    (earlier + y).sum().backward()
    assert values(x.grad) == [4]


def test_an_unpacking_hook_may_use_one_buffer(ds_stream, full, leaf):
    x, buffer = leaf(1), full(0, SIZE)
    with saved_tensors_hooks(lambda saved: saved, buffer.copy_):
        y = ds.fork(ds_stream, lambda: Product.apply(Product.apply(x, 3), 5)).join()
    y.sum().backward()
    assert values(x.grad) == [15]


class Product(torch.autograd.Function):
    """Its backward reads what it saved only after a stall."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(torch.full_like(x, factor))
        ctx.stream = ds.current_stream()
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        (factor,) = ctx.saved_tensors
        stall(ctx.stream, 0.1)
        return gradient * factor, None


def test_an_unpacking_hook_may_allocate_on_its_own_stream(ds_stream, ds_device, leaf):
    x, uploads = leaf(1), ds.Stream()

    def unpack(value):
        with uploads:
            saved = torch.full((SIZE,), value, device=ds_device)
        ds.current_stream().wait_stream(uploads)
        ds.record_stream(saved, ds.current_stream())
        return saved

    def overwrite(gradient):
        ds.default_stream().synchronize()
        with uploads:
            scribble(ds_device)

    def fn():
        h = x * 1
        h.register_hook(overwrite)
        return Product.apply(h, 3)

    with saved_tensors_hooks(lambda saved: 3.0, unpack):
        y = ds.fork(ds_stream, fn).join()
    y.sum().backward()
    assert values(x.grad) == [3]


def test_a_third_streams_input_outlives_the_node_that_saved_it(ds_stream, ds_device, full, leaf):
    x, third = leaf(1), ds.Stream()
    with third:
        box = [full(3, SIZE)]

    def overwrite(gradient):
        ds.default_stream().synchronize()
        with third:
            scribble(ds_device)

    def fn():
        h = x * 1
        h.register_hook(overwrite)
        return slow_backward(h * box.pop(), ds_stream)

    ds.fork(ds_stream, fn).join().sum().backward()
    assert values(x.grad) == [3]


@pytest.mark.parametrize("where", ["after the branch", "inside it"])
def test_a_gradient_is_safe_to_drop_on_the_callers_stream(ds_stream, ds_device, full, leaf, where):
    weight, x = leaf(1), full(3, SIZE)
    if where == "inside it":
        ds.fork(ds_stream, lambda: (weight * x).sum().backward()).join()
    else:
        ds.fork(ds_stream, torch.mul, weight, x).join().sum().backward()
    kept = late(torch.mul)(weight.grad, 1)
    weight.grad = None
    with ds_stream:
        scribble(ds_device)
    assert values(kept) == [3]


def test_a_gradient_that_a_branch_adds_to_may_be_dropped(ds_stream, ds_device, full, leaf):
    weight = leaf(1)
    weight.grad = full(1, SIZE)
    branch = ds.fork(ds_stream, late(lambda: (weight * 2).sum().backward()))
    weight.grad = None
    strangers = scribble(ds_device)
    branch.join()
    assert values(torch.cat(strangers)) == [-1]


@pytest.mark.parametrize("slow", ["before", "after"])
def test_a_branch_that_meets_a_differentiated_wrapper_stays_in_order(ds_stream, full, slow):
    weight, x = Wrapper(full(2)).requires_grad_(), full(3)

    def fn():
        h = (late(torch.mul) if slow == "before" else torch.mul)(x, 5)
        y = weight * h
        return (late(torch.mul) if slow == "after" else torch.mul)(y, 7)

    branch = ds.fork(ds_stream, fn)
    with ds.Stream():
        assert values(branch.join().inner) == [210]
