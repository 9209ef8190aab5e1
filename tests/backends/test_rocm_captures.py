"""HIP's rules for graph captures, which are stricter than CUDA's.

Over the forwarding library, a test also fails if one of the rules was broken while it ran.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devstreams as ds
from devstreams import collectives
from devstreams.testing import stall

pytestmark = pytest.mark.ds_backends("rocm")


def values(tensor):
    return tensor.cpu().unique().tolist()


def late(x, amount=1):
    """Adds after a stall, so that a missing edge of the graph gives a wrong value."""
    stall(ds.current_stream(), 0.005)
    return x + amount


# Each of these returns x + 3, and runs on three streams that are not yet in the capture.


def copy_and_wait_in_a_branch(x, a, b, c):
    def branch():
        staged = torch.zeros_like(x)
        ds.copy(staged, late(x)).wait()
        return late(staged, 2)

    return ds.fork(a, branch).join()


def fork_onto_the_branchs_own_stream(x, a, b, c):
    return ds.fork(a, lambda: late(ds.fork(a, late, x, 2).join())).join()


def join_two_levels_up(x, a, b, c):
    def outer():
        inner = ds.fork(b, lambda: ds.fork(c, late, late(x)))
        return late(inner.join().join())

    return ds.fork(a, outer).join()


def siblings_that_wait_for_each_other(x, a, b, c):
    first = ds.fork(a, late, x)
    second = ds.fork(b, lambda: late(first.join()))
    ds.fork(b, late, x).join()  # HIP now takes the capture's own stream for the parent of `b`.
    return ds.fork(a, lambda: late(second.join())).join()


def ring_of_waits(x, a, b, c):
    previous, kept = ds.current_stream(), [x]
    for stream in (a, b, c):
        stream.wait_stream(previous)
        with stream:
            kept.append(late(kept[-1]))
        previous = stream
    a.wait_stream(c)
    ds.current_stream().wait_stream(a)
    return kept[-1].clone()


def collective_in_a_branch(x, a, b, c):
    def branch():
        parts = [late(x), torch.full_like(x, 2)]
        collectives.all_reduce(parts, streams=[b, c])
        return parts[1].clone()

    return ds.fork(a, branch).join()


@pytest.mark.parametrize(
    "program",
    [
        copy_and_wait_in_a_branch,
        fork_onto_the_branchs_own_stream,
        join_two_levels_up,
        siblings_that_wait_for_each_other,
        ring_of_waits,
        collective_in_a_branch,
    ],
)
def test_forked_streams_may_wait_for_each_other(program, capture, full):
    x, streams = full(0), [ds.Stream() for _ in range(3)]
    assert values(program(x, *streams)) == [3]
    with capture() as graph:
        result = program(x, *streams)
    for value in (10, 20):
        x.fill_(value)
        graph.replay()
        assert values(result) == [value + 3]


def test_an_event_may_change_streams_and_be_dropped_in_a_capture(capture, ds_stream, full):
    x = full(1)
    with capture() as graph:
        main, event = ds.current_stream(), ds.Event()
        event.record(main)
        event.wait(ds_stream)
        with ds_stream:
            x.add_(1)
        event.record(ds_stream)
        event.wait(main)
        del event
    graph.replay()
    assert values(x) == [2]


@pytest.fixture
def capturing(ds_stream, full):
    """`with capturing():` captures on `ds_stream`, whose earlier work may still be running."""
    x = full(0)

    def capture():
        graph = torch.cuda.CUDAGraph()
        with ds_stream:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                yield
                x.add_(1)
            finally:
                graph.capture_end()
        graph.replay()
        ds_stream.synchronize()
        assert values(x) == [1]

    return contextlib.contextmanager(capture)


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_copy_blocks_is_captured_on_the_stream_of_its_warm_up(capture, ds_stream, ds_device):
    src, order = torch.rand(1024, 64).to(ds_device), range(1023, -1, -1)
    dst = torch.zeros_like(src)
    for _ in range(8):  # So that each idle table of indices was last used on this stream.
        ds.copy_blocks(dst, src, range(1024), order, stream=ds_stream, method="torch").synchronize()
    with capture(ds_stream) as graph:
        ds.copy_blocks(dst, src, range(1024), order, method="torch")
    src.add_(1)
    graph.replay()
    assert torch.equal(dst.cpu(), src.cpu().flip(0))


def test_staging_follows_an_upload_on_a_stream_that_now_captures(capturing, ds_stream, full):
    source, other = torch.ones(1 << 20), ds.Stream()
    first, second = full(0, 1 << 20), full(0, 1 << 20)
    ds.copy(first, source, stream=ds_stream, method="staged")
    source.fill_(2)
    with capturing():
        on_another_thread(
            lambda: ds.copy(second, source, stream=other, method="staged").synchronize()
        )
    assert (values(first), values(second)) == ([1], [2])


def test_a_callback_runs_while_its_stream_captures(capturing, ds_stream, eventually):
    start, calls = time.perf_counter(), []
    stall(ds_stream, 0.2)
    ds_stream.record_event().add_done_callback(lambda _: calls.append(time.perf_counter()))
    with capturing():
        assert eventually(lambda: calls)
    assert calls[0] - start >= 0.2


@pytest.mark.parametrize("options", [{}, {"enable_timing": True}, {"blocking": True}], ids=str)
def test_another_thread_waits_for_an_earlier_event(capturing, ds_stream, options):
    event, start = ds.Event(**options), time.perf_counter()
    stall(ds_stream, 0.2)
    event.record(ds_stream)
    with capturing():
        on_another_thread(event.synchronize, 5)
        assert time.perf_counter() - start >= 0.2


def test_earlier_events_are_timed_while_their_stream_captures(capturing, ds_stream):
    start, end = ds.Event(enable_timing=True), ds.Event(enable_timing=True)
    start.record(ds_stream)
    stall(ds_stream, 0.05)
    end.record(ds_stream)
    with capturing():
        assert on_another_thread(start.elapsed_time, end) >= 49


def test_an_event_with_a_callback_is_recorded_again_in_a_capture(capturing, ds_stream, eventually):
    event, calls = ds.Event(), []
    stall(ds_stream, 0.2)
    event.record(ds_stream)
    event.add_done_callback(calls.append)
    with capturing():
        event.record(ds_stream)
    assert eventually(lambda: calls == [event])


def test_a_stream_outside_waits_for_an_earlier_event(capturing, ds_stream, full):
    x, y, outside = full(1), full(0), ds.Stream()
    stall(ds_stream, 0.2)
    with ds_stream:
        x.add_(1)
    earlier = ds_stream.record_event()
    with capturing():
        outside.wait_event(earlier)
        with outside:
            y.add_(x)
    outside.synchronize()
    assert values(y) == [2]


def test_an_earlier_branch_is_dropped_in_a_capture_that_has_its_stream(capturing, ds_stream, full):
    x, y, side = full(1), full(0), ds.Stream()
    with ds_stream:
        branch = ds.fork(side, lambda: stall(side, 0.2) or x.add_(1))
    with capturing():
        ds.fork(side, lambda: y.add_(1)).join()
        del branch
    side.synchronize()
    assert (values(x), values(y)) == ([2], [1])


def test_an_earlier_interprocess_event_is_not_asked_about(capturing, ds_stream):
    event, outside = ds.Event(interprocess=True), ds.Stream()
    event.record(ds_stream)
    with capturing():
        assert not on_another_thread(event.query)
        with pytest.raises(ds.DevStreamsError, match="now captures"):
            outside.wait_event(event)
    event.synchronize(5)


def test_an_external_event_is_refused_at_once_or_works(capturing, ds_stream):
    if torch.version.hip is not None and torch.__version__ < "2.12":
        with pytest.raises(ds.DevStreamsError, match="external"):
            ds.Event(external=True)
        return
    event, outside, start = ds.Event(external=True), ds.Stream(), time.perf_counter()
    stall(ds_stream, 0.2)
    event.record(ds_stream)
    with capturing():
        outside.wait_event(event)
        on_another_thread(outside.synchronize, 5)
        assert time.perf_counter() - start >= 0.2
        assert on_another_thread(event.query)


def test_a_pitch_that_no_node_can_have_is_captured_another_way(capture, ds_device):
    pitch = 2**31 - 1
    rows = torch.empty(pitch + 64, dtype=torch.uint8, device=ds_device)
    rows = rows.as_strided((2, 64), (pitch, 1))
    source = ds.empty_pinned(2, 64, dtype=torch.uint8).fill_(0)
    ds.copy(rows, source).synchronize()
    with capture() as graph:
        ds.copy(rows, source)
    source.fill_(7)
    graph.replay()
    assert [values(row) for row in rows] == [[7], [7]]
