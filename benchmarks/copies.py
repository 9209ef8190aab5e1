"""Times copies beside their peers on an NVIDIA GPU, from the call to completion.

python -m benchmarks.copies [--seed N] [--save figures.json]
"""

import argparse
import json
import random
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

import devstreams as ds
from benchmarks.copies_peers import MB, Bench, layout_of, microseconds

UP, DOWN, WITHIN = ("device", "pinned"), ("pinned", "device"), ("device", "device")
PAGEABLE = ("device", "pageable"), ("pageable", "device")
WIDTHS = [1, 4, 16, 32, 64, 128, 256, 1024, 4096, 1 << 14, 1 << 16, 1 << 18, MB, 4 * MB]


def race(ours, peers):
    """The time of each call: its best turn, since a shared host has slow moments.

    Calls that take under half a millisecond get eight turns, and the others three.
    """
    calls = {"ours": ours, **peers}
    times = {name: microseconds(call) for name, call in calls.items()}
    # A peer this many times behind gets no further turn.
    for within in (10, *[2] * (6 if times["ours"] < 500 else 1)):
        for name, call in reversed(calls.items()):
            if name == "ours" or times[name] < within * times["ours"]:
                times[name] = min(times[name], microseconds(call))
    return times


def best_peer(times, places, width):
    """A peer that blocks the host does not count for a pinned download of rows under 16 bytes."""
    exempt = places == DOWN and width < 16
    names = [name for name in times if name != "ours" and not (exempt and name.endswith("*"))]
    return min(names, key=times.get, default=None)


def label(places):
    return f"{places[1]} to {places[0]}"


def link_time(bench, places, nbytes):
    dst, src = bench.rows(places, nbytes, nbytes, 1)
    return min(microseconds(partial(dst.copy_, src, non_blocking=True)) for _ in range(3))


def report(case, method, nbytes, times, places, width, link):
    peer, ours = best_peer(times, places, width), times["ours"]
    line = (
        f"{label(places):19} {case:18} {method:10} {ours:7.0f} us {nbytes / ours / 1e3:7.1f} GB/s"
    )
    line += f" {link / ours:4.0%} of link" if link else ""
    line += "".join(f" {times[n] / ours:6.2f}x {n}" for n in times if n == peer or "copy_" in n)
    print(line, flush=True)


def strided(bench):
    print("\n32 MiB in rows at twice their width")
    curves = {}
    for places in (UP, DOWN):
        link = link_time(bench, places, 32 * MB)
        curves[label(places)] = curve = {"link": 32 * MB / link / 1e3}
        for width in WIDTHS:
            nbytes = min(32 * MB, width << 21)  # The 2D call takes 12 ns for each narrow row.
            dst, src = bench.rows(places, width, 2 * width, nbytes // width)
            times = race(partial(ds.copy, dst, src), bench.peers(dst, src))
            method = ds.plan_copy(dst, src).method
            report(f"{width} B rows", method, nbytes, times, places, width, link * nbytes / 32 / MB)
            for name, time in times.items():
                curve.setdefault(name.rstrip("*"), {})[width] = round(nbytes / time / 1e3, 2)
    return curves


def caches(bench, places, size, count):
    """Two caches with four times as many blocks as move, and the two lists."""
    dst, src = bench.rows(places, size, size, 4 * count)
    return dst, src, *(torch.randperm(4 * count)[:count] for _ in range(2))


def blocks(bench):
    print("\nScattered blocks")
    large = [(size, 128 * MB // size) for size in (1024, 4096, 32768, 1 << 18, 2 * MB)]
    for places in (UP, DOWN, WITHIN, *PAGEABLE):
        for size, count in (*large, (4096, 1), (4096, 80), (32768, 32), (1 << 18, 32)):
            arguments = caches(bench, places, size, count)
            times = race(partial(ds.copy_blocks, *arguments), bench.block_peers(*arguments))
            link = link_time(bench, places, size * count) if "pinned" in places else None
            method = ds.plan_copy_blocks(*arguments).method
            report(f"{count} x {size >> 10} KiB", method, size * count, times, places, size, link)


def layered(bench):
    print("\nBlocks along the third dimension of 64 x blocks x 32 KiB, indices in lists")
    for places in (UP, DOWN):
        dst, src = (view.view(32, 2, 256, -1) for view in bench.rows(places, 32768, 32768, 1 << 14))
        for count in (4, 64):
            to, source = (random.Random(seed).sample(range(256), count) for seed in (0, 1))

            pairs = zip(to, source, strict=True)
            calls = [bench.peers(dst[:, :, i], src[:, :, j])["2D call"] for i, j in pairs]

            def loop(calls=calls):
                for call in calls:
                    call()

            times = race(partial(ds.copy_blocks, dst, src, to, source, dim=2), {"2D calls": loop})
            method, nbytes = ds.plan_copy_blocks(dst, src, to, source, dim=2).method, count * 2 * MB
            link = link_time(bench, places, nbytes)
            report(f"{count} blocks", method, nbytes, times, places, 32768, link)


def contiguous(bench):
    print("\nContiguous")
    for places in (UP, DOWN, WITHIN, *PAGEABLE):
        for nbytes in (1, 1 << 16, MB, 16 * MB, 256 * MB, 512 * MB)[
            : 6 if places in PAGEABLE else 4
        ]:
            dst, src = bench.rows(places, nbytes, nbytes, 1)
            times = race(partial(ds.copy, dst, src), bench.peers(dst, src))
            report(f"{nbytes} B", ds.plan_copy(dst, src).method, nbytes, times, places, 16, None)


def first_times(bench):
    print("\nPinned rows of 256 B up, in a shape that is new and then in the same again")
    for case, pitch in (("contiguous", 256), ("strided", 768)):
        times = {"new": [], "again": []}
        for height in range(100, 400):
            dst, src = bench.rows(UP, 256, pitch, height)
            for seen in times.values():
                start = perf_counter()
                ds.copy(dst, src)
                torch.cuda.synchronize()
                seen.append(perf_counter() - start)
        shown = (f"{name} {median(seen) * 1e6:.0f} us" for name, seen in times.items())
        print(f"{case:11}", ", ".join(shown))


def product_lasting(time, repeats=1):
    """A matrix product that takes about this many microseconds, if it runs `repeats` times."""
    # Random values would hit the card's power limit, and the time would then drift.
    weight = torch.zeros(16384, 8192, device="cuda", dtype=torch.bfloat16)
    # The rows set the time roughly, in steps of a whole wave of tiles. The depth sets it finely.
    rows = 128 * round(time / 20)
    depth = 8192
    for _ in range(4):
        call = partial(torch.mm, weight.new_zeros(rows, depth), weight[:depth])
        taken = microseconds(lambda call=call: [call().shape for _ in range(repeats)]) / repeats
        depth = min(len(weight), 64 * round(depth * time / taken / 64))
    return call


def beside_compute(bench):
    print("\nA matrix product beside a copy of equal length")
    side = ds.Stream()
    for places in (UP, DOWN):
        rows = bench.rows(places, 1024, 2048, 1 << 18)
        copies = {"1 KiB rows": (partial(ds.copy, *rows), ds.plan_copy(*rows).method)}
        for size in (4096, 32768, 1 << 18):
            arguments = caches(bench, places, size, 256 * MB // size)
            method = ds.plan_copy_blocks(*arguments).method
            copies[f"{size >> 10} KiB blocks"] = partial(ds.copy_blocks, *arguments), method
        for case, (copy, method) in copies.items():
            product = product_lasting(microseconds(copy))

            def both(copy=copy, product=product):
                copy(stream=side)
                product()

            times = race(both, {"copy": copy, "product": product})
            ratio = times["ours"] / max(times["copy"], times["product"])
            shown = ", ".join(f"{key} {time:.0f} us" for key, time in times.items())
            print(f"{label(places):19} {case:15} {method:8} {ratio:.2f} of the longer ({shown})")


def prefetching(bench):
    print("\nprefetch of 48 batches of 64 MiB, with equal upload and compute times")
    for place in ("pinned", "pageable"):
        batches = bench.sources[place].split(64 * MB) * 3
        upload = microseconds(lambda batches=batches: [b.to("cuda").shape for b in batches])
        product = product_lasting(upload / len(batches), len(batches))

        def epoch(upload, batches=batches, product=product):
            for _ in upload(batches):
                product()

        uploads = {
            "compute alone": iter,
            ".to(device)": lambda source: (batch.to("cuda") for batch in source),
            "a list": ds.prefetch,
            "a generator": lambda source: ds.prefetch(batch for batch in source),
        }
        times = {name: microseconds(partial(epoch, upload)) for name, upload in uploads.items()}
        shown = (
            f"{name} {time / 1e3:.0f} ms ({times['.to(device)'] / time:.2f}x)"
            for name, time in times.items()
        )
        print(f"{place:9}", ", ".join(shown))


def random_shapes(bench, seed, count):
    print(f"\n{count} random shapes from seed {seed}; near means within 10% plus 10 us")
    rng, results = random.Random(seed), []
    for _ in range(count):
        places, dst, src = bench.random_views(rng)
        layout = layout_of(dst, src)
        times = race(partial(ds.copy, dst, src), bench.peers(dst, src))
        peer = best_peer(times, places, layout.width)
        results.append(
            {
                "places": label(places),
                "layout": layout,
                "method": ds.plan_copy(dst, src).method,
                "times": {name: round(time, 1) for name, time in times.items()},
                "peer": peer,
                "excess": times["ours"] / (1.1 * times[peer] + 10) if peer else 0,
            }
        )
    results.sort(key=lambda result: -result["excess"])
    for name in sorted({result["places"] for result in results}):
        excesses = [result["excess"] for result in results if result["places"] == name]
        within = sum(excess <= 1 for excess in excesses)
        print(
            f"{name:19} {within} of {len(excesses)} within it; the worst is {excesses[0]:.2f} of it"
        )
        ratios = sorted(
            result["times"]["ours"] / result["times"][result["peer"]]
            for result in results
            if result["places"] == name and result["peer"]
        )
        print(f"{'':19} over the best peer: median {median(ratios):.2f}, worst {ratios[-1]:.2f}")
    for result in results[:5]:
        print(*result.values())
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the random shapes")
    parser.add_argument("--shapes", type=int, default=200, help="how many to draw")
    parser.add_argument("--save", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    bench, card = Bench(), torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, {torch.get_num_threads()} host threads")
    figures = {"card": card, "curves": strided(bench)}
    for part in (blocks, layered, contiguous, first_times, beside_compute, prefetching):
        part(bench)
    figures["random"] = random_shapes(bench, options.seed, options.shapes)
    if options.save:
        options.save.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
