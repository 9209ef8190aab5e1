import pytest
import torch
from hazards import SIZE, late, scribble, values

import devstreams as ds
from devstreams import boxed

UNARY = "(Tensor x) -> Tensor"


def check_that_it_follows_the_current_stream(duplicate, stream, full):
    x, one = full(1), full(1)
    duplicate(x)
    ds.current_stream().synchronize()
    with stream:
        ds.testing.stall(stream, 0.1)
        x.add_(one)
        # On any other stream the copy would overtake the sum.
        y = duplicate(x)
    stream.synchronize()
    assert y.cpu().unique().tolist() == [2]


def test_a_c_kernel_runs_on_the_current_stream(c_kernels, new_name, ds_stream, full):
    duplicate = boxed.register(new_name(), UNARY, c_kernels.duplicate)
    check_that_it_follows_the_current_stream(duplicate, ds_stream, full)


@pytest.mark.ds_backends("cuda")
def test_a_c_kernel_gives_the_driver_the_current_stream(c_kernels, new_name, ds_stream, full):
    duplicate = boxed.register(new_name(), UNARY, c_kernels.duplicate_with_driver, "cuda")
    check_that_it_follows_the_current_stream(duplicate, ds_stream, full)


def test_a_call_runs_on_the_current_stream(ds_stream, full):
    check_that_it_follows_the_current_stream(
        lambda x: boxed.call("aten::clone", x), ds_stream, full
    )


def test_a_c_kernel_can_be_captured(c_kernels, new_name, capture, full):
    duplicate = boxed.register(new_name(), UNARY, c_kernels.duplicate)
    x = full(1)
    with capture() as graph:
        y = duplicate(x)
    x.fill_(5)
    graph.replay()
    assert y.cpu().unique().tolist() == [5]


def test_each_backend_has_its_own_kernel(c_kernels, new_name, vendor, full):
    name = new_name()
    boxed.register(name, UNARY, c_kernels.echo, "cpu")
    operator = boxed.register(name, UNARY, c_kernels.duplicate)
    host, x = torch.ones(2), full(3)
    assert operator(host) is host
    assert operator(x).data_ptr() != x.data_ptr()


def test_a_device_crosses_the_stack(c_kernels, new_name, ds_device):
    name = new_name()
    boxed.register(name, "(Device d) -> Device", c_kernels.echo)
    assert boxed.call(name, ds_device) == ds_device
    assert boxed.call("aten::zeros", [2], device=ds_device).device == ds_device


def test_an_unknown_backend_defines_nothing(c_kernels, new_name):
    name = new_name()
    with pytest.raises(ValueError, match="'tpu' is not a backend"):
        boxed.register(name, UNARY, c_kernels.echo, "tpu")
    with pytest.raises(ValueError, match="has no operator"):
        boxed.call(name, torch.ones(1))


def test_the_race_checker_sees_a_c_kernels_write(c_kernels, new_name):
    name = new_name()
    boxed.register(name, "(Tensor(a!) x, float factor) -> ()", c_kernels.scale_in_place, "cpu")

    def write_while_a_copy_reads():
        x = torch.ones(4)
        with ds.check_races():
            ds.copy(torch.empty(4), x, stream=ds.Stream("cpu"))
            boxed.call(name, x, 2.0)

    with pytest.raises(ds.RaceError):
        write_while_a_copy_reads()


def test_a_branch_keeps_what_a_call_reaches(ds_stream, ds_device, full):
    box = [full(3, SIZE)]
    branch = ds.fork(ds_stream, late(lambda: boxed.call("aten::clone", box.pop())))
    scribble(ds_device)
    assert values(branch.join()) == [3]
