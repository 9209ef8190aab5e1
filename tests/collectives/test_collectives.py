import functools
import itertools

import pytest
import torch
import torch.cuda.nccl
from hazards import SIZE, late, scribble, values
from torch.nn.parallel import comm

import devstreams as ds
from devstreams import collectives
from devstreams.testing import stall

STALL = 0.03
REFERENCE = {
    "sum": lambda stack: stack.sum(0),
    "avg": lambda stack: stack.mean(0),
    "prod": lambda stack: stack.prod(0),
    "min": lambda stack: stack.amin(0),
    "max": lambda stack: stack.amax(0),
}
on_gpus = pytest.mark.ds_backends("cuda", "rocm")


def spread(backend, count):
    """`count` devices, taking the backend's in turn."""
    return list(itertools.islice(itertools.cycle(backend.devices.values()), count))


@pytest.fixture(params=["three streams", "one stream per device"])
def devices(request, ds_backend):
    """On a GPU, the second goes through the vendor's library."""
    return spread(ds_backend, 3 if request.param == "three streams" else ds_backend.device_count())


@pytest.fixture
def streams(devices):
    return ds.as_stream_list([ds.Stream(device) for device in devices])


def numbers(*shape):
    """Small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0)).float()


def arriving_late(values, streams, slow):
    """Tensors that get their values on their streams, the one at `slow` after a stall."""
    sources = [value.to(stream.device) for value, stream in zip(values, streams, strict=True)]
    tensors = [torch.zeros_like(source) for source in sources]
    stall(streams[slow], STALL)
    for tensor, source, stream in zip(tensors, sources, streams, strict=True):
        ds.copy(tensor, source, stream=stream)
    return tensors


def assert_equal(tensors, expected):
    """Reads on the current streams, with no wait of its own."""
    torch.testing.assert_close([tensor.cpu() for tensor in tensors], list(expected))


# Each stream is stalled in turn, which also covers a first round whose kernels are still loading.


@pytest.mark.parametrize("root", [0, -1])
def test_broadcast_copies_the_root(streams, root):
    values = numbers(len(streams), 5, 7)
    for slow in (*range(len(streams)), 0):
        tensors = arriving_late(values, streams, slow)
        result = collectives.broadcast(tensors, root, streams)
        assert list(map(id, result)) == list(map(id, tensors))
        assert_equal(tensors, [values[root]] * len(streams))


@pytest.mark.parametrize("op", REFERENCE)
def test_all_reduce_agrees_with_arithmetic(streams, op):
    values = numbers(len(streams), 5, 7)
    for slow in (*range(len(streams)), 0):
        tensors = arriving_late(values, streams, slow)
        collectives.all_reduce(tensors, op, streams)
        assert_equal(tensors, [REFERENCE[op](values)] * len(streams))


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("source", ["host", "device"])
def test_scatter_gives_each_device_a_chunk(devices, streams, dim, source):
    values = numbers(8 * len(streams) - 1, 9 * len(streams))
    for slow in (*range(len(streams)), 0):
        if source == "host":
            whole = ds.empty_pinned(*values.shape).copy_(values)
            stall(streams[slow], STALL)
        else:
            whole = arriving_late([values] * len(streams), streams, slow)[slow]
        pieces = collectives.scatter(whole, devices, dim, streams)
        whole.fill_(99)
        assert [piece.device for piece in pieces] == devices
        assert_equal(pieces, values.chunk(len(streams), dim))


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("target", ["host", "device"])
def test_gather_concatenates(devices, streams, dim, target):
    values = [numbers(i + 1, 4).movedim(0, dim).contiguous() + i for i in range(len(streams))]
    device = torch.device("cpu") if target == "host" else devices[-1]
    for slow in (*range(len(streams)), 0):
        whole = collectives.gather(arriving_late(values, streams, slow), device, dim, streams)
        assert whole.device == device
        assert_equal([whole], [torch.cat(values, dim)])


@pytest.mark.ds_backends("cpu", "cuda", "rocm")
def test_lazy_conjugates_are_read_and_written(devices, streams):
    values = torch.view_as_complex(numbers(len(streams), 6, 2))
    total = values.sum(0).conj().resolve_conj()
    for slow in (*range(len(streams)), 0):
        tensors = [each.conj() for each in arriving_late(values, streams, slow)]
        collectives.all_reduce(tensors, streams=streams)
        assert_equal([collectives.gather(tensors, devices[0])], [total.repeat(len(streams))])


def test_a_collective_follows_the_current_stream(ds_stream, full):
    tensors, one, streams = [full(1), full(2)], full(1), [ds.Stream(), ds.Stream()]
    with ds_stream:
        stall(ds_stream, STALL)
        tensors[1].add_(one)
        collectives.all_reduce(tensors, streams=streams)
        assert_equal(tensors, [torch.full((1024,), 4.0)] * 2)


def test_later_work_on_the_roots_stream_follows_the_readers(full):
    tensors, other, streams = [full(1), full(2)], full(3), [ds.Stream(), ds.Stream()]
    stall(streams[1], STALL)
    collectives.broadcast(tensors, streams=streams)
    with streams[0]:
        ds.copy(tensors[0], other).synchronize()
    assert_equal(tensors[1:], [torch.ones(1024)])


@pytest.mark.parametrize("given", ["none", "some", "repeated"])
def test_streams_may_be_left_out_or_repeated(full, ds_stream, given):
    streams = {"none": None, "some": [None, ds_stream, None], "repeated": [ds_stream] * 3}[given]
    tensors = collectives.all_reduce([full(1), full(2), full(4)], streams=streams)
    assert_equal(tensors, [torch.full((1024,), 7.0)] * 3)


def test_dropped_inputs_stay_valid(ds_stream, ds_device, full):
    streams = [ds.Stream(), ds.Stream()]
    with ds_stream:
        tensors = [full(1), full(2)]
    stall(streams[0], STALL)
    result = collectives.all_reduce(tensors, streams=streams)[0]
    del tensors
    with ds_stream:
        reused = torch.full((1024,), 50.0, device=ds_device)
    ds_stream.synchronize()
    assert_equal([result, reused], [torch.full((1024,), 3.0), torch.full((1024,), 50.0)])


def test_columns_of_one_matrix_are_reduced(ds_device):
    values = numbers(6, 3)
    matrix = values.to(ds_device, copy=True)
    collectives.all_reduce(matrix.unbind(1), streams=[ds.Stream() for _ in range(3)])
    assert_equal([matrix], [values.sum(1, keepdim=True).expand(6, 3)])


@pytest.mark.parametrize("rows", [0, 2, 5])
def test_gather_undoes_a_scatter_of_few_rows(ds_backend, ds_device, rows):
    values = numbers(rows, 2)
    pieces = collectives.scatter(values.to(ds_device), spread(ds_backend, 4))
    assert [len(piece) for piece in pieces] == {0: [0] * 4, 2: [1, 1, 0, 0], 5: [2, 2, 1, 0]}[rows]
    assert_equal([collectives.gather(pieces, ds_device)], [values])


def test_parameters_are_written_and_their_versions_move(devices):
    weights = [torch.ones(2, device=device).requires_grad_() for device in devices]
    versions = [weight._version for weight in weights]
    collectives.all_reduce(weights)
    assert_equal(
        [weight.detach() for weight in weights], torch.full((len(devices), 2), 1.0) * len(devices)
    )
    if len(devices) > 1:
        assert all(w._version > version for w, version in zip(weights, versions, strict=True))


def test_gradients_flow_through_scatter_and_gather(devices, streams):
    values = numbers(6, 2)
    x = torch.ones(6, 2, device=devices[0]).requires_grad_()
    pieces = collectives.scatter(x, devices, streams=streams)
    collectives.gather(pieces, devices[0], streams=streams).backward(values.to(devices[0]))
    assert_equal([x.grad], [values])


def test_the_race_checker_finds_nothing(devices, streams):
    values = numbers(len(streams), 4)
    with ds.check_races():
        pieces = collectives.scatter(values.to(devices[0]), devices, streams=streams)
        collectives.all_reduce(pieces, streams=streams)
        collectives.broadcast(pieces, -1, streams)
        whole = collectives.gather(pieces, "cpu", streams=streams)
        assert whole.tolist() == [values.sum(0).tolist()] * len(streams)


def test_a_collective_can_be_captured(capture, full):
    tensors, streams = [full(1), full(2)], [ds.Stream(), ds.Stream()]
    with capture() as graph:
        collectives.all_reduce(tensors, streams=streams)
    graph.replay()
    graph.replay()
    assert_equal(tensors, [torch.full((1024,), 6.0)] * 2)


def test_bad_input_is_refused_before_anything_is_queued(ds_device, full):
    a, b = full(1, 4), full(2, 4)
    integers = [torch.zeros(4, dtype=torch.int32).to(ds_device) for _ in range(2)]
    streams = [ds.Stream(), ds.Stream()]
    with torch.inference_mode():
        frozen = full(3, 4)
    broadcast, all_reduce, scatter, gather = (
        functools.partial(getattr(collectives, name), streams=streams)
        for name in ("broadcast", "all_reduce", "scatter", "gather")
    )
    refusals = [
        (TypeError, "sequence of tensors", broadcast, a),
        (TypeError, r"tensors\[1\] must be a tensor", all_reduce, [a, None]),
        (ValueError, "tensors is empty", all_reduce, []),
        (ValueError, "2 streams for 1 devices", broadcast, [a]),
        (ValueError, "2 streams for 3 devices", scatter, a, [ds_device] * 3),
        (ValueError, r"tensors\[1\] has shape \(3,\)", broadcast, [a, b[:3]]),
        (ValueError, r"tensors\[1\] has shape \(1, 4\)", gather, [a, b[None]], ds_device),
        (ValueError, r"tensors\[1\] is torch.int32", all_reduce, [a, integers[0]]),
        (ValueError, r"tensors\[1\] is torch.int32", gather, [a, integers[0]], ds_device),
        (ValueError, "dense tensor", broadcast, [a, torch.empty(4, device="meta")]),
        (ValueError, r"tensors\[1\] shares memory with tensors\[0\]", all_reduce, [a, a[:]]),
        (ValueError, r"tensors\[1\] overlaps itself", all_reduce, [a, b[:1].expand(4)]),
        (ValueError, "only in inference mode", all_reduce, [a, frozen]),
        (ValueError, "choose from sum", all_reduce, [a, b], "xor"),
        (TypeError, "op must be a string", all_reduce, [a, b], 0),
        (ValueError, "'avg' is not defined for torch.int32", all_reduce, integers, "avg"),
        (IndexError, "root is 2", broadcast, [a, b], 2),
        (TypeError, "root must be an integer", broadcast, [a, b], 0.0),
        (IndexError, "dim is 1", scatter, a, [ds_device] * 2, 1),
        (IndexError, "dim is -2", gather, [a, b], ds_device, -2),
        (TypeError, "devices must be a sequence", scatter, a, "cpu"),
        (ValueError, r"devices\[1\]: there is no device 99", scatter, a, [ds_device, 99]),
        (ValueError, "devices is empty", collectives.scatter, a, []),
    ]
    # A barrier would make the second stream wait for the first.
    stall(streams[0], 0.2)
    for error, message, function, *arguments in refusals:
        with pytest.raises(error, match=message):
            function(*arguments)
    assert streams[1].query()
    assert_equal([a, b], [torch.ones(4), torch.full((4,), 2.0)])


def test_backends_cannot_be_mixed(vendor, ds_device, full):
    x, host = full(1, 4), torch.ones(4)
    with pytest.raises(ValueError, match=r"tensors\[1\] is on cpu"):
        collectives.all_reduce([x, host])
    with pytest.raises(ValueError, match=r"streams\[0\] is on cpu"):
        collectives.broadcast([x], streams=[ds.Stream("cpu")])
    with pytest.raises(ValueError, match=r"devices\[1\] is cpu"):
        collectives.scatter(x, [ds_device, "cpu"])
    with pytest.raises(ValueError, match="cannot reach"):
        collectives.gather([host], ds_device)


def test_a_stream_must_be_on_its_tensors_device(ds_backend):
    if ds_backend.device_count() < 2:
        pytest.skip("needs two devices")
    tensors = [torch.ones(2, device=device) for device in spread(ds_backend, 2)]
    with pytest.raises(ValueError, match=r"streams\[1\] is on \w+:0, but devices\[1\] is \w+:1"):
        collectives.all_reduce(tensors, streams=[ds.Stream(0), ds.Stream(0)])


@on_gpus
@pytest.mark.parametrize("name", ["reduce", "all_reduce", "all_gather", "reduce_scatter"])
def test_a_stream_list_goes_into_nccl(ds_backend, name):
    count = ds_backend.device_count()
    streams = ds.as_stream_list([ds.Stream(index) for index in range(count)])
    values = numbers(count, 4 * count)
    expected = {
        "reduce": [values.sum(0)],
        "all_reduce": [values.sum(0)] * count,
        "all_gather": [values.flatten()] * count,
        "reduce_scatter": values.sum(0).chunk(count),
    }[name]
    for _ in range(2):  # The first call makes the communicator, which waits out the stall.
        outputs = [torch.zeros(value.shape, device=i) for i, value in enumerate(expected)]
        inputs = arriving_late(values, streams, 0)
        function = getattr(torch.cuda.nccl, name)
        function(inputs, outputs[0] if name == "reduce" else outputs, streams=streams)
        streams.synchronize()
        assert_equal(outputs, expected)
    torch.cuda.nccl.broadcast(inputs, streams=streams)
    streams.synchronize()
    assert_equal(inputs, [values[0]] * count)


@on_gpus
def test_a_stream_list_goes_into_torchs_scatter(ds_backend):
    devices = spread(ds_backend, 2)
    streams = ds.as_stream_list([ds.Stream(devices[0]), None])
    host = ds.empty_pinned(2, 64).fill_(1)
    late = torch.full((64,), 2.0, device=devices[0])
    # The first row changes on the first stream, so only a copy on that stream sees the change.
    stall(streams[0], STALL)
    ds.copy(host[0], late, stream=streams[0])
    pieces = comm.scatter(host, devices, streams=streams)
    streams.synchronize()
    assert_equal(pieces, [torch.full((1, 64), 2.0), torch.ones(1, 64)])


def test_an_average_does_not_overflow(devices, streams):
    tensors = [torch.full((8,), 40000, dtype=torch.float16).to(device) for device in devices]
    collectives.all_reduce(tensors, "avg", streams=streams)
    assert [values(tensor) for tensor in tensors] == [[40000]] * len(devices)


def test_tensors_that_partly_overlap_are_refused_before_any_write(full):
    x = full(1, 12)
    with pytest.raises(ValueError, match=r"tensors\[1\] shares memory with tensors\[0\]"):
        collectives.all_reduce([x[:8], x[4:]])
    assert values(x) == [1]


def test_a_shard_is_safe_to_drop_after_use_on_its_stream(ds_device, full):
    streams = [ds.Stream(), ds.Stream()]
    shards = collectives.scatter(full(3, 2 * SIZE), [ds_device] * 2, streams=streams)
    with streams[1]:
        result = late(torch.mul)(shards.pop(), 2)
    scribble(ds_device)
    streams[1].synchronize()
    assert values(result) == [6]
