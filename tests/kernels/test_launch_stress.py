"""Launches among the streams, forks, copies and callbacks of many threads."""

import torch
from test_stress import SIZE, check_eight_threads

import devstreams as ds


def test_eight_threads_that_launch_get_right_values(load, full, ds_backend, ds_device, caplog):
    launch = load("affine")[SIZE // 256]
    zeros = full(0, SIZE)

    def double(x):
        side = ds.Stream(ds_device)
        (once,) = launch(x, 1.0, zeros, 0, torch.empty_like(x), 0, SIZE)
        (twice,) = launch(once, 2.0, zeros, 0, torch.empty_like(x), 0, SIZE, stream=side)
        ds.current_stream(ds_device).wait_stream(side)
        return twice

    check_eight_threads(ds_backend, ds_device, caplog, double=double)
