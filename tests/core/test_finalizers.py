"""A garbage collection can drop a stream or a branch on any thread, between any two lines."""

import contextlib
import gc
import itertools
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hazards import free_unseen

import devstreams as ds
from devstreams.testing import stall

OURS = str(Path(ds.__file__).parent)


class Collective(torch.distributed.Work):
    waits = 0

    def wait(self, timeout=None):
        self.waits += 1
        return True


def at_line(position, action):
    """A trace function that calls `action` before the `position`th different line of ours."""
    seen = set()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        seen.add((frame.f_code, frame.f_lineno))
        if len(seen) <= position:
            return trace
        sys.settrace(None)
        action()
        return None

    return trace


def on_a_new_thread(program, trace):
    result = Future()

    def run():
        sys.settrace(trace)
        try:
            result.set_result(program())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    return result.result(timeout=0)


@pytest.mark.parametrize("tool", [contextlib.nullcontext, ds.timeline, ds.check_races])
def test_a_drop_at_any_line_of_a_new_thread(ds_device, full, monkeypatch, tool):
    gc.collect()
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: ignored.append(report.exc_value))
    x, outer = full(3, 8), ds.Stream(ds_device)

    def program():
        with outer:
            side, host = ds.Stream(ds_device), ds.empty_pinned(8, device=ds_device)
            doubled = ds.fork(side, lambda x: x + x.clone(), x).join()
            ds.copy(host, doubled, stream=side).synchronize()
        return host.tolist(), ds.current_stream(ds_device)

    with tool():
        for position in itertools.count():
            stream, work = ds.Stream(ds_device), Collective()
            garbage = [stream, ds.fork(stream, lambda work: work, work)]
            del stream
            result = on_a_new_thread(program, at_line(position, garbage.clear))
            assert not ignored
            assert result == ([6] * 8, ds.default_stream(ds_device))
            if garbage:  # The program has no more lines.
                break
            assert work.waits == 1
        garbage.clear()
    assert position > 100


def drop_on_a_starting_worker(side, position):
    """The default stream waits for a new worker, which joins a branch to the default stream."""
    work, steps = Collective(), threading.Barrier(2)
    garbage = [ds.fork(ds.Stream("cpu"), lambda work: work, work)]

    def drop_late():
        steps.wait()
        time.sleep(0.02)
        garbage.clear()
        steps.wait()

    threading.settrace(at_line(position, drop_late))
    stall(side, 0.001)
    steps.wait()
    threading.settrace(None)
    waiter = threading.Thread(target=ds.default_stream("cpu").wait_stream, args=(side,))
    waiter.start()
    steps.wait()
    waiter.join()
    return work.waits


def test_a_drop_on_a_worker_that_is_starting(run_python, request):
    program = """
        import faulthandler, devstreams as ds
        from test_finalizers import drop_on_a_starting_worker
        faulthandler.dump_traceback_later(60, exit=True)
        sides = [ds.Stream("cpu") for _ in range(12)]
        print([drop_on_a_starting_worker(side, line) for line, side in enumerate(sides)])
    """
    assert run_python(program, path=[request.path.parent]) == str([1] * 12)


@contextlib.contextmanager
def collection_after(allocations):
    """A real collection, which can also come in the middle of a line. One is certain by the end."""
    spare = [((n, n), {}) for n in range(2500)]  # Objects from a free list are not counted.
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    yield spare
    gc.collect()
    gc.disable()


def abandon(origin, fn, x):
    """Leaves a branch of `origin` to the collector."""
    with origin:
        cycle = [ds.fork(ds.Stream("cpu"), fn, x)]
    cycle.append(cycle)


def inputs_freed_too_soon(same_stream):
    origins, inputs = [ds.Stream("cpu") for _ in range(60)], []
    for allocations, origin in enumerate(origins):
        x, large = torch.ones(8), torch.empty(1 << 18)
        inputs.append(weakref.ref(x.untyped_storage()))
        abandon(origin, id, x)
        del x
        stall(origin, 600)
        with collection_after(allocations):
            ds.record_stream(large, origin if same_stream else origins[0])
    called = threading.Event()
    ds.Stream("cpu").record_event().add_done_callback(lambda event: called.set())
    assert called.wait(60)
    return sum(alive() is None for alive in inputs)


def values_under_the_checker():
    main, other, x = ds.default_stream("cpu"), ds.Stream("cpu"), torch.zeros(1)
    with ds.check_races():
        for allocations in range(60):
            abandon(main, lambda x: x.add_(1), x)
            with collection_after(allocations):
                main.wait_stream(other)
            x.add_(1)
    return int(x)


def false_races_after_two_guards():
    """Only the dropped branch's guards cover its reads: its origin did not allocate the inputs."""
    origin, other, races = ds.Stream("cpu"), ds.Stream("cpu"), 0

    def guard(allocations):
        with collection_after(allocations):
            ds.record_stream(inputs, other)

    # Its thread has no profile function, whose frames would set off each collection too early.
    older = ThreadPoolExecutor(1)
    older.submit(int).result()
    for allocations in range(120):
        try:
            with ds.check_races():
                inputs = [torch.ones(8) for _ in range(30)]
                origin.wait_stream(ds.current_stream("cpu"))
                abandon(origin, torch.cat, inputs)
                older.submit(guard, allocations).result()
                inputs.clear()
                torch.ones(8)
        except ds.RaceError:
            races += 1
    return races


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ("inputs_freed_too_soon(same_stream=True)", "0"),
        ("inputs_freed_too_soon(same_stream=False)", "0"),
        ("values_under_the_checker()", "120"),
        ("false_races_after_two_guards()", "0"),
    ],
)
def test_a_collection_at_any_allocation(run_python, request, scene, expected):
    program = f"""
        import gc, test_finalizers
        gc.disable()
        gc.freeze()
        print(test_finalizers.{scene})
    """
    assert run_python(program, path=[request.path.parent]) == expected


def test_a_collection_on_a_worker_at_exit(run_python, request):
    program = """
        import atexit, faulthandler, gc, threading
        faulthandler.dump_traceback_later(60, exit=True)
        atexit.register(lambda: print(x.tolist()))
        import torch, devstreams as ds
        from test_finalizers import abandon, stall
        gc.disable()
        gc.freeze()
        side, origin, x = ds.Stream("cpu"), ds.Stream("cpu"), torch.zeros(1)

        def collect_at_exit(*_):
            if not threading.main_thread().is_alive():
                gc.collect()

        threading.settrace(collect_at_exit)
        stall(side, 600)
        abandon(origin, id, torch.ones(8))
        ds.copy(x, torch.ones(1), stream=side)
        origin.wait_stream(side)
    """
    assert run_python(program, path=[request.path.parent]) == "[1.0]"


def test_exit_is_quiet_while_a_stream_is_current(ds_device, run_python):
    program = """
        import sys, torch, devstreams as ds
        side = ds.Stream(sys.argv[1])
        ds.set_stream(side)
    """
    assert run_python(program, str(ds_device)) == ""


def test_a_dropped_branch_leaves_a_failure_to_the_next_wait():
    origin, work, x = ds.Stream("cpu"), Collective(), torch.empty(8)
    with origin:
        branch = ds.fork(ds.Stream("cpu"), lambda work: work, work)
    stall(origin, 0.5)
    ds.copy(x, torch.ones(8), stream=origin)
    free_unseen(x)
    del branch
    assert work.waits == 1
    with pytest.raises(ds.DevStreamsError, match="resized"):
        origin.synchronize()


def test_streams_in_dead_cycles_are_found_behind_another_threads_slow_collection(ds_backend):
    if ds_backend.max_streams is None:
        pytest.skip("the backend never runs out of streams")
    collecting, cycle = threading.Event(), []

    class Slow:
        def __del__(self):
            collecting.set()
            time.sleep(1.5)

    def collect():
        slow = Slow()
        slow.itself = slow
        del slow
        gc.collect()

    with contextlib.suppress(ds.DevStreamsError):
        while True:
            cycle.append(ds.Stream())
    taken = {stream.pack() for stream in cycle}
    (collector := threading.Thread(target=collect)).start()
    assert collecting.wait(30)
    cycle.append(cycle)
    del cycle
    assert ds.Stream().pack() in taken
    collector.join()
