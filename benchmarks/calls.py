"""The host's cost of each core call on a GPU, beside torch's: `python -m benchmarks.calls`."""

import statistics
import time
import timeit
from textwrap import indent

import torch

import devstreams as ds

# Short turns: a shared host changes speed by half within milliseconds.
ROUNDS, CALLS = 75, 200

CUDA_FORK = """
current = torch.cuda.current_stream()
cuda.wait_stream(current)
with torch.cuda.stream(cuda):
    result = {fn}(x)
x.record_stream(cuda)
current.wait_stream(cuda)
"""
GENERIC_FORK = """
current = torch.accelerator.current_stream()
generic.wait_stream(current)
with generic:
    result = {fn}(x)
x.record_stream(generic)
current.wait_stream(generic)
"""
GUARD_RESULT = "result.record_stream(current)"

# Our statement, and for each peer its name and its statement.
CASES = {
    "fork + join": (
        "ds.fork(ours, consume, x).join()",
        ("torch.accelerator", GENERIC_FORK.format(fn="consume")),
        ("torch.cuda", CUDA_FORK.format(fn="consume")),
    ),
    "fork + join, tensor result": (
        "ds.fork(ours, produce, x).join()",
        ("torch.accelerator", GENERIC_FORK.format(fn="produce") + GUARD_RESULT),
    ),
    "fork + join, 100 operators": (
        "ds.fork(ours, work, x).join()",
        ("torch.cuda", CUDA_FORK.format(fn="work") + GUARD_RESULT),
    ),
    "fork + join, 50 layers": (
        "with torch.no_grad(): ds.fork(ours, layers, x).join()",
        ("torch.cuda", "with torch.no_grad():" + indent(CUDA_FORK.format(fn="layers"), " ")),
    ),
    "fork + join, 50 layers with gradients": (
        "ds.fork(ours, layers, x).join()",
        ("torch.cuda", CUDA_FORK.format(fn="layers")),
    ),
    "current_stream()": (
        "ds.current_stream()",
        ("torch.accelerator", "torch.accelerator.current_stream()"),
    ),
    "with s:": (
        "with ours: pass",
        ("torch.cuda.stream(s)", "with torch.cuda.stream(cuda): pass"),
        ("torch's with s:", "with cuda: pass"),
    ),
    "with ds.stream(s):": (
        "with ds.stream(ours): pass",
        ("torch.cuda.stream(s)", "with torch.cuda.stream(cuda): pass"),
    ),
    "wait_stream": (
        "ours.wait_stream(ours2)",
        ("torch.Stream", "generic.wait_stream(generic2)"),
        ("torch.cuda", "cuda.wait_stream(cuda2)"),
    ),
    "raw_alloc + raw_delete": (
        "ds.raw_delete(ds.raw_alloc(4096))",
        (
            "torch.cuda",
            "torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(4096))",
        ),
    ),
    "query": ("ours.query()", ("torch.cuda", "cuda.query()")),
    "Event.query, done": ("event.query()", ("torch.cuda", "cuda_event.query()")),
    "Event.record + query": (
        "event.record(ours); event.query()",
        ("torch.cuda", "cuda_event.record(cuda); cuda_event.query()"),
    ),
    "record_event": ("ours.record_event()", ("torch.cuda", "cuda.record_event()")),
    "device guard": (
        "with ds.device(0): pass",
        ("torch.cuda", "with torch.cuda.device(0): pass"),
    ),
    "hash": ("hash(ours)", ("torch.cuda", "hash(cuda)")),
}


def microseconds(statements, scope):
    """The median cost of each statement. They take turns, so that drift touches them alike."""
    timers = [timeit.Timer(statement, globals=scope) for statement in statements]
    samples = [[] for _ in timers]
    count = 2 if "work" in statements[0] or "layers" in statements[0] else CALLS
    for _ in range(ROUNDS + 1):
        for timer, times in zip(timers, samples, strict=True):
            torch.cuda.synchronize()
            times.append(timer.timeit(count) / count * 1e6)
    return [statistics.median(times[1:]) for times in samples]


def work(x):
    for _ in range(50):
        x = (x * x).add_(1)
    return x


def make_scope():
    scope = {"ds": ds, "torch": torch, "x": torch.ones(1024, device="cuda")}
    for suffix in ("", "2"):
        scope["ours" + suffix] = ds.Stream()
        scope["cuda" + suffix] = torch.cuda.Stream()
        scope["generic" + suffix] = torch.Stream("cuda")
    pairs = [(torch.nn.Linear(1024, 1024), torch.nn.Tanh()) for _ in range(50)]
    scope["layers"] = torch.nn.Sequential(*sum(pairs, ())).cuda()
    with scope["ours"]:
        made = torch.ones(1024, device="cuda")
    scope["event"], scope["cuda_event"] = scope["ours"].record_event(), scope["cuda"].record_event()
    return scope | {"consume": lambda x: None, "produce": lambda x: made, "work": work}


def calls():
    scope = make_scope()
    print("| Call | Ours, µs | Peer | Peer, µs | Speed-up |\n" + "| --- " * 5 + "|")
    for name, (statement, *peers) in CASES.items():
        ours, *theirs = microseconds([statement, *(peer[1] for peer in peers)], scope)
        for (peer, _), cost in zip(peers, theirs, strict=True):
            print(f"| {name} | {ours:.2f} | {peer} | {cost:.2f} | {cost / ours:.2f}x |")


def waits():
    """How long each `synchronize` takes to return, from the start of the same work."""
    stream = ds.Stream()
    theirs = torch.cuda.ExternalStream(stream.native_handle)
    print("\n| Work, s | Torch, µs | Ours later by, µs |\n" + "| --- " * 3 + "|")
    for seconds, rounds in (
        (0, 200),
        (1e-4, 200),
        (1e-3, 50),
        (0.01, 15),
        (0.02, 9),
        (0.1, 3),
        (1, 1),
    ):
        samples = [[], []]
        for _ in range(rounds):
            for waiter, times in zip((stream, theirs), samples, strict=True):
                if seconds:
                    ds.testing.stall(stream, seconds)
                start = time.perf_counter()
                waiter.synchronize()
                times.append((time.perf_counter() - start) * 1e6)
        ours, peer = map(statistics.median, samples)
        print(f"| {seconds:g} | {peer:.0f} | {ours - peer:.1f} |")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    calls()
    waits()
