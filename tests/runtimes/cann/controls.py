"""What tests can ask of the simulated runtime. On real hardware, a test that asks is skipped."""

import contextlib
import ctypes

import pytest

NOT_SUPPORTED = 207000


def simulator():
    library = ctypes.CDLL("libascendcl.so")
    if not hasattr(library, "simSetTaskQueueLag"):
        pytest.skip("needs the simulated CANN runtime")
    return library


def has_graphs():
    """Whether the chip, real or simulated, can capture graphs."""
    exchange, mode = ctypes.CDLL("libascendcl.so").aclmdlRICaptureThreadExchangeMode, ctypes.c_int()
    exchange(ctypes.byref(mode))
    return exchange(ctypes.byref(mode)) != NOT_SUPPORTED


@contextlib.contextmanager
def lagging_task_queue(seconds, devices=(0, 1)):
    """Each call that these devices' task queues start meanwhile reaches the runtime this late."""
    set_lag = simulator().simSetTaskQueueLag
    previous = {device: set_lag(device, int(seconds * 1e6)) for device in devices}
    try:
        yield
    finally:
        for device, lag in previous.items():
            set_lag(device, lag)
