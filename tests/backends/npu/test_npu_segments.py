"""Expandable segments, whose memory is mapped in pieces and unmapped while their addresses stay."""

import pytest

pytestmark = pytest.mark.ds_backends("npu")

PRELUDE = """
        import torch, devstreams as ds
        from devstreams.testing import stall
        side, size = ds.Stream(), 6 << 20
        first = torch.empty(size, device="npu")
        assert all(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
"""


@pytest.fixture
def run(run_python):
    setting = "expandable_segments:True"
    return lambda program: run_python(PRELUDE + program, PYTORCH_NPU_ALLOC_CONF=setting)


def test_copies_cross_the_pieces_of_a_segment(run):
    program = """
        host, back = ds.empty_pinned(size).normal_(), ds.empty_pinned(size).zero_()
        ds.copy(first, host, stream=side).wait()
        ds.copy(back.view(96, -1)[:, 8:], first.view(96, -1)[:, 8:], stream=side).synchronize()
        print(torch.equal(back.view(96, -1)[:, 8:], host.view(96, -1)[:, 8:]))
    """
    assert run(program) == "True"


def test_a_dropped_source_is_not_unmapped_under_its_copy(run):
    program = """
        host = ds.empty_pinned(size).zero_()
        first.fill_(3)
        stall(side, 0.3)
        done = ds.copy(host, first, stream=side)
        del first
        other = torch.zeros(size, device="npu")
        torch.npu.empty_cache()
        done.synchronize()
        print(host.unique().tolist())
    """
    assert run(program) == "[3.0]"


def test_a_loop_that_waits_reuses_its_memory_as_the_segment_grows(run):
    program = """
        host, reserved = ds.empty_pinned(size), []
        stall(side, 0.5)
        for _ in range(12):
            ds.copy(host, torch.empty(size, device="npu"), stream=side).wait()
            reserved.append(torch.npu.memory_reserved())
        print(reserved[-1] - reserved[0] <= 2 * 4 * size)
    """
    assert run(program) == "True"
