"""Pushes a batch through layers that live in host memory, uploading one while another computes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch

import devstreams as ds

_LAYERS = 32
_ROUNDS = 5
# With fewer, a CPU's product is bound by memory, which the copies need too.
_FEWEST_ROWS = 4


class Model:
    """A stack of square layers, of which two fit on the device."""

    def __init__(self, device: torch.device, width: int) -> None:
        self.device = device
        self.side = ds.Stream(device)
        self.slots = [torch.zeros(width, width, device=device) for _ in range(2)]
        self.weights = [ds.empty_pinned(width, width, device=device) for _ in range(_LAYERS)]
        base = torch.randn(width, width, generator=torch.Generator().manual_seed(0)) / width**0.5
        for shift, weight in enumerate(self.weights):
            weight.copy_(base.roll(shift, 0))

    def serial(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            ds.copy(self.slots[0], weight)
            x = torch.tanh(x @ self.slots[0])
        return x

    def overlapped(self, x: torch.Tensor) -> torch.Tensor:
        ready = ds.copy(self.slots[0], self.weights[0], stream=self.side)
        for layer in range(_LAYERS):
            ready.wait()
            if layer + 1 < _LAYERS:
                # `stream=` runs after the queued work, so after the last layer that read this slot.
                slot = self.slots[(layer + 1) % 2]
                ready = ds.copy(slot, self.weights[layer + 1], stream=self.side)
            x = torch.tanh(x @ self.slots[layer % 2])
        return x

    def copies_alone(self) -> None:
        for layer, weight in enumerate(self.weights):
            ds.copy(self.slots[layer % 2], weight, stream=self.side)

    def compute_alone(self, x: torch.Tensor) -> None:
        for layer in range(_LAYERS):
            x = torch.tanh(x @ self.slots[layer % 2])

    def milliseconds(self, job: Callable[[], object], rounds: int = _ROUNDS) -> float:
        """The best of several rounds."""
        backend, times = self.side.backend, []
        for _ in range(rounds):
            backend.synchronize(self.device)
            start = time.perf_counter()
            job()
            backend.synchronize(self.device)
            times.append(time.perf_counter() - start)
        return min(times) * 1e3

    def batch(self, rows: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(1)
        return torch.randn(rows, len(self.slots[0]), generator=generator).to(self.device)

    def balanced_batch(self, copies: float) -> torch.Tensor:
        """A batch that takes about as long to compute as the weights take to upload."""
        rows = _FEWEST_ROWS
        while True:
            compute = self.milliseconds(functools.partial(self.compute_alone, self.batch(rows)), 2)
            if compute > copies / 2:
                rows = max(_FEWEST_ROWS, round(rows * copies / compute))
                return self.batch(rows if rows < 64 else rows // 8 * 8)
            rows *= 2


def run(device: str | None, width: int | None = None) -> int:
    with ds.device(device), ds.current_stream(device) as main:
        on_host = main.backend.is_host
        if on_host:  # One core computes and one copies, as a device's two engines do.
            torch.set_num_threads(1)
        model = Model(main.device, width or (1024 if on_host else 4096))
        copies = model.milliseconds(model.copies_alone)
        x = model.balanced_batch(copies)
        compute = model.milliseconds(lambda: model.compute_alone(x))
        serial = model.milliseconds(lambda: model.serial(x))
        overlapped = model.milliseconds(lambda: model.overlapped(x))
        same = torch.equal(model.overlapped(x).cpu(), model.serial(x).cpu())
        with ds.timeline() as timeline, main:
            model.overlapped(x)

    megabytes = model.weights[0].nbytes >> 20
    print(f"backend     {main.backend.name} ({main.backend.device_name(main.device_index)})")
    print(f"model       {_LAYERS} layers of {megabytes} MiB in host memory, a batch of {len(x)}")
    print(f"serial      {serial:.1f} ms (copies alone {copies:.1f}, compute alone {compute:.1f})")
    print(
        f"overlapped  {overlapped:.1f} ms ({overlapped / serial:.2f} of the serial time, "
        f"{overlapped / max(copies, compute):.2f} of the longer part)"
    )
    print(f"result      {'matches' if same else 'DIFFERS FROM'} the serial run")
    print(f"\n{timeline}")
    if on_host:
        print(
            "\nOn the CPU, copies and compute share one memory bus and the caches, and each needs a"
            "\nfree core. So overlap may gain little here, or lose. An accelerator copies with a"
            "\nseparate engine."
        )
    return 0 if same else 1
