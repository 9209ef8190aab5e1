"""Many tensors in one call, beside torch's ways, on a GPU: `python -m benchmarks.nests`."""

import os
import statistics
import tempfile
import time
from functools import partial

import torch

import devstreams as ds

KIB, MIB = 1 << 10, 1 << 20


def milliseconds(calls, rounds=7, warm_up=2):
    """The median time of each call until the device is done. They take turns."""
    times = {name: [] for name in calls}
    for _ in range(rounds + warm_up):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e3)
            del result
    return {name: statistics.median(each[warm_up:]) for name, each in times.items()}


def report(case, times):
    *ours, (peer, theirs) = times.items()
    shown = ", ".join(f"{name} {time:.2f} ms ({theirs / time:.2f}x)" for name, time in ours)
    print(f"{case:38}{shown}; {peer} {theirs:.2f} ms", flush=True)


def many(label, sizes):
    pageable = [torch.ones(size, dtype=torch.uint8) for size in sizes]
    pinned, device = [each.pin_memory() for each in pageable], [each.cuda() for each in pageable]
    for way, dst, src in (("up", device, pinned), ("down", pinned, device)):
        calls = {
            "copy": partial(ds.copy, dst, src),
            "prepared": ds.prepare_copy(dst, src),
            "_foreach_copy_": partial(torch._foreach_copy_, dst, src, non_blocking=True),
        }
        report(f"{label}, pinned {way}", milliseconds(calls))
    calls = {
        "transfer": lambda: ds.transfer(pageable, "cuda").join(),
        "prefetch": lambda: next(iter(ds.prefetch([pageable]))),
        ".to": lambda: [each.to("cuda") for each in pageable],
    }
    report(f"{label}, pageable up", milliseconds(calls))
    calls = {
        "transfer": lambda: ds.transfer(device, "cpu").join(),
        ".to": lambda: [each.to("cpu") for each in device],
    }
    report(f"{label}, to the host", milliseconds(calls))


def large():
    for count, size in ((100, 3), (70, 30)):
        host = ds.empty_pinned(count, size * MIB, dtype=torch.uint8)
        device = torch.empty_like(host, device="cuda")
        calls = {
            "copy": partial(ds.copy, device.unbind(), host.unbind()),
            "prepared": ds.prepare_copy(device.unbind(), host.unbind()),
            "the link": partial(device.copy_, host, non_blocking=True),
        }
        report(f"{count} x {size} MiB, pinned up", milliseconds(calls))


def layers():
    host = ds.empty_pinned(32, 2, 64, 16384, dtype=torch.float16)
    stacked = torch.empty(host.shape, dtype=host.dtype, device="cuda")
    hosts, devices = (
        [each.clone().pin_memory() for each in host],
        [each.clone() for each in stacked],
    )
    for count in (1, 4, 20):
        indices = [torch.randperm(64)[:count].tolist() for _ in range(2)]
        calls = {
            "lists": partial(ds.copy_blocks, devices, hosts, *indices, dim=1),
            "device indices": partial(
                ds.copy_blocks, devices, hosts, *torch.tensor(indices).cuda(), dim=1
            ),
            "stacked": partial(ds.copy_blocks, stacked, host, *indices, dim=2),
        }
        report(f"{count} blocks of 32 layers, up", milliseconds(calls, 30))


def converted():
    def indexed(dst, src, to, source):
        dst[to.to(dst.device)] = src[source.to(src.device)].to(dst.device).to(dst.dtype)

    host = ds.empty_pinned(4000, 4096, dtype=torch.bfloat16)
    device, wide = (
        torch.ones(host.shape, dtype=dtype, device="cuda")
        for dtype in (torch.float16, torch.float32)
    )
    for way, *caches in (("up", device, host), ("down", host, device), ("within", wide, device)):
        for count in (30, 1000):
            arguments = *caches, *(torch.randperm(4000)[:count] for _ in range(2))
            calls = {
                "copy_blocks": partial(ds.copy_blocks, *arguments),
                "indexing": partial(indexed, *arguments),
            }
            report(f"{count} converted blocks, {way}", milliseconds(calls, 20))


def checkpoint():
    from safetensors.torch import load_file, save_file

    torch.ones(1, device="cuda")
    rows = [1, 1024, 1024, 4096, 14336] * 8
    weights = {
        str(at): torch.ones(count, 4096, dtype=torch.bfloat16) for at, count in enumerate(rows)
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, path := os.path.join(folder, "model.safetensors"))
        calls = {
            "transfer": lambda: ds.transfer(load_file(path), "cuda").join(),
            "load_file": lambda: load_file(path, device="cuda"),
        }
        first = milliseconds(calls, 1, warm_up=0)
        report("A file, on the first call", first)
        report(f"A file of {os.path.getsize(path) / 1e9:.1f} GB", milliseconds(calls, 3))


def pinning(nbytes=int(4.3 * 1024) * MIB):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    time.sleep(1)  # Earlier buffers go back to the system.
    ordinary = torch.ones(nbytes, dtype=torch.uint8)
    calls = {
        "empty_pinned": lambda: ds.empty_pinned(nbytes, dtype=torch.uint8),
        "pin": lambda: ds.pin(ordinary),
        "torch.empty": lambda: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True),
    }
    times, sizes, kept = {}, {}, []
    for name, call in calls.items():  # Once each, since a second call could reuse the first's.
        before, start = resident(), time.perf_counter()
        kept.append(call())
        times[name], sizes[name] = (time.perf_counter() - start) * 1e3, resident() - before
    report(f"Pinning {nbytes / 1e9:.1f} GB", times)
    print(
        "Resident, over the size:", {name: round(each / nbytes, 3) for name, each in sizes.items()}
    )


def urgent():
    host, device = (
        ds.empty_pinned(1024, MIB, dtype=torch.uint8),
        torch.empty(1025, MIB, dtype=torch.uint8, device="cuda"),
    )
    bulk, quick = ds.Stream(), ds.Stream(priority=-1)
    calls = {"copy": ds.copy, "copy_": lambda dst, src: dst.copy_(src, non_blocking=True)}
    times = {name: [] for name in calls}
    for _ in range(7):
        for name, call in calls.items():
            ds.copy(device[1:], host, stream=bulk)
            time.sleep(0.002)
            start = time.perf_counter()
            with quick:
                call(device[0], host[0])
            quick.synchronize()
            times[name].append((time.perf_counter() - start) * 1e3)
            torch.cuda.synchronize()
    report("1 MiB behind 1 GiB", {name: statistics.median(each) for name, each in times.items()})


def one_thread():
    torch.set_num_threads(1)
    for size in (3 * MIB, 200 * MIB):
        host = torch.ones(size, dtype=torch.uint8)
        device = host.cuda()
        for way, *pair in (("up", device, host), ("down", host, device)):
            calls = {
                "copy": partial(ds.copy, *pair),
                "copy_": partial(torch.Tensor.copy_, *pair),
            }
            report(f"{size // MIB} MiB pageable {way}, one thread", milliseconds(calls))


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    checkpoint()  # Before anything has pinned the staging buffers.
    many("3 x 4 KiB", [4 * KIB] * 3)
    many("2,000 x 4 KiB", [4 * KIB] * 2000)
    many("2,000 x 64 KiB", [64 * KIB] * 2000)
    generator = torch.Generator().manual_seed(0)
    many(
        "700 of 10 B to 500 KB",
        (10 * 50_000 ** torch.rand(700, generator=generator)).long().tolist(),
    )
    for part in (large, layers, converted, urgent, pinning, one_thread):
        part()
