"""The host's cost of each core call on an NPU, beside torch_npu's.

Without hardware: `tests/runtimes/cann/run python -m benchmarks.npu_calls`.
"""

import statistics
import timeit

import torch

import devstreams as ds

ROUNDS, CALLS = 15, 1000

FORK = """
current = torch.npu.current_stream()
theirs.wait_stream(current)
with torch.npu.stream(theirs):
    consume(x)
x.record_stream(theirs)
current.wait_stream(theirs)
"""

# Our statement, and torch_npu's.
CASES = {
    "current_stream()": ("ds.current_stream()", "torch.npu.current_stream()"),
    "with s:": ("with ours: pass", "with torch.npu.stream(theirs): pass"),
    "with ds.stream(s):": ("with ds.stream(ours): pass", "with torch.npu.stream(theirs): pass"),
    "fork + join": ("ds.fork(ours, consume, x).join()", FORK),
    "wait_stream": ("ours.wait_stream(ours2)", "theirs.wait_stream(theirs2)"),
    "record_event": ("ours.record_event()", "theirs.record_event()"),
    "query": ("ours.query()", "theirs.query()"),
    "device guard": ("with ds.device(0): pass", "with torch.npu.device(0): pass"),
}


def main():
    scope = {"ds": ds, "torch": torch, "x": torch.ones(1024, device="npu"), "consume": id}
    for suffix in ("", "2"):
        scope |= {"ours" + suffix: ds.Stream(), "theirs" + suffix: torch.npu.Stream()}
    print(f"{torch.npu.get_device_name()}, torch {torch.__version__}\n")
    print("| Call | Ours, µs | torch_npu, µs | Speed-up |\n" + "| --- " * 4 + "|")
    for name, statements in CASES.items():
        timers = [
            timeit.Timer(statement, torch.npu.synchronize, globals=scope)
            for statement in statements
        ]
        # The two take turns, so that drift touches them alike.
        rounds = [[timer.timeit(CALLS) / CALLS * 1e6 for timer in timers] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
