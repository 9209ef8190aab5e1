"""Graph capture and `torch.compile`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devstreams as ds
from devstreams.testing import stall


def test_calls_that_only_queue_work_can_be_captured(capture, ds_stream, full):
    x, staged, result = full(1), full(0), full(0)
    with capture() as graph:
        main = ds.current_stream()
        assert main.is_capturing()
        doubled = ds.fork(ds_stream, lambda x: x * 2, x).join()
        assert ds_stream.is_capturing()
        ds.copy(staged, doubled, stream=ds_stream).wait()
        other = ds.Stream()
        other.wait_stream(main)
        with other:
            ds.copy(result, staged)
        main.wait_event(other.record_event())
    x.fill_(21)
    graph.replay()
    assert result.cpu().unique().tolist() == [42]


def test_host_waits_raise_and_leave_the_capture_whole(capture, ds_backend, ds_stream, full):
    x, earlier = full(1), ds_stream.record_event()
    with capture() as graph:
        main = ds.current_stream()
        event = main.record_event()
        for wait in (
            main.synchronize,
            ds_stream.synchronize,
            ds_backend.synchronize,
            earlier.synchronize,
            event.synchronize,
            event.query,
            lambda: event.add_done_callback(print),
        ):
            with pytest.raises(ds.DevStreamsError, match="capture"):
                wait()
        x.add_(1)
    graph.replay()
    assert x.cpu().unique().tolist() == [2]


def test_polling_on_other_threads_does_not_break_a_capture(capture, ds_stream, full, eventually):
    x, host, calls = full(1), ds.empty_pinned(1024), []
    busy = ds_stream.record_event()
    busy.add_done_callback(calls.append)
    with ThreadPoolExecutor(1) as pool, capture() as graph:

        def beside():
            stall(ds_stream, 0.1)
            ds.record_stream(host, ds_stream)
            ds_stream.record_event().add_done_callback(calls.append)
            ds_stream.synchronize()

        pool.submit(beside).result()
        time.sleep(0.02)
        x.add_(1)
    graph.replay()
    assert x.cpu().unique().tolist() == [2]
    assert eventually(lambda: len(calls) == 2)


def write_after_join(side, x):
    y = x + 1
    branch = ds.fork(side, lambda y: stall(side, 0.03) or y * 2, y)
    z = x * 3
    doubled = branch.join()
    y.add_(100)
    return doubled + y + z


def late_copy(side, x):
    staged = x * 0
    stall(side, 0.03)
    return staged, ds.copy(staged, x + 1, stream=side)


def read_in_a_block(side, x):
    staged, _ = late_copy(side, x)
    with side:
        result = staged * 2
    ds.current_stream().wait_stream(side)
    return result + 1


def read_after_a_wait(side, x):
    staged, done = late_copy(side, x)
    done.wait()
    return staged + 1


def read_after_the_host_waits(side, x):
    staged, done = late_copy(side, x)
    done.synchronize()
    return staged + 1


@pytest.mark.parametrize(
    "program", [write_after_join, read_in_a_block, read_after_a_wait, read_after_the_host_waits]
)
def test_compiled_results_equal_eager(program, ds_stream, full):
    torch.compiler.reset()
    compiled = torch.compile(program, backend="aot_eager")
    for value in range(3):
        x = full(value)
        assert torch.equal(compiled(ds_stream, x), program(ds_stream, x))


def test_a_compiled_function_runs_compiled_on_a_branch(ds_stream, full):
    torch.compiler.reset()
    streams = []

    def backend(graph, inputs):
        return lambda *args: streams.append(ds.current_stream()) or graph(*args)

    expert = torch.compile(lambda x: x * 2 + 1, backend=backend, fullgraph=True)
    model = torch.compile(lambda x: ds.fork(ds_stream, expert, x).join(), backend="eager")
    assert model(full(1)).cpu().unique().tolist() == [3]
    assert streams == [ds_stream]


def test_a_branch_from_before_a_capture_may_be_dropped_in_it(ds_stream, full, capture):
    origin, x = ds.Stream(), full(2)
    with origin:
        earlier = ds.fork(ds_stream, torch.neg, x)
    with capture(origin) as graph:
        y = ds.fork(ds_stream, torch.neg, x).join()
        del earlier
    graph.replay()
    assert y.tolist() == [-2] * len(y)
