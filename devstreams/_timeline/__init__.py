"""`timeline`. Its machinery is imported when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devstreams._core.eager import eager

if TYPE_CHECKING:
    from devstreams._timeline.chart import Timeline


@eager
def timeline() -> Timeline:
    """`with timeline() as t:` times `with` blocks, forks, copies and launches, on every thread.

    It uses device events and adds no ordering. `print(t)` draws one lane per stream, and
    `t.save(path)` writes a trace for Perfetto. Both first wait for the work that was timed.
    """
    from devstreams._timeline.chart import Timeline

    return Timeline()
