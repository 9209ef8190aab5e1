"""`timeline`. Stalls are never shorter than asked, so they give lower bounds that always hold."""

import json
import re
import threading

import pytest
import torch

import devstreams as ds

STALL = 0.05
STALL_MS = STALL * 1e3 * 0.99


def busy_for_a_while():
    ds.testing.stall(ds.current_stream(), STALL)


def test_blocks_forks_and_copies_are_timed_on_their_streams(ds_stream, full):
    main, other, x = ds.current_stream(), ds.Stream(), full(1)
    with ds.timeline() as t:
        with main:
            busy_for_a_while()
        ds.fork(ds_stream, busy_for_a_while).join()
        ds.copy(torch.empty_like(x), x, stream=other)
    block, _, fork, _, copy = t.spans
    assert [(span.stream, span.name) for span in t.spans] == [
        (main, "with"),
        (main, "stall"),
        (ds_stream, "busy_for_a_while"),
        (ds_stream, "stall"),
        (other, "copy"),
    ]
    assert 0 == block.start < block.end <= fork.start + 0.01 < fork.end <= copy.start + 0.02
    assert min(t.busy(main), t.busy(ds_stream)) >= STALL_MS
    assert t.duration == copy.end
    assert t.overlap < 0.05


def test_streams_that_run_at_once_overlap(ds_stream):
    other = ds.Stream()
    ds.testing.stall(ds_stream, 0)  # A kernel's first launch waits for other streams.
    with ds.timeline() as t:
        thread = threading.Thread(target=ds.testing.stall, args=(other, 4 * STALL))
        thread.start()
        thread.join()
        ds.testing.stall(ds_stream, STALL)
    assert STALL_MS / 2 <= t.overlap <= t.busy(ds_stream) + 1e-6
    assert t.duration < t.busy(other) + t.busy(ds_stream)


@pytest.mark.parametrize("wait", ["wait_stream", "wait_event", "join", "nested block"])
def test_a_stream_that_waits_is_not_busy(ds_stream, wait):
    with ds.timeline() as t, ds.current_stream() as main:
        if wait == "join":
            ds.fork(ds_stream, busy_for_a_while).join()
        elif wait == "nested block":
            with ds_stream:
                busy_for_a_while()
        else:
            ds.testing.stall(ds_stream, STALL)
            getattr(main, wait)(ds_stream if wait == "wait_stream" else ds_stream.record_event())
    assert t.duration >= STALL_MS / 2
    assert t.busy(main) < t.duration / 2


def test_it_adds_no_ordering(ds_stream, full):
    x, y, other = full(1), full(0), ds.Stream()
    ds.copy(y, x, stream=other).synchronize()
    with ds.timeline():
        ds.testing.stall(ds_stream, 0.5)
        stalled = ds.copy(torch.empty_like(x), x, stream=ds_stream)
        ds.copy(y, x, stream=other).synchronize()
    assert not stalled.query()


@pytest.mark.ds_no_race_check("racy on purpose")
def test_it_hides_no_race_from_the_checker(ds_stream, full):
    x = full(1)
    with ds.check_races():
        with ds.timeline() as t, ds_stream:
            x.fill_(2)
        assert len(t.spans) == 1
        with pytest.raises(ds.RaceError):
            x + 1


def test_printing_draws_a_row_for_each_stream(ds_device, ds_stream):
    with ds.timeline() as t:
        with ds.default_stream():
            busy_for_a_while()
        ds_stream.wait_stream(ds.default_stream())
        with ds_stream:
            busy_for_a_while()
    scale, first, second, overlap, legend = str(t).splitlines()
    assert legend.startswith("# mostly busy   : partly busy")
    assert scale.endswith(f"{t.duration:.2f} ms")
    assert re.fullmatch(rf"{ds_device} default *\|#+:? +\|  busy [\d.]+ ms \(\d+%\)", first)
    assert re.match(rf"{ds_device} {ds_stream.stream_id:#x} *\| +:?#+\|", second)
    assert f"busy {t.busy(ds_stream):.2f} ms" in second
    assert overlap.startswith("overlap 0.0")


def test_the_trace_has_a_named_track_for_each_stream(ds_device, ds_stream, tmp_path):
    def work():
        busy_for_a_while()

    work.__name__ = name = 'quotes", \\ and\n\x00\x1b[2Jünïcode'
    with ds.timeline() as t:
        ds.fork(ds_stream, work).join()
    t.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    names = {event["name"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert names["process_name"] == str(ds_device)
    assert f"{ds_stream.stream_id:#x}" in names["thread_name"]
    outer, inner = (event for event in events if event["ph"] == "X")
    assert (outer["name"], inner["name"]) == (name, "stall")
    assert len({(event["pid"], event["tid"]) for event in events}) == 1
    assert outer["ts"] <= inner["ts"] < inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
    assert inner["dur"] >= STALL_MS * 1e3


def test_slices_nest_when_two_threads_share_a_stream(ds_stream, tmp_path):
    """Perfetto drops a slice that begins inside another and ends after it."""
    inside, may_leave = threading.Event(), threading.Event()

    def second():
        busy_for_a_while()
        inside.set()
        assert may_leave.wait(5)
        busy_for_a_while()

    thread = threading.Thread(target=lambda: ds.fork(ds_stream, second).join())
    with ds.timeline() as t:
        with ds_stream:
            busy_for_a_while()
            thread.start()
            assert inside.wait(5)
        may_leave.set()
        thread.join()
    t.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    events = [event for event in events if event["ph"] == "X"]
    slices = [(round(e["ts"] * 1e3), round((e["ts"] + e["dur"]) * 1e3)) for e in events]
    assert not [(a, b) for a in slices for b in slices if a[0] < b[0] < a[1] < b[1]]
    (span,) = (span for span in t.spans if span.name == "second")
    shown = sum(event["dur"] for event in events if event["name"] == "second") / 1e3
    assert shown == pytest.approx(span.end - span.start, abs=0.01)


def test_a_block_that_outlives_one_recording_is_not_timed_in_the_next(ds_stream):
    t = ds.timeline().__enter__()
    with ds_stream:
        t.__exit__(None, None, None)
    ds_stream.synchronize()
    with t, ds.current_stream() as main:
        pass
    assert [span.stream for span in t.spans] == [ds_stream, main]


def test_many_spans_are_all_kept(ds_stream):
    with ds.timeline() as t:
        for _ in range(600):
            with ds_stream:
                pass
    assert len(t.spans) == 600


def test_only_what_is_inside_is_timed(ds_stream):
    t = ds.timeline()
    with ds_stream:
        t.__enter__()
    with pytest.raises(RuntimeError, match="already recording"), t:
        pass
    t.__exit__(None, None, None)
    with ds_stream:
        pass
    assert (t.spans, t.duration, t.overlap, t.busy(ds_stream)) == ([], 0, 0, 0)
    assert "no `with` statement" in str(t)


def test_a_block_that_raises_is_timed(ds_stream):
    with pytest.raises(ZeroDivisionError), ds.timeline() as t:
        ds.fork(ds_stream, divmod, 1, 0)
    assert [span.name for span in t.spans] == ["divmod"]


def test_a_graph_capture_is_left_alone(ds_stream, full, capture):
    x = full(1)
    with ds.timeline() as t:
        with capture() as graph:
            y = ds.fork(ds_stream, torch.add, x, 1).join()
        with ds.current_stream():
            graph.replay()
    assert y.tolist() == [2] * 1024
    assert [span.name for span in t.spans] == ["with"]
