"""The planner is pure, so a GPU's limits can be put to it on any machine."""

from hypothesis import given, settings
from hypothesis import strategies as st

from devstreams._copies.planner import Content, Reach, plan, plan_blocks
from devstreams._core.strides import Axis, Layout, merged
from devstreams.backends.base import D2D, D2H, H2D, Limits

DMA = frozenset({H2D, D2H, D2D})
GPU = Limits(DMA, DMA, DMA, DMA, max_pitch=(1 << 31) - 1, operators=True, pageable=True)


def best(width, rows, pitch, limits=GPU):
    layout = Layout(width, (Axis(rows, width, pitch),))
    return plan(layout, H2D, 16, Content.BYTES, limits, Reach.DIRECT).methods[0]


@settings(derandomize=True, deadline=None, database=None)
@given(
    width=st.integers(0, 1 << 33),
    axes=st.lists(
        st.tuples(st.integers(0, 1 << 20), st.integers(0, 9), st.integers(0, 1 << 34)), max_size=6
    ),
    kind=st.sampled_from(sorted(DMA)),
    limits=st.sampled_from([GPU, GPU._replace(kernel=frozenset()), Limits(DMA)]),
)
def test_pinned_memory_always_has_a_method_that_does_not_block(width, axes, kind, limits):
    reach, nested = width, []
    for length, gap, src in axes if width else ():
        nested.append(Axis(length, reach + gap, src))
        reach = (reach + gap) * max(1, length)
    layout = merged(width, nested, by_src=kind == H2D)
    single = plan(layout, kind, 16, Content.BYTES, limits, Reach.DIRECT)
    assert not single.blocking
    assert not plan_blocks(single, 100, 1000, limits, 1).blocking


def test_narrow_rows_are_kept_from_the_pitched_call():
    assert best(1024, 1 << 15, 2048) == "pitched"
    assert best(1, 1 << 20, 2) == "kernel"
    assert best(1, 1 << 20, 2, GPU._replace(kernel=frozenset())) == "bounced"


def test_a_pitch_that_the_driver_refuses_or_is_slow_on_is_avoided():
    assert best(4096, 1000, 1 << 31) != "pitched"
    assert best(4096, 1000, 8193) == "pitched"
    assert best(4096, 1000, 8193, GPU._replace(fast_pitch=4)) != "pitched"
