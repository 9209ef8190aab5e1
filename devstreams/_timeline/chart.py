"""`Timeline`: the figures, the drawing and the trace that are made from timed spans."""

from __future__ import annotations

import heapq
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from typing_extensions import Self

from devstreams._core.eager import eager
from devstreams._core.observer import observers
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._timeline.recorder import Recorder, Span

Interval: TypeAlias = tuple[float, float]

_COLUMNS = 50
# A remainder this short is below the resolution of device events.
_SLIVER_NS = 500


class Timeline:
    """What `timeline()` returns. Times are in milliseconds, and reading one waits for the work."""

    def __init__(self) -> None:
        self._recorder = Recorder()

    @eager
    def __enter__(self) -> Self:
        if self._recorder in observers:
            raise RuntimeError("this timeline is already recording")
        observers.append(self._recorder)
        return self

    @eager
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._recorder not in observers:
            raise RuntimeError("this timeline is not recording")
        observers.remove(self._recorder)
        self._recorder.close()

    @property
    def spans(self) -> list[Span]:
        """Each stretch of work as `(stream, name, start, end)`, by its start. The first is at 0."""
        spans = sorted(self._recorder.spans(), key=lambda span: (span.start, -span.end))
        zero = spans[0].start if spans else 0.0
        return [span._replace(start=span.start - zero, end=span.end - zero) for span in spans]

    @property
    def duration(self) -> float:
        """From the start of the first span to the end of the last."""
        return max((span.end for span in self.spans), default=0.0)

    @property
    def overlap(self) -> float:
        """How long two or more streams were busy at once."""
        return _overlap(_busy(self.spans).values())

    def busy(self, stream: StreamLike) -> float:
        """How long `stream` had timed work."""
        return _length(_busy(self.spans).get(as_stream(stream), ()))

    def __repr__(self) -> str:
        if self._recorder in observers:  # A debugger that shows it must not wait for the device.
            return "<timeline, recording>"
        return str(self)

    def __str__(self) -> str:
        rows = _busy(self.spans)
        if not rows:
            return "timeline: no `with` statement, fork, copy or launch was timed"
        total = max(row[-1][1] for row in rows.values()) or math.ulp(0)
        width = max(len(_label(stream)) for stream in rows)

        def share(time: float) -> str:
            return f"{time:.2f} ms ({time / total:.0%})"

        lines = [f"{'':{width}}  0{f'{total:.2f} ms':>{_COLUMNS + 1}}"]
        for stream, row in rows.items():
            bar = _bar(row, total)
            lines.append(f"{_label(stream):{width}}  |{bar}|  busy {share(_length(row))}")
        lines.append(f"overlap {share(_overlap(rows.values()))}")
        lines.append("# mostly busy   : partly busy   blank: idle or waiting")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes Chrome's trace format, which Perfetto opens: a process for each device."""
        target, spans = Path(path), self.spans
        events: list[dict[str, Any]] = []
        processes: dict[object, int] = {}
        tracks: dict[Stream, dict[str, int]] = {}
        for stream in _busy(spans):
            process = processes.setdefault(stream.device, len(processes) + 1)
            track = tracks[stream] = {"pid": process, "tid": len(tracks) + 1}
            for kind, name in (("process_name", stream.device), ("thread_name", _label(stream))):
                events.append({"ph": "M", "name": kind, "args": {"name": str(name)}, **track})
        for (stream, name, _, _), first, last in _nested(spans):
            times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
            events.append({"ph": "X", "name": str(name), **times, **tracks[stream]})
        target.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), "utf-8")


@eager
def timeline() -> Timeline:
    """`with timeline() as t:` times `with stream:` scopes, forks, copies and launches.

    It watches every thread, uses device events and adds no ordering. `print(t)` draws one row for
    each stream, and `t.save(path)` writes a trace for Perfetto. Both wait for the timed work.
    """
    return Timeline()


def _label(stream: Stream) -> str:
    return f"{stream.device} " + (f"{stream.stream_id:#x}" if stream.stream_id else "default")


def _nested(spans: list[Span]) -> Iterator[tuple[Span, int, int]]:
    """Each span with its times in nanoseconds, cut where it outlasts one that it began in.

    Perfetto drops a slice that does not nest. Two threads on one stream make such spans, and so
    does a device's rounding of times.
    """
    queue = [(round(span.start * 1e6), -round(span.end * 1e6), i) for i, span in enumerate(spans)]
    heapq.heapify(queue)
    open_ends: dict[Stream, list[int]] = {}
    while queue:
        first, negated, position = heapq.heappop(queue)
        last, ends = -negated, open_ends.setdefault(spans[position].stream, [])
        while ends and ends[-1] <= first:
            ends.pop()
        if ends and last > ends[-1]:
            if last - ends[-1] > _SLIVER_NS:
                heapq.heappush(queue, (ends[-1], negated, position))
            last = ends[-1]
        ends.append(last)
        yield spans[position], first, last


def _busy(spans: Iterable[Span]) -> dict[Stream, list[Interval]]:
    """Each stream's busy intervals, from spans in order. Those that touch are merged."""
    rows: dict[Stream, list[Interval]] = {}
    for stream, _, start, end in spans:
        row = rows.setdefault(stream, [])
        if row and start <= row[-1][1]:
            row[-1] = row[-1][0], max(row[-1][1], end)
        else:
            row.append((start, end))
    order = sorted(rows, key=lambda stream: (str(stream.device), stream.stream_id != 0))
    return {stream: rows[stream] for stream in order}


def _length(row: Iterable[Interval]) -> float:
    return math.fsum(end - start for start, end in row)


def _overlap(rows: Iterable[list[Interval]]) -> float:
    edges = [edge for row in rows for start, end in row for edge in ((start, 1), (end, -1))]
    total, busy, previous = 0.0, 0, 0.0
    for time, change in sorted(edges):
        if busy > 1:
            total += time - previous
        busy, previous = busy + change, time
    return total


def _bar(row: Iterable[Interval], total: float) -> str:
    """`#` for a column that is mostly busy, and `:` for one with less work in it."""
    filled = [0.0] * _COLUMNS
    for start, end in row:
        left, right = start / total * _COLUMNS, end / total * _COLUMNS
        for column in range(int(left), min(math.ceil(right), _COLUMNS)):
            filled[column] += min(right, column + 1) - max(left, column)
    return "".join("#" if part >= 0.5 else ":" if part > 0 else " " for part in filled)
