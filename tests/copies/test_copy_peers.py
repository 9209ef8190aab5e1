"""Copies between two devices: every layout arrives, and `stream=` leaves the current streams be."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import devstreams as ds
from devstreams.testing import stall


@pytest.fixture(autouse=True)
def devices(ds_backend):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    with ds.default_stream(1), ds.default_stream(0):
        yield [ds.default_stream(index).device for index in range(2)]


def numbered(shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


@pytest.mark.parametrize("shape", [(2, 3, 16, 16), (2, 32, 32, 3), (2, 1, 4, 4)], ids=str)
@pytest.mark.parametrize("permuted", ["src", "dst", "both"])
def test_every_permutation_lands_in_the_destinations_own_memory(devices, shape, permuted):
    values = numbered(shape)
    for order in itertools.permutations(range(4)):
        src = values.to(devices[0]).permute(order)
        whole = torch.zeros(2, *(src.shape if permuted == "src" else shape), device=devices[1])
        dst = whole[1] if permuted == "src" else whole[1].permute(order)
        ds.copy(dst, src.contiguous() if permuted == "dst" else src).synchronize()
        expected = values.permute(order) if permuted == "src" else values
        assert torch.equal(whole.cpu(), torch.stack([torch.zeros_like(expected), expected])), order


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize("order", [(0, 3, 2, 1), (0, 2, 3, 1), (0, 2, 1, 3)], ids=str)
def test_permuted_tensors_are_gathered_and_scattered_with_their_gradients(devices, order, dim):
    values = numbered((2, 4, 32, 32))
    leaf, expected = values.to(devices[0]).requires_grad_(), values.permute(order)
    whole = ds.collectives.gather([leaf.permute(order)] * 2, devices[1], dim)
    assert torch.equal(whole.detach().cpu(), torch.cat([expected] * 2, dim))
    whole.backward(whole.detach())
    assert torch.equal(leaf.grad.cpu(), values * 2)
    [piece] = ds.collectives.scatter(leaf.detach().permute(order), devices[1:], dim)
    assert torch.equal(piece.cpu(), expected)


def test_permuted_blocks_and_broadcast_rows_cross_too(devices):
    values = numbered((3, 2, 3, 16, 16))
    src = values.to(devices[0]).permute(0, 1, 4, 3, 2)
    dst = torch.zeros(src.shape, device=devices[1])
    ds.copy_blocks(dst, src, [0, 1, 2], [2, 1, 0]).synchronize()
    assert torch.equal(dst.cpu(), values.flip(0).permute(0, 1, 4, 3, 2))
    ds.copy(dst, src[0, 0, 0]).synchronize()
    assert torch.equal(dst.cpu(), values[0, 0, :, :, 0].T.expand(src.shape))


class StreamsOfCopies(TorchDispatchMode):
    """The streams that torch would use for each copy between the devices."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [each for each in (*args, result) if isinstance(each, torch.Tensor)]
        if len({tensor.device for tensor in tensors if not tensor.is_cpu}) == 2:
            self.seen.append([ds.current_stream(index).pack() for index in range(2)])
        return result


CALLS = {
    "copy": lambda dst, src, stream: ds.copy(dst, src, stream=stream),
    "strided": lambda dst, src, stream: ds.copy(dst.T, src.T, stream=stream),
    "blocks": lambda dst, src, stream: ds.copy_blocks(dst, src, [0, 1], [0, 1], stream=stream),
    "rows": lambda dst, src, stream: ds.memcpy_2d_async(dst, src, 32, 32, 32, 2, stream=stream),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("on", [0, 1])
@pytest.mark.parametrize("source", [0, 1])
def test_no_current_stream_runs_or_waits_for_a_copy_on_a_side_stream(devices, source, on, call):
    src, dst = (torch.zeros(2, 8, device=devices[index]) for index in (source, 1 - source))
    side, computing = ds.Stream(on), [ds.current_stream(index) for index in range(2)]
    stall(computing[1 - on], 0.03)
    src.fill_(3)
    dst.fill_(-1)
    with StreamsOfCopies() as copies:
        done = CALLS[call](dst, src, side)
    assert copies.seen
    for streams in copies.seen:
        assert streams[on] == side.pack()
        assert streams[1 - on] != computing[1 - on].pack()
    assert [ds.current_stream(index) for index in range(2)] == computing
    assert ds.current_device() == devices[0]
    done.synchronize()
    assert dst.tolist() == [[3] * 8] * 2


@pytest.mark.parametrize("on", [0, 1])
def test_waiting_for_the_event_holds_back_both_devices(devices, on):
    src, dst = torch.ones(8, device=devices[0]), torch.zeros(8, device=devices[1])
    with ds.check_races():
        ds.copy(dst, src, stream=ds.Stream(on)).wait()
        src.fill_(2)
        assert (dst + 1).tolist() == [2] * 8
        ds.copy(dst, src, stream=ds.Stream(on))
        with pytest.raises(ds.RaceError):
            dst + 1


def test_side_streams_keep_their_own_partners_and_give_them_back(devices):
    src, dst = torch.ones(8, device=devices[0]), torch.zeros(8, device=devices[1])

    def partner(side):
        with StreamsOfCopies() as copies:
            ds.copy(dst, src, stream=side).synchronize()
        return copies.seen[0][0]

    first, second = ds.Stream(1), ds.Stream(1)
    assert partner(first) == partner(first) != partner(second)
    assert ds.default_stream(0).pack() not in {partner(ds.Stream(1)) for _ in range(70)}


@pytest.mark.ds_backends("npu")
def test_a_copy_still_runs_when_the_other_device_has_no_stream_to_spare(run_python):
    program = """
        import torch, devstreams as ds
        taken = [ds.Stream(0) for _ in range(8)]
        src, dst = torch.ones(2, device="npu:0"), torch.zeros(2, device="npu:1")
        ds.copy(dst, src, stream=ds.Stream(1)).wait()
        print(dst.tolist())
    """
    assert run_python(program, STREAMS_PER_DEVICE="8") == "[1.0, 1.0]"


@pytest.mark.parametrize("on", [0, 1])
def test_gradients_flow_back_through_the_partner(devices, on):
    with ds.check_races():
        leaf = torch.ones(8, device=devices[0], requires_grad=True)
        dst = torch.zeros(8, device=devices[1])
        ds.copy(dst, leaf * 2, stream=ds.Stream(on)).wait()
        dst.backward(torch.full_like(dst, 3))
        assert leaf.grad.tolist() == [6] * 8
