"""`copy` gives what `copy_` gives, by every method, and touches no other byte."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import devstreams as ds

QUICK = settings(
    max_examples=60, derandomize=True, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32]


@st.composite
def strides_for(draw, shape, broadcast):
    """Any order of the axes, with any gaps between their steps."""
    order = list(range(len(shape)))
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    strides, reach = [0] * len(shape), 1
    for axis in reversed(order):
        if broadcast and draw(st.integers(0, 7)) == 0:
            strides[axis] = draw(st.integers(0, 2))
            continue
        strides[axis] = reach + draw(st.sampled_from([0, 0, 0, 1, 3, 16]))
        reach = strides[axis] * max(1, shape[axis])
    return strides


@st.composite
def views(draw):
    lengths = st.sampled_from([1, 2, 2, 3, 3, 4, 5, 16, 33])
    shape = draw(st.lists(lengths, max_size=7).filter(lambda shape: math.prod(shape) <= 1500))
    if shape and draw(st.integers(0, 19)) == 7:
        shape[0] = 0
    offsets = st.sampled_from([16, 16, 32, 17, 18, 20, 24])
    sides = [(shape, draw(strides_for(shape, side)), draw(offsets)) for side in (False, True)]
    return draw(st.sampled_from(DTYPES)), *sides


def elements(shape, strides, offset):
    return offset + sum(n * stride for n, stride in zip(shape, strides, strict=True)) + 16


@QUICK
@given(case=views())
def test_random_views_match_torch_by_every_method(put, places, each_method, case):
    dtype, to, source = case
    before = put.noise(elements(*to) * dtype.itemsize, seed=1)
    values = put.noise(elements(*source) * dtype.itemsize, seed=2)
    expected = before.clone()
    expected.view(dtype).as_strided(*to).copy_(values.view(dtype).as_strided(*source))
    memory = put(places[0], before)
    dst = memory.view(dtype).as_strided(*to)
    src = put(places[1], values).view(dtype).as_strided(*source)
    for method, queue in each_method(dst, src):
        memory.copy_(before)
        queue().synchronize()
        assert torch.equal(memory.cpu(), expected), method


@pytest.mark.parametrize(
    ("shape", "pick"),
    [
        ((5 << 20,), lambda t: t[3:]),
        ((3, 700, 4112), lambda t: t[:, 1:, 16:]),
        ((2, 3 << 20), lambda t: t[:, ::2]),
        ((1500, 4001), lambda t: t[:, 5:].t()),
        ((2, 5_000_100), lambda t: t[:, 3:]),
        ((5_300_000, 2), lambda t: t[:, 1]),
    ],
    ids=["flat", "rows", "every other byte", "transposed", "too wide for one call", "too tall"],
)
def test_copies_of_many_pieces_match_torch(put, places, each_method, shape, pick):
    values, memory = put.noise(*shape), put(places[0], torch.zeros(shape, dtype=torch.uint8))
    expected = torch.zeros_like(values)
    pick(expected).copy_(pick(values))
    dst = pick(memory)
    for method, queue in each_method(dst, pick(put(places[1], values))):
        if method in ("contiguous", "batched") and 1 not in dst.stride():
            continue  # A call for each byte.
        memory.copy_(torch.zeros_like(values))
        queue().synchronize()
        assert torch.equal(memory.cpu(), expected), method


@pytest.mark.parametrize("shape", [(), (1,), (6,), (4, 1), (3, 1, 6)])
def test_the_source_is_broadcast(put, places, each_method, shape):
    values = torch.arange(1, math.prod(shape) + 1, dtype=torch.int32).view(shape)
    dst = put(places[0], torch.zeros(3, 4, 6, dtype=torch.int32))
    for method, queue in each_method(dst, put(places[1], values)):
        dst.copy_(torch.zeros(3, 4, 6, dtype=torch.int32))
        queue().synchronize()
        assert torch.equal(dst.cpu(), values.expand(3, 4, 6)), method


@pytest.mark.parametrize(
    ("to", "source"),
    [(torch.float16, torch.float32), (torch.float32, torch.uint8), (torch.int32, torch.int64)],
)
def test_dtypes_are_converted(put, places, each_method, to, source):
    values = put.noise(40, 30).to(source)
    memory = put(places[0], torch.zeros(40, 32, dtype=to))
    expected = torch.zeros(40, 32, dtype=to)
    expected[:, 2:17] = values[:, ::2]
    for method, queue in each_method(memory[:, 2:17], put(places[1], values)[:, ::2]):
        memory.copy_(torch.zeros_like(expected))
        queue().synchronize()
        assert torch.equal(memory.cpu(), expected), method


@pytest.mark.parametrize(
    ("to", "source"),
    [
        (lambda t: t, torch.conj),
        (torch.conj, lambda t: t),
        (torch.conj, torch.conj),
        (lambda t: t.real, lambda t: t.conj().imag),
        (lambda t: t.conj().imag, lambda t: t.real),
    ],
    ids=["conjugate src", "conjugate dst", "both conjugate", "negative src", "negative dst"],
)
def test_lazy_conjugates_and_negations_are_resolved(put, places, each_method, to, source):
    values = torch.view_as_complex(put.noise(5, 7, 2).float())
    expected, memory = torch.zeros_like(values), put(places[0], values)
    to(expected).copy_(source(values))
    for method, queue in each_method(to(memory), source(put(places[1], values))):
        memory.zero_()
        queue().synchronize()
        assert torch.equal(memory.cpu(), expected), method


def test_gradients_flow_back_to_the_source(put, places, ds_stream):
    leaf = put(places[1], torch.arange(4.0)).requires_grad_()
    dst = put(places[0], torch.zeros(3, 4))
    ds.copy(dst, leaf, stream=ds_stream).synchronize()
    (dst * dst).sum().backward()
    assert leaf.grad.tolist() == [0, 6, 12, 18]


def test_a_parameter_is_written_only_without_grad(put, ds_stream):
    weight = torch.nn.Parameter(put("device", torch.zeros(4)))
    with pytest.raises(RuntimeError, match="leaf"):
        ds.copy(weight, put("pinned", torch.ones(4)), stream=ds_stream)
    with torch.no_grad():
        source = put("pinned", torch.full((4,), 2.0))
        assert not ds.plan_copy(weight, source).blocks
        ds.copy(weight, source, stream=ds_stream).synchronize()
    assert weight.detach().cpu().tolist() == [2] * 4


def test_inference_tensors_are_written_only_in_inference_mode(put, places, each_method):
    with torch.inference_mode():
        dst, src = put(places[0], torch.zeros(4)), put(places[1], torch.ones(4))
        for method, queue in each_method(dst, src):
            dst.copy_(torch.zeros(4))
            queue().synchronize()
            assert dst.cpu().tolist() == [1] * 4, method
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        ds.copy(dst, src)


def test_a_subclass_sees_the_copy(put, ds_stream):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_:
                args = args[0], args[1] * 2
            return super().__torch_function__(func, types, args, kwargs)

    memory = put("device", torch.zeros(4))
    source = put("pinned", torch.ones(4))
    ds.copy(memory.as_subclass(Doubling), source, stream=ds_stream).synchronize()
    assert memory.cpu().tolist() == [2] * 4


def test_a_wrapper_subclass_is_copied_through_its_parts(put, ds_stream):
    from torch.testing._internal.two_tensor import TwoTensor

    parts = [put("device", torch.full((4,), float(value))) for value in range(4)]
    ds.copy(TwoTensor(*parts[:2]), TwoTensor(*parts[2:]), stream=ds_stream).synchronize()
    assert [part.cpu()[0].item() for part in parts] == [2, 3, 2, 3]


@pytest.mark.ds_backends("cpu")
def test_function_transforms_see_the_copy():
    def through(x):
        y = torch.zeros_like(x)
        ds.copy(y, x * 3)
        return y

    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(torch.vmap(through)(x), x * 3)
    assert torch.equal(torch.func.jvp(through, (x,), (torch.ones_like(x),))[1], x * 0 + 3)


def test_autograds_lazy_zeros_are_copied_as_zeros(put, places):
    dst, src = (put(place, torch.ones(4, 4)) for place in places)
    if src.device.type == "npu":
        pytest.skip("torch_npu has no lazy zeros")
    ds.copy(dst, src).synchronize()
    zeros = torch._efficientzerotensor((4, 4), device=src.device)  # The gradient of `sgn` is one.
    ds.copy_blocks(dst, zeros, [1], [2]).synchronize()
    assert dst.cpu()[:, 0].tolist() == [1, 0, 1, 1]
    ds.copy(dst, zeros).synchronize()
    assert not dst.cpu().any()
    with pytest.raises(ValueError, match="src does not hold plain bytes"):
        ds.memcpy_2d(dst, zeros, 16, 16, 16, 4)


def test_a_functional_tensor_is_not_taken_for_memory(put, ds_stream):
    src = put("pinned", torch.ones(4))
    ds.copy(put("device", torch.zeros(4)), src).synchronize()

    def fill(row):
        row = row.clone()
        ds.copy(row, src).synchronize()
        rows = row.new_zeros(2, 4)
        ds.copy(rows, row, stream=ds_stream).synchronize()
        return rows

    assert torch.func.functionalize(fill)(put("device", torch.zeros(4))).cpu().all()


def test_a_functional_tensor_outside_a_transform_is_left_to_torch(put):
    dst = torch._to_functional_tensor(put("device", torch.zeros(4)))
    ds.copy(dst, put("pinned", torch.ones(4))).synchronize()
    assert torch._from_functional_tensor(dst).cpu().all()


def test_every_length_of_one_buffer_is_copied_and_no_more(put, places, ds_stream):
    values = put.noise(300, 6).view(torch.int16)
    dst, src = put(places[0], torch.zeros_like(values)), put(places[1], values)
    for length in range(1, 300, 7):
        stream = ds_stream if length % 2 else None
        ds.copy(dst[1 : length + 1], src[:length], stream=stream).synchronize()
        arrived = dst.cpu()
        assert torch.equal(arrived[1 : length + 1], values[:length])
        assert not arrived[0].any()
        assert not arrived[length + 1 :].any()


def test_columns_of_one_matrix_do_not_overlap(put, each_method):
    values = put.noise(9, 8)
    matrix = put("device", values)
    for method, queue in each_method(matrix[:, :4], matrix[:, 4:]):
        matrix.copy_(values)
        queue().synchronize()
        assert torch.equal(matrix.cpu(), values[:, 4:].repeat(1, 2)), method
    ds.copy(matrix, matrix).synchronize()
    assert torch.equal(matrix.cpu(), values[:, 4:].repeat(1, 2))


def test_rows_more_than_4_gib_apart(ds_backend, ds_device, put, each_method):
    far = (1 << 32) + 4096
    memory = torch.empty(far + 8192, dtype=torch.uint8, device=ds_device)  # Never touched whole.
    rows = memory.as_strided((2, 1000), (far, 1), 48)
    for seed, (method, queue) in enumerate(
        each_method(rows, host := put("pinned", put.noise(2, 1000)))
    ):
        host.copy_(put.noise(2, 1000, seed=seed))
        queue().synchronize()
        assert torch.equal(memory[far + 48 : far + 1048].cpu(), host[1]), method
        assert torch.equal(memory[48:1048].cpu(), host[0]), method
    expected = host.clone()
    for method, queue in each_method(host, rows):
        host.zero_()
        queue().synchronize()
        assert torch.equal(host, expected), method


@pytest.mark.ds_backends("cuda", "rocm")
def test_more_than_4_gib_in_one_copy(ds_device, each_method):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB of free device memory")
    src = torch.randint(0, 256, (5, (1 << 30) + 1), dtype=torch.uint8, device=ds_device)[:, 1:]
    dst = torch.empty_like(src)
    for method, queue in each_method(dst, src):
        dst.zero_()
        queue().synchronize()
        assert torch.equal(dst, src), method
    del dst, src, queue
    torch.cuda.empty_cache()
