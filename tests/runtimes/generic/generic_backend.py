"""A backend on torch's generic calls, as the manual writes one. It is a pytest plugin."""

import contextlib
import ctypes
import math

import torch

import devstreams as ds
from devstreams.backends import base

runtime = ctypes.CDLL("libascendcl.so")


class GenericStream(ds.Stream, torch.npu.Stream):
    backend_name = "generic"

    def _read_handle(self):
        return self.npu_stream

    def _wait(self, event):
        if event.device.index != self.device_index:  # CANN may skip a wait for another device.
            torch.Event.synchronize(event)
        super()._wait(event)

    def _stall(self, seconds):
        handle, sleep = ctypes.c_void_p(self.npu_stream), ctypes.CDLL(None).usleep
        with self.backend.selected(self.pack()):
            runtime.aclrtLaunchHostFunc(handle, sleep, math.ceil(seconds * 1e6))


class GenericBackend(base.Backend):
    name = "generic"
    device_type = "npu"
    stream_class = GenericStream
    event_class = ds.Event

    @contextlib.contextmanager
    def polling(self):
        relaxed = ctypes.byref(ctypes.c_int(2))
        runtime.aclmdlRICaptureThreadExchangeMode(relaxed)
        try:
            yield
        finally:
            runtime.aclmdlRICaptureThreadExchangeMode(relaxed)


ds.register_backend(GenericBackend())
