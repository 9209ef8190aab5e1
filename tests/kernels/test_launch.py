"""A launch computes the right values, and refuses bad arguments before anything runs."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SCALARS = {
    "flag": True,
    "i8": -128,
    "i16": -32768,
    "half": -1.5,
    "i64": -(2**52) - 1,
    "u8": 255,
    "brain": 3.25,
    "u16": 65535,
    "double": 0.1,
    "u32": 2**32 - 1,
    "single": 0.375,
    "i32": -(2**31),
    "u64": 2**63 + 2**20,
}


def launch_scalars(kernel, out, **changes):
    values = list({**SCALARS, **changes}.values())
    return kernel[1](*values[:2], out, *values[2:])


@pytest.fixture
def x(ds_device):
    return torch.arange(1000.0, device=ds_device)


@pytest.fixture
def out(ds_device):
    return torch.zeros(1000, device=ds_device)


def test_scalars_between_pointers_reach_the_kernel(load, x, out):
    kernel = load("affine")
    for scale in (2.5, 3, np.float32(0.5)):
        result = kernel[4](x, scale, x, -7, out, 5 << 32, np.int64(1000))
        assert len(result) == 1
        assert result[0] is out
        assert torch.equal(out, x * float(scale) - 7 + 5 + x)


def test_none_takes_the_branch_for_an_absent_tensor(load, x, out):
    kernel = load("affine")
    for y, expected in ((None, x * 2), (x, x * 3), (None, x * 2)):
        kernel[4](x, 2.0, y, 0, out, 0, 1000)
        assert torch.equal(out, expected)


def test_every_scalar_type_is_packed_by_the_signature(load, ds_device):
    out = torch.zeros(13, dtype=torch.float64, device=ds_device)
    kernel = load("scalars")
    for changes in ({}, {"flag": False, "brain": -0.5, "i8": 127}):
        launch_scalars(kernel, out, **changes)
        assert out.tolist() == [float(value) for value in {**SCALARS, **changes}.values()]


def test_any_alignment_and_length_gives_the_same_values(load, ds_device):
    kernel = load("affine")
    source = torch.arange(700.0, device=ds_device)
    offsets = st.sampled_from([0, 0, 1, 2, 4])

    @settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=HealthCheck)
    @given(offsets, offsets, st.sampled_from([1, 16, 33, 256, 511, 512]), st.sampled_from([0, 1]))
    def check(read_at, write_at, n, shift):
        x, room = source[read_at : read_at + n], torch.full_like(source, -1)
        expected = room.clone()
        expected[write_at : write_at + n] = x * 3 + shift
        kernel[math.ceil(n / 256)](x, 2.0, x, shift, room[write_at:], 0, n)
        assert torch.equal(room, expected)

    check()


def test_outputs_return_in_their_declared_order_with_new_versions(load, x):
    kernel = load("split")
    low, high = torch.empty_like(x), torch.empty_like(x)
    for launches in (1, 2, 3):
        first, second = kernel[4](low, x, high, 1000)
        assert first is high
        assert second is low
        assert (low._version, x._version, high._version) == (launches, 0, launches)
    assert torch.equal(high - low, torch.full_like(x, 2))


def test_autograd_notices_that_a_saved_tensor_was_overwritten(load, x, out):
    loss = (torch.ones_like(x, requires_grad=True) * out).sum()
    load("affine")[4](x, 1.0, None, 0, out, 0, 1000)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_parameters_are_accepted(load, x):
    kernel, weight = load("affine"), torch.nn.Parameter(x)
    with torch.inference_mode():
        out = torch.empty_like(x)
        for _ in range(2):
            kernel[4](weight, 2.0, weight, 0, out, 0, 1000)
    assert torch.equal(out, x * 3)


@pytest.mark.parametrize(
    ("grid", "shape"),
    [
        (3, (1, 1, 3)),
        ((3,), (1, 1, 3)),
        ([3, 2], (1, 2, 3)),
        ((np.int64(3), 2, 4), (4, 2, 3)),
        (torch.Size([3, 2]), (1, 2, 3)),
    ],
)
def test_a_grid_has_one_to_three_sizes(load, ds_device, grid, shape):
    out = torch.full(shape, -1, dtype=torch.int32, device=ds_device)
    load("programs")[grid](out)
    assert out.tolist() == np.fromfunction(lambda z, y, x: 100 * z + 10 * y + x, shape).tolist()


def test_a_grid_function_sees_arguments_and_constants(load, x, out):
    kernel = load("affine")
    launch = kernel[lambda meta: (math.ceil(meta["n"] / meta["BLOCK"]),)]
    for scale in (2.0, 3.0):
        assert torch.equal(launch(x, scale, None, 0, out, 0, 1000)[0], x * scale)


def test_the_stored_grid_is_the_default(load, ds_device):
    out = torch.zeros(3, dtype=torch.int32, device=ds_device)
    kernel = load("programs", grid=(2,))
    assert kernel(out)[0].tolist() == [0, 1, 0]
    assert kernel[3](out)[0].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="no stored grid"):
        load("programs")(out)


def test_many_different_grids_stay_right(load, ds_device):
    kernel = load("programs")
    out = torch.zeros(1500, dtype=torch.int32, device=ds_device)
    for size in range(1, 1400):
        kernel[size](out)
    assert out.tolist() == list(range(1399)) + [0] * 101


@pytest.mark.parametrize("grid", [0, (0,), (4, 0), (4, 1, 0)])
def test_an_empty_grid_does_nothing_but_check(load, x, out, grid):
    kernel = load("affine")
    assert kernel[grid](x, 1.0, x, 0, out, 0, 1000)[0] is out
    assert not out.any()
    assert out._version == 0
    with pytest.raises(TypeError):
        kernel[grid](x)


def test_empty_tensors_are_accepted(load, x):
    empty = x.new_empty(0)
    assert load("affine")[1](empty, 1.0, empty, 0, empty, 0, 0)[0] is empty


@pytest.mark.parametrize(
    ("grid", "error"),
    [
        (-1, ValueError),
        ((4, -1), ValueError),
        ((0, -1), ValueError),
        (2**32, ValueError),
        ((1, 1, 2**32), ValueError),
        ((), ValueError),
        ((1, 1, 1, 1), ValueError),
        (4.0, TypeError),
        ((4.0,), TypeError),
        ("4", TypeError),
        (None, TypeError),
    ],
)
def test_a_bad_grid_is_refused(load, x, out, grid, error):
    kernel = load("affine")
    for good in (4, (4,)):
        kernel[good](x, 0.0, None, 0, out, 0, 1000)
    with pytest.raises(error, match="grid"):
        kernel[grid](x, 1.0, None, 0, out, 0, 1000)
    assert not out.any()


@pytest.mark.parametrize(
    ("index", "spoil", "error", "message"),
    [
        (0, lambda x: x.half(), TypeError, "x: .fp32 takes torch.float32, not torch.float16"),
        (0, lambda x: x.view(torch.int32), TypeError, "not torch.int32"),
        (0, lambda x: x.data_ptr(), TypeError, "x: .fp32 takes a tensor or None, not int"),
        (0, lambda x: x.cpu().numpy(), TypeError, "not ndarray"),
        (0, lambda x: x.to("meta"), ValueError, "x is on meta"),
        (0, lambda x: x.cpu().to_sparse().to(x.device), TypeError, "sparse"),
        (0, lambda x: torch.complex(x, x).conj().imag, ValueError, "resolve_neg"),
        (1, lambda x: x[0], TypeError, "scale: fp32 takes a number, not Tensor"),
        (1, lambda x: None, TypeError, "not NoneType"),
        (1, lambda x: 1e39, ValueError, "scale: fp32 takes magnitudes up to"),
        (3, lambda x: 1.0, TypeError, "shift: i32 takes an integer, not float"),
        (3, lambda x: x[0].int(), TypeError, "not Tensor"),
        (3, lambda x: 2**31, ValueError, "takes -2147483648 to 2147483647, not 2147483648"),
        (5, lambda x: -(2**63) - 1, ValueError, "wide: i64 takes"),
    ],
)
def test_a_bad_argument_is_refused(load, x, out, index, spoil, error, message):
    launch, args = load("affine")[4], [x, 0.0, torch.zeros_like(x), 0, out, 0, 1000]
    launch(*args)
    args[1] = 1.0
    args[index] = spoil(x)
    with pytest.raises(error, match=message):
        launch(*args)
    assert not out.any()
    assert out._version == 1


@pytest.mark.parametrize(
    "change",
    [{"flag": 2}, {"i8": 128}, {"u8": -1}, {"u64": 2**64}, {"half": 7e4}, {"brain": 1e39}],
    ids=str,
)
def test_a_scalar_out_of_range_is_refused(load, ds_device, change):
    kernel, out = load("scalars"), torch.zeros(13, dtype=torch.float64, device=ds_device)
    launch_scalars(kernel, out)
    with pytest.raises(ValueError, match=f"{next(iter(change))}: .* takes"):
        launch_scalars(kernel, out, **change)


@pytest.mark.parametrize("count", [0, 3, 5])
def test_the_wrong_count_is_refused_with_the_signature(load, x, count):
    with pytest.raises(TypeError, match=rf"4 arguments \(low: \*fp32, .*n: i32\), not {count}"):
        load("split")[1](*[x] * count)


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_whose_storage_was_freed_is_refused(load, x, out, start):
    launch, view = load("affine")[1], x[start:]
    launch(view, 1.0, view, 0, out, 0, 16)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        launch(view, 1.0, view, 0, out, 0, 16)


@pytest.mark.usefixtures("vendor")
def test_a_host_tensor_is_refused_on_an_accelerator(load, x, out):
    with pytest.raises(ValueError, match="y is on cpu"):
        load("affine")[4](x, 1.0, x.cpu().pin_memory(), 0, out, 0, 1000)


def test_a_kernel_describes_itself_and_survives_a_deep_copy(load, ds_device):
    kernel = copy.deepcopy(load("split", grid=(4,)))
    assert (kernel.name, kernel.grid, kernel.outputs) == ("split", (4, 1, 1), ("high", "low"))
    assert kernel.signature == {"low": "*fp32", "x": "*fp32", "high": "*fp32", "n": "i32"}
    assert kernel.device.type == ds_device.type
    assert "split(low: *fp32, x: *fp32, high: *fp32, n: i32)" in repr(kernel)


def test_a_compiled_function_gives_eagers_results(load, x):
    kernel = load("affine", grid=(4,))

    def model(x):
        out = torch.zeros_like(x)
        before = out + 1
        kernel[4](x + 1, 2.0, x, 0, out, 0, 1000)
        return kernel(out * before, 3.0, None, 1, torch.empty_like(x), 0, 1000)[0] + out

    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        assert torch.equal(compiled(x), model(x))
