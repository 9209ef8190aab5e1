"""Precompiled kernels beside Triton's JIT and other launchers: `python -m benchmarks.kernels`.

It needs an NVIDIA GPU, Triton, CuPy and cuda.core.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl

import devstreams as ds
from devstreams import kernels
from devstreams.kernels._compile.compiler import compile_function

ROUNDS, CALLS = 25, 300


@triton.jit
def three(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)


@triton.jit
def fifteen(a, b, c, d, e, f, g, out, n, p, q, r, s, t, u, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(a + i, i < n) * p + tl.load(b + i, i < n) * q + tl.load(c + i, i < n) * r
    total += tl.load(d + i, i < n) * s + tl.load(e + i, i < n) * t + tl.load(f + i, i < n) * u
    tl.store(out + i, total + tl.load(g + i, i < n), i < n)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def softmax(x, out, row_stride, columns, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    start = tl.program_id(0) * row_stride
    row = tl.load(x + start + i, i < columns, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + start + i, weights / tl.sum(weights, 0), i < columns)


@triton.jit
def matmul(a, b, out, m, n, k, stride_am, stride_ak, stride_bk, stride_bn, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for done in range(0, k, 64):
        inner = done + tl.arange(0, 64)
        left = a + rows * stride_am + inner[None, :] * stride_ak
        right = b + inner[:, None] * stride_bk + columns * stride_bn
        total += tl.dot(
            tl.load(left, (rows < m) & (inner[None, :] < k), other=0.0),
            tl.load(right, (inner[:, None] < k) & (columns < n), other=0.0),
        )
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def export(folder, fn, args, block, examples=()):
    """With the defaults, and a signature read from `args`."""
    types = {torch.float32: "*fp32", torch.float16: "*fp16", int: "i32", float: "fp32"}
    pairs = zip(fn.arg_names, args, strict=False)
    path = folder / f"{fn.__name__}.zip"
    kernels.export(
        path,
        fn,
        signature={name: types[getattr(arg, "dtype", type(arg))] for name, arg in pairs},
        constants={"BLOCK": block},
        targets=["cuda:{}{}".format(*torch.cuda.get_device_capability())],
        outputs=["out"],
        grid=1,
        examples=examples,
    )
    return path


def bare_call(fn, kernel, args):
    """The driver's launch through ctypes, on arguments that are already packed."""
    options = {"signature": kernel.signature, "constants": kernel.constants}
    function = compile_function(fn, kernel.device, **options)
    values = [arg.data_ptr() if torch.is_tensor(arg) else arg for arg in args]
    function.launch(ds.current_stream(), (1, 1, 1), values)
    return function, function._idle_frames[0][1]


def peers(folder, fn, compiled):
    """The other launchers, each with the JIT's binary loaded and its configuration built."""
    import cupy
    from cuda import core
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

    cubin, name = compiled.asm["cubin"], fn.__name__
    module = cupy.cuda.function.Module()
    module.load(cubin)
    device = core.Device()
    device.set_current()
    compiled._cubin_path = str(folder / f"{name}.cubin")
    Path(compiled._cubin_path).write_bytes(cubin)
    static = StaticallyLaunchedCudaKernel(compiled)
    static.load_kernel(0)
    return {
        "cupy": module.get_function(name),
        "module": module,
        "launch": core.launch,
        "Config": core.LaunchConfig,
        "config": core.LaunchConfig(grid=1, block=128),
        "core_stream": device.default_stream,
        "core_kernel": core.ObjectCode.from_cubin(cubin).get_kernel(name),
        "static": static,
        "raw_stream": torch._C._cuda_getCurrentRawStream,
    }


def host_time(folder, fn, tensors, scalars):
    scope = {f"t{index}": torch.randn(1024, device="cuda") for index in range(tensors)}
    args, names = [*scope.values(), *scalars], list(scope)
    typed = {
        f"s{i}": (np.int32 if type(s) is int else np.float32)(s) for i, s in enumerate(scalars)
    }
    kernel = kernels.load(export(folder, fn, args, 1024))
    scope |= peers(folder, fn, fn[(1,)](*args, BLOCK=1024)) | typed
    scope |= {"kernel": kernel, "fn": fn, "np": np, "torch": torch, "side": ds.Stream()}
    scope["whole_grid"] = lambda meta: (1,)
    scope["function"], scope["bare"] = bare_call(fn, kernel, args)

    plain = ", ".join([*names, *map(str, scalars)])
    fresh = plain.replace(names[-1], "torch.empty_like(t0)")
    pointers = ", ".join(f"{name}.data_ptr()" for name in names)
    raw = f"{pointers}, {', '.join(typed)}, 0, 0"
    wrapped = ", ".join(f"np.{type(each).__name__}({each})" for each in typed.values())
    statements = {
        "ours": f"kernel[(1,)]({plain})",
        "JIT": f"fn[(1,)]({plain}, BLOCK=1024)",
        "cuda.core": f"launch(core_stream, config, core_kernel, {raw})",
        "CuPy": f"cupy((1,), (128,), ({raw}))",
        "Inductor's static launcher": f"static.run(1, 1, 1, raw_stream(0), {plain})",
        "cuda.core, grid and scalars per call": (
            "launch(core_stream, Config(grid=1, block=128), core_kernel, "
            f"{pointers}, {wrapped}, 0, 0)"
        ),
        "the driver's call alone": "bare()",
        "ours, stored grid": f"kernel({plain})",
        "ours, stream=": f"kernel[(1,)]({plain}, stream=side)",
        "ours, grid function": f"kernel[whole_grid]({plain})",
        "ours, new output": f"kernel[(1,)]({fresh})",
        "JIT, new output": f"fn[(1,)]({fresh}, BLOCK=1024)",
    }
    timers = {name: timeit.Timer(text, globals=scope) for name, text in statements.items()}
    samples = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            torch.cuda.synchronize()
            samples[name].append(timer.timeit(CALLS) / CALLS * 1e6)
    print(f"\nHost time of a launch with {len(args)} arguments (microseconds, and over ours)")
    ours = statistics.median(samples["ours"])
    for name, times in samples.items():
        print(f"  {name:38}{statistics.median(times):7.2f}{statistics.median(times) / ours:7.2f}x")


def device_microseconds(launches):
    """The median time of each launch. Where a graph lands moves it by 4%, so many take turns."""
    samples = [[] for _ in launches]
    graphs = []
    for _ in range(ROUNDS):
        for launch, times in zip(launches, samples, strict=True):
            launch()
            graph = torch.cuda.CUDAGraph()
            graphs.append(graph)
            with ds.Stream():
                graph.capture_begin()
                for _ in range(50):
                    launch()
                graph.capture_end()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / 50)
    return [statistics.median(times) for times in samples]


def device_cases():
    def vector(n, offset=0):
        return torch.randn(n + offset, device="cuda")[offset:]

    for n in (1 << 16, 1 << 24):
        grid = (n // 1024 + 1,)
        for label, size, offsets in (
            ("aligned", n, (0, 0, 0)),
            ("odd length", n + 3, (0, 0, 0)),
            ("all unaligned", n, (1, 1, 1)),
            ("one unaligned", n, (1, 0, 0)),
        ):
            args = [*(vector(size, offset) for offset in offsets), size]
            yield f"add {n}, {label}", add, grid, args, 1024
    for columns, offset in ((1024, 0), (781, 0), (1024, 1)):
        args = [vector(8192 * columns, offset), vector(8192 * columns), columns, columns]
        yield f"softmax 8192 x {columns}, offset {offset}", softmax, (8192,), args, 1024
    shapes = [(2048, 2048, 2048), (1000, 2048, 2048), (1024, 1000, 1024), (1024, 1024, 1000)]
    shapes += [(1000, 1000, 1024), (1001, 1003, 1005)]
    for (m, n, k), transposed in itertools.product(shapes, (False, True)):
        a, b = vector(m * k).view(m, k).half(), vector(k * n).view(k, n).half()
        b = b.view(n, k).T if transposed else b
        args = [a, b, vector(m * n), m, n, k, *a.stride(), *b.stride()]
        label = f"matmul {m} x {n} x {k}{', transposed' * transposed}"
        yield label, matmul, (-(-m // 64), -(-n // 64)), args, 64


def device_time(folder):
    print("\nDevice time (the JIT's microseconds; ours over it, by default and with examples=)")
    for fn, group in itertools.groupby(device_cases(), lambda case: case[1]):
        cases = list(group)
        *_, args, block = cases[0]
        default = kernels.load(export(folder, fn, args, block))
        fitted = kernels.load(export(folder, fn, args, block, [case[3] for case in cases]))
        for label, _, grid, args, _ in cases:
            launches = partial(fn[grid], *args, BLOCK=block), partial(default[grid], *args)
            jit, ours, exact = device_microseconds([*launches, partial(fitted[grid], *args)])
            print(f"  {label:42}{jit:8.2f}{ours / jit:7.3f}{exact / jit:7.3f}")


FIRST_LAUNCH = """
import time, torch
x = torch.ones(1024, device="cuda")
out = torch.zeros_like(x)
torch.cuda.synchronize()
start = time.perf_counter()
{}
torch.cuda.synchronize()
print(time.perf_counter() - start)
assert out.sum() == 2048
"""
JIT_PROGRAM = "import triton\nimport triton.language as tl\n@triton.jit\n{}\n{}"


def first_launch(folder):
    """From a new process that has its tensors on the GPU, imports included."""
    path = str(folder / "three.zip")
    programs = {
        "ours": f"from devstreams import kernels\nkernels.load({path!r})(x, out, 1024)",
        "JIT, empty cache": JIT_PROGRAM.format(three.src, "three[(1,)](x, out, 1024, BLOCK=1024)"),
    }
    print("\nFirst launch (milliseconds from the first import of ours or Triton's; whole process)")
    root = Path(ds.__file__).parent.parent
    environment = {**os.environ, "TRITON_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(root)}
    for name, program in programs.items():
        (folder / "first.py").write_text(FIRST_LAUNCH.format(program))
        start = time.perf_counter()
        seconds = subprocess.check_output([sys.executable, folder / "first.py"], env=environment)
        print(f"  {name:38}{float(seconds) * 1e3:8.1f}{(time.perf_counter() - start) * 1e3:8.0f}")


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        host_time(folder, three, 2, [1024])
        host_time(folder, fifteen, 8, [1024, 2, 3, 4, 5, 0.5, 0.25])
        device_time(folder)
        first_launch(folder)


if __name__ == "__main__":
    main()
