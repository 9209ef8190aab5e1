"""`check_races` beside `torch.cuda._sanitizer`: `python -m benchmarks.races`.

It times training steps, scores both on the pairs of the test suite, and follows our cost and memory
over 100,000 operators. Torch's detector cannot be switched off, so it has a process of its own.
Without a GPU, only ours runs.
"""

import contextlib
import gc
import io
import itertools
import json
import statistics
import subprocess
import sys
import time

import torch

import devstreams as ds
from tests.races.pairs import PAIRS, Kit

STEPS = 30
# Layers, width and batch.
MODELS = [(16, 256, 64), (4, 2048, 1024)]


def training_step(layers, width, batch):
    device = ds.current_device()
    blocks = [(torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(layers)]
    model = torch.nn.Sequential(*itertools.chain(*blocks)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x = torch.randn(batch, width, device=device)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def milliseconds(step):
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        ds.get_backend().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


@contextlib.contextmanager
def torchs_detector():
    """With no history, as a new process would have."""
    from torch.cuda import _gpu_trace, _sanitizer

    for registry in vars(_gpu_trace).values():
        getattr(registry, "callback_list", []).clear()
    with _sanitizer.CUDASanitizerDispatchMode(), contextlib.redirect_stderr(io.StringIO()):
        yield


def reports(detector, program, fixed):
    vendor = torch.cuda if ds.current_device().type == "cuda" else None
    try:
        with detector():
            program(Kit(ds.current_device(), vendor), fixed)
    except Exception as error:
        if type(error).__name__ not in ("RaceError", "CUDASanitizerErrors"):
            raise
        return True
    finally:
        ds.get_backend().synchronize()
    return False


def measure(who):
    detector = ds.check_races if who == "ours" else torchs_detector
    steps = [training_step(*model) for model in MODELS]
    results = {"before": [milliseconds(step) for step in steps]}
    with detector():
        results["under"] = [milliseconds(step) for step in steps]
    results["after"] = [milliseconds(step) for step in steps]
    results["verdicts"] = {
        name: [reports(detector, pair.program, fixed) for fixed in (False, True)]
        for name, pair in PAIRS.items()
    }
    return results


def compare():
    results = {"ours": measure("ours")}
    if ds.current_device().type == "cuda":
        command = [sys.executable, "-m", "benchmarks.races", "torch"]
        results["torch"] = json.loads(subprocess.check_output(command).splitlines()[-1])
    for position, (layers, width, batch) in enumerate(MODELS):
        print(f"training step, {layers} layers of {width}, batch {batch}")
        for who, result in results.items():
            before, under, after = (result[when][position] for when in ("before", "under", "after"))
            afterwards = f", {after:.2f} afterwards" if who == "ours" else ""
            print(f"  {who:6}{under:7.2f} ms ({before:.2f} unchecked{afterwards})")
        if "torch" in results:
            ratio = results["torch"]["under"][position] / results["ours"]["under"][position]
            print(f"  ours is {ratio:.1f}x faster")
    for needs_us, title in ((False, "torch's calls alone"), (True, "our calls")):
        names = [name for name, pair in PAIRS.items() if pair.needs_us == needs_us]
        print(f"{len(names)} pairs that use {title}")
        for who, result in results.items():
            missed = [name for name in names if not result["verdicts"][name][0]]
            alarms = [name for name in names if result["verdicts"][name][1]]
            print(f"  {who:6}{len(names) - len(missed):3} found, {len(alarms)} false alarms")
            for label, wrong in (("missed", missed), ("false alarms", alarms)):
                if wrong:
                    print(f"    {label}: {', '.join(wrong)}")


def growth():
    """Two streams that the host never waits for, on new tensors and on ever new slices of one."""
    device, side = ds.current_device(), ds.Stream()
    log, weight = torch.zeros(25_000, 8, device=device), torch.ones(8, device=device)
    done = 0
    with ds.check_races():
        for rounds in (100, 2_500, 22_500, 25_000):
            start = time.perf_counter()
            for position in range(done, rounds):
                branch = ds.fork(side, torch.neg, weight * 2)
                log[position].copy_(branch.join())
            each = (time.perf_counter() - start) / (4 * (rounds - done)) * 1e6
            gc.collect()
            if rounds in (2_500, 25_000):
                objects = sys.getallocatedblocks()
                print(f"{4 * rounds:7} operators: {each:.1f} us each, {objects} Python objects")
            done = rounds


if __name__ == "__main__":
    if sys.argv[1:] == ["torch"]:
        print(json.dumps(measure("torch")))
    else:
        print(ds.get_backend().device_name(ds.current_stream().device_index), torch.__version__)
        compare()
        growth()
