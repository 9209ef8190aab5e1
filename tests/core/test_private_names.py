"""What happens when a release of torch moves one of the private names that we use."""

import pytest
import torch

import devstreams as ds

MAIN = "import runpy; runpy.run_module('devstreams', run_name='__main__')"

# We find them all through `resolve_name`, so this hides them from us, and not from torch itself.
WITHOUT = """
import pkgutil, re, sys, torch
find = pkgutil.resolve_name

def resolve_name(path):
    if path.startswith("torch") and re.search(sys.argv[1], path):
        raise AttributeError(path)
    return find(path)

pkgutil.resolve_name = resolve_name
import devstreams as ds
"""
STREAMS = """
device = sys.argv[2]
side, host = ds.Stream(device), ds.empty_pinned(4, 8, device=device).fill_(2)
x = torch.zeros(4, 4, device=device)
ds.raw_delete(ds.raw_alloc(64, side))
ds.copy(x, host[:, :4], stream=side).wait()
with side, ds.device(device):
    assert ds.current_stream(device) == side
(y,) = ds.prefetch([ds.fork(side, torch.add, x, x).join()], device)
print(y.sum().item())
"""


def test_this_torch_has_them_all(run_python):
    assert "torch has no" not in run_python(MAIN, "info")


@pytest.mark.ds_backends("cpu", "cuda")
def test_streams_copies_and_forks_need_none_of_them(ds_device, run_python):
    assert run_python(WITHOUT + STREAMS, ".", str(ds_device)) == "64.0"


@pytest.mark.parametrize(
    ("name", "use", "feature"),
    [
        ("_current_graph_task_id", "ds.check_races()", "check_races"),
        ("_dispatch_call_boxed", "ds.boxed.call", "devstreams.boxed"),
    ],
)
def test_a_feature_that_is_lost_says_so(run_python, name, use, feature):
    program = f"try: {use}\nexcept ds.DevStreamsError as error: print(error)\n"
    lines = run_python(WITHOUT + STREAMS + program, name, "cpu").splitlines()
    assert lines == [
        "64.0",
        f"{feature} cannot be used: torch {torch.__version__} has no torch._C:{name}",
    ]


def test_info_lists_what_is_missing(run_python):
    report = run_python(f"{WITHOUT}ds.Stream\nsys.argv[1] = 'info'\n{MAIN}", "_increment_version")
    assert "torch has no torch._C:_increment_version, so a slower public call stands in" in report


@pytest.mark.parametrize("kind", ["stream", "event"])
def test_dynamo_still_reaches_the_hook_that_keeps_it_out_of_our_objects(ds_stream, full, kind):
    """Without the hook it would compile this, and take the object for one of torch's own."""
    ours = ds_stream if kind == "stream" else ds_stream.record_event()
    assert isinstance(ours, ds.Stream | ds.Event)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, it: (x + 1, it), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="order work outside of compiled graphs"):
        compiled(full(1), ours)
