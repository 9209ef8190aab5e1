"""Ctrl-C at any moment leaves the library working."""

import pytest

PROGRAM = """
import random, signal, sys, threading, torch, devstreams as ds

def interrupt(*_):
    frame = sys._getframe(1)
    while frame and frame.f_code.co_name != "__del__":  # Python discards an exception there.
        frame = frame.f_back
    if frame:
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
    else:
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
device = sys.argv[1]
outer, side, host = ds.Stream(device), ds.Stream(device), ds.empty_pinned(1 << 18, device=device)
x, choose = torch.ones(1 << 18, device=device), random.Random(0)

def blocks():
    with side, ds.device(device):
        pass

def copies():
    ds.copy(host, x, stream=side)
    ds.record_stream(host, side)

step = globals()[sys.argv[2]]
step()
for _ in range(300):
    try:
        with outer:
            signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-4, 5e-4))
            while True:
                step()
    except KeyboardInterrupt:
        assert ds.current_stream(device) == ds.default_stream(device)
    side.synchronize(timeout=60)
called = threading.Event()
ds.copy(host, x, stream=side).add_done_callback(lambda event: called.set())
print(called.wait(60), host.unique().tolist())
"""


@pytest.mark.parametrize("step", ["blocks", "copies"])
def test_interrupts_at_random_moments(ds_device, run_python, step):
    assert run_python(PROGRAM, str(ds_device), step) == "True [1.0]"
