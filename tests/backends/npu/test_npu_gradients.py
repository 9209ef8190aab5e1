"""Autograd's own events do not know of torch_npu's task queues. Our calls must not rely on them."""

import pytest
import torch
from runtimes.cann.controls import lagging_task_queue, simulator
from torch import nn
from torch.utils.checkpoint import checkpoint

import devstreams as ds
from devstreams.backends.npu import NpuStream
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("npu")

LAG = 0.005
THERE = "npu:1"


def copied(x, **options):
    dst = torch.zeros(2, *x.shape, device=THERE)
    ds.copy(dst[1], x, **options).wait()
    return dst[1]


def copied_in_a_nest(x):
    dst = [torch.empty_like(x, device=THERE)]
    ds.copy(dst, [x]).wait()
    return dst[0]


MOVES = {
    "copy": copied,
    "copy on a side stream": lambda x: copied(x, stream=ds.Stream(0)),
    "nest": copied_in_a_nest,
    "transfer": lambda x: ds.transfer(x, THERE).join(),
    "gather": lambda x: ds.collectives.gather([x[:4], x[4:]], THERE),
    "scatter": lambda x: ds.collectives.scatter(x, [THERE])[0],
}


@pytest.fixture
def leaf(ds_backend):
    simulator()
    yield torch.arange(8.0).to("npu:0").requires_grad_()
    for index in range(2):
        ds.default_stream(index).synchronize()


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("move", MOVES)
def test_gradients_cross_devices_whichever_task_queue_is_late(leaf, move, late):
    weights = torch.rand(8).to(THERE)  # No earlier test has left this gradient in memory.
    side = ds.Stream(0)
    with side:
        doubled = leaf * 2
        loss = (MOVES[move](doubled) * weights).sum() + (MOVES[move](doubled) * weights).sum()
    with lagging_task_queue(LAG, [late]):
        stall(ds.current_stream(1), 0.05)
        loss.backward()
    assert torch.allclose(leaf.grad.cpu(), weights.cpu() * 4)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("move", ["copy", "transfer"])
def test_so_do_the_gradients_of_gradients(leaf, move, late):
    moved = MOVES[move](leaf)
    result = moved * moved
    with lagging_task_queue(LAG, [late]):
        for _ in range(3):
            [result] = torch.autograd.grad((result * result).sum(), leaf, create_graph=True)
    assert result.tolist() == pytest.approx([92160 * value**9 for value in range(8)])


FEATURES = {
    "plain": lambda model, x: model(x),
    "autocast": lambda model, x: torch.autocast("npu", torch.float16)(model)(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager")(x),
}


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("move", ["nest", "transfer"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_model_on_two_devices_has_the_gradients_of_one(leaf, feature, move, late, request):
    request.addfinalizer(torch.compiler.reset)
    first, second = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to("npu:0") for _ in range(2))

    def gradients(between):
        def model(x):  # A reentrant checkpoint must end on the device where it began.
            return ds.transfer(second(between(first(x))), "npu:0").join()

        first.zero_grad()
        with ds.Stream(0) as side:
            side.wait_stream(ds.default_stream(0))
            result = FEATURES[feature](model, leaf[None] / 8)
            with lagging_task_queue(LAG / 5, [late]):
                stall(ds.current_stream(1), 0.05)
                result.float().sum().backward()
            return first[0].weight.grad.cpu()

    wanted = gradients(lambda x: x)
    second.zero_grad()
    second.cpu().to(THERE)
    assert torch.allclose(gradients(MOVES[move]), wanted)


def forked(stream, x):
    return ds.fork(stream, torch.mul, x, 2).join()


def copied_on(stream, x):
    dst = torch.zeros(2, *x.shape, device=x.device)
    ds.copy(dst[1], x * 2, stream=stream).wait()
    return dst.sum(0)


@pytest.mark.parametrize("sync_launch", ["side", "current", "both"])
@pytest.mark.parametrize("call", [forked, copied_on])
def test_gradients_never_overtake_the_task_queue(leaf, call, sync_launch):
    import torch_npu

    side = NpuStream(0, is_sync_launch=sync_launch != "current")
    with NpuStream(0, is_sync_launch=sync_launch != "side"):
        result = call(side, leaf)
        assert result.tolist() == [2 * value for value in range(8)]
        if sync_launch != "both" and torch_npu._C._npu_get_task_queue_enable():
            with pytest.raises(ds.DevStreamsError, match="sync-launch"):
                result.sum().backward()
            assert leaf.grad is None
        else:
            with lagging_task_queue(LAG):
                result.sum().backward()
            assert leaf.grad.tolist() == [2] * 8
