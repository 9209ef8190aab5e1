"""CANN's rules for a graph capture, and the chips that have no graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from runtimes.cann.controls import lagging_task_queue, simulator

import devstreams as ds
from devstreams import collectives

pytestmark = pytest.mark.ds_backends("npu")


def values(tensor):
    return tensor.cpu().unique().tolist()


def with_a_temporary(x):
    return (x + 41) * 2


def by_hand(wait):
    def body(side, x):
        main = ds.current_stream()
        wait(side, main)
        with side:
            result = with_a_temporary(x)
        main.wait_stream(side)
        return result

    return body


BODIES = {
    "fork": lambda side, x: ds.fork(side, with_a_temporary, x).join(),
    "wait_stream": by_hand(lambda side, main: side.wait_stream(main)),
    "our event": by_hand(lambda side, main: main.record_event().wait(side)),
    "generic event": by_hand(
        lambda side, main: side.wait_event(main.record_event(torch.Event("npu")))
    ),
}


@pytest.mark.parametrize("body", BODIES)
def test_a_side_stream_allocates_from_the_graphs_pool(capture, ds_stream, full, body):
    x = full(1)
    with lagging_task_queue(0.01), capture() as graph:
        result = BODIES[body](ds_stream, x)
    with ds_stream:
        unrelated = [torch.zeros_like(x) for _ in range(8)]
    ds_stream.synchronize()
    graph.replay()
    assert values(result) == [84]
    assert values(torch.cat(unrelated)) == [0]


def test_a_stream_that_waits_for_itself_stays_joined(capture, ds_stream, full):
    x = full(1)
    with capture() as graph:
        result = ds.fork(ds_stream, with_a_temporary, x).join()
        ds_stream.wait_stream(ds_stream)
    graph.replay()
    assert values(result) == [84]


@pytest.mark.parametrize("name", ["broadcast", "all_reduce", "scatter", "gather"])
@pytest.mark.parametrize("forked", [False, True])
def test_a_collective_leaves_its_streams_joined(capture, ds_stream, full, name, forked):
    tensors, streams = [full(1), full(2)], [ds.Stream(), ds.Stream()]
    call, expected = {
        "broadcast": (lambda: collectives.broadcast(tensors, streams=streams), [1]),
        "all_reduce": (lambda: collectives.all_reduce(tensors, streams=streams), [3]),
        "scatter": (lambda: collectives.scatter(tensors[1], ["npu"] * 2, streams=streams), [2]),
        "gather": (lambda: [collectives.gather(tensors, "npu", streams=streams)], [1, 2]),
    }[name]
    with capture() as graph:
        results = ds.fork(ds_stream if forked else None, call).join()
    graph.replay()
    assert values(torch.cat(results)) == expected


@pytest.mark.parametrize("columns", [slice(None), slice(16, 48)])
def test_copies_leave_their_stream_joined(capture, ds_stream, full, columns):
    source, back = ds.empty_pinned(16, 64).fill_(1), ds.empty_pinned(16, 64).zero_()
    x, y = full(0).view(16, 64), full(0).view(16, 64)
    with capture() as graph:
        ds.copy(x[:, columns], source[:, columns], stream=ds_stream).wait()
        ds.copy_blocks(y, x, list(range(16)), list(range(16))[::-1], stream=ds_stream).wait()
        ds.copy(back[:, columns], y[:, columns], stream=ds_stream).wait()
    source.fill_(5)
    graph.replay()
    torch.npu.synchronize()
    assert values(back[:, columns]) == [5]


def test_prefetch_is_refused_in_a_capture_and_leaves_it_whole(capture, full):
    x, batches = full(1), iter(ds.prefetch([torch.full((4,), float(n)) for n in range(9)]))
    kept = next(batches)
    with capture() as graph:
        with pytest.raises(ds.DevStreamsError, match="capture"):
            next(batches)
        del kept
        x.add_(1)
    graph.replay()
    assert values(x) == [2]
    assert [values(batch) for batch in batches] == [[n] for n in range(1, 9)]


def test_bookkeeping_adds_nothing_to_a_stream_that_has_been_joined(capture, ds_stream, full):
    x, host = full(1), ds.empty_pinned(1024).zero_()
    lent = ds.fork(ds_stream, with_a_temporary, x).join()
    with capture() as graph:
        ds.fork(ds_stream, lambda: host.copy_(x + 1, non_blocking=True)).join()
        ds.record_stream(host, ds_stream)
        del lent
    graph.replay()
    torch.npu.synchronize()
    assert values(host) == [2]


def test_a_wait_across_the_edge_of_a_capture_is_refused(ds_backend, capture, ds_stream, full):
    x, earlier = full(1), ds_stream.record_event()
    others = [ds.Stream(index) for index in range(1, ds_backend.device_count())]
    with capture() as graph:
        main = ds.current_stream()
        waits = [earlier.wait, lambda: main.wait_stream(ds_stream)]
        for other in others:
            waits += [partial(main.wait_stream, other), partial(other.wait_stream, main)]
        for wait in waits:
            with pytest.raises(ds.DevStreamsError, match="edge of a graph capture"):
                wait()
        x.add_(1)
    graph.replay()
    assert values(x) == [2]


def test_an_event_of_a_capture_is_not_reused_beside_it(capture, ds_stream, full):
    x = full(1)

    def beside():
        for _ in range(300):
            ds_stream.record_event().synchronize()

    with ThreadPoolExecutor(1) as pool, capture() as graph:
        ds.current_stream().record_event()
        pool.submit(beside).result()
        x.add_(1)
    graph.replay()
    assert values(x) == [2]


def test_a_chip_without_graphs_does_everything_else(run_python):
    simulator()
    program = """
        import torch, devstreams as ds
        side, x, host = ds.Stream(), torch.ones(4, device="npu"), ds.empty_pinned(4)
        ds.copy(host, ds.fork(side, torch.add, x, 1).join(), stream=side).synchronize()
        print(host.tolist(), side.is_capturing())
        ds.testing.stall(side, 0.2)
        ds.copy(host, x, stream=side)
        (other := ds.Stream(1)).wait_stream(side)
        other.synchronize()
        print(host.tolist())
    """
    report = run_python(program, CANN_SIM_NO_GRAPHS="1").splitlines()
    assert report == [f"{[2.0] * 4} False", f"{[1.0] * 4}"]


@pytest.mark.usefixtures("graphs")
def test_a_generic_event_joins_a_capture_on_a_stream_that_we_never_saw(run_python):
    program = """
        import torch, devstreams as ds
        from runtimes.cann.controls import lagging_task_queue
        x, side, graph = torch.ones(1024, device="npu"), ds.Stream(), torch.npu.NPUGraph()
        with lagging_task_queue(0.002), torch.npu.graph(graph, stream=torch.npu.Stream()):
            there, back = torch.Event("npu"), torch.Event("npu")
            there.record()
            side.wait_event(there)
            with side:
                y = (x + 41) * 2
            side.record_event(back).wait()
        with side:
            unrelated = torch.zeros(1024, device="npu")
        side.synchronize()
        graph.replay()
        print(y[0].item(), unrelated[0].item())
    """
    assert run_python(program) == "84.0 0.0"
