"""The memory, shapes, peers and clock that the copy benchmarks share. It needs an NVIDIA GPU."""

import ctypes
import math
import statistics
import time

import numpy as np
import torch

import devstreams as ds
from devstreams._copies.geometry import of_views
from devstreams._copies.routes import recall
from devstreams.backends.cuda.copies import API, Memcpy2D, MemcpyAttributes

MB = 1 << 20
ARENA = 1024 * MB
# A call for each of more rows than this is far behind the other peers, and slow to measure.
MOST_LOOPED, MOST_BATCHED = 1024, 1 << 15


def microseconds(call):
    """The median wall time from the call until the device is idle."""
    times = []
    while len(times) < 3 or (len(times) < 25 and sum(times[1:]) < 0.004):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if len(times) == 2 and times[1] > 0.012:
            break
    return statistics.median(times[1:]) * 1e6


def layout_of(dst, src):
    return recall(of_views, dst, src).layout


class Bench:
    def __init__(self):
        self.stream = ds.Stream("cuda")
        ds.set_stream(self.stream)
        self.sources = {
            "pinned": ds.empty_pinned(ARENA, dtype=torch.uint8).fill_(1),
            "pageable": torch.ones(ARENA, dtype=torch.uint8),
            "device": torch.ones(ARENA, dtype=torch.uint8, device="cuda"),
        }
        self.targets = {**self.sources, "device": self.sources["device"].clone()}
        self.stage = ds.empty_pinned(ARENA // 4, dtype=torch.uint8).fill_(1)
        driver = self.stream.backend.driver
        self.call_2d = driver.checked(API.functions["pitched"])
        self.call_batch = driver.checked(API.functions["batch"])

    def views(self, places, dtype, shape, dst_strides, src_strides, offsets=(0, 0)):
        dst = self.targets[places[0]].view(dtype).as_strided(shape, dst_strides, offsets[0])
        return dst, self.sources[places[1]].view(dtype).as_strided(shape, src_strides, offsets[1])

    def rows(self, places, width, pitch, height):
        """Rows at `pitch` on the host's side, or in the source, and dense on the other."""
        dtype = {1: torch.uint8, 2: torch.float16, 4: torch.float32}[math.gcd(4, width, pitch)]
        dense, strided = (width // dtype.itemsize, 1), (pitch // dtype.itemsize, 1)
        strides = (dense, strided) if places[0] == "device" else (strided, dense)
        return self.views(places, dtype, (height, dense[0]), *strides)

    def batch(self, dsts, srcs, size):
        sizes, first = np.full(len(dsts), size), ctypes.c_size_t(0)
        arrays = (array.ctypes.data for array in (dsts, srcs, sizes))
        attributes = ctypes.byref(MemcpyAttributes(1)), ctypes.byref(first), 1
        self.call_batch(*arrays, len(dsts), *attributes, self.stream.native_handle)

    def peers(self, dst, src):
        """Each other way to do `dst.copy_(src)`. Those that block the host end in a star."""
        width, axes = layout = layout_of(dst, src)
        host = dst if dst.is_cpu else src if src.is_cpu else None
        blocks = host is not None and not (host.is_pinned() and host.is_contiguous())
        peers = {"copy_" + "*" * blocks: lambda: dst.copy_(src, non_blocking=True)}
        offsets = np.zeros((2, 1), np.int64)
        for length, *strides in axes if layout.rows <= MOST_BATCHED else ():
            offsets = (offsets[:, :, None] + np.outer(strides, range(length))[:, None]).reshape(
                2, -1
            )
        if 1 < layout.rows <= MOST_LOOPED:
            size = dst.itemsize
            to, source = (
                [t.as_strided((width // size,), (1,), t.storage_offset() + o // size) for o in side]
                for t, side in zip((dst, src), offsets.tolist(), strict=True)
            )

            def loop():
                for row, other in zip(to, source, strict=True):
                    row.copy_(other, non_blocking=True)

            peers["loop"] = loop
        if host is not None and dst.nbytes <= len(self.stage):
            stage = self.stage[: dst.nbytes].view(dst.dtype).view(dst.shape)
            peers["gather*"] = lambda: dst.copy_(stage.copy_(src), non_blocking=dst.is_cuda)
        if len(axes) == 1 and min(axes[0][1:]) >= width:
            height, dpitch, spitch = axes[0]

            def call_2d():
                rows = Memcpy2D(
                    0, 0, 4, None, src.data_ptr(), None, spitch,
                    0, 0, 4, None, dst.data_ptr(), None, dpitch, width, height,
                )  # fmt: skip
                self.call_2d(ctypes.byref(rows), self.stream.native_handle)

            peers["2D call"] = call_2d
        if 1 < layout.rows <= MOST_BATCHED:
            peers["batch call"] = lambda: self.batch(
                offsets[0] + dst.data_ptr(), offsets[1] + src.data_ptr(), width
            )
        return peers

    def block_peers(self, dst, src, to, source):
        size = src[0].nbytes
        stage = self.stage[: len(to) * size].view(src.dtype).view(len(to), -1)

        def loop():
            for i, j in zip(to.tolist(), source.tolist(), strict=True):
                dst[i].copy_(src[j], non_blocking=True)

        def gather():
            if src.is_cpu:
                moved = torch.index_select(src, 0, source, out=stage).cuda(non_blocking=True)
            else:
                moved = src.index_select(0, source.cuda(non_blocking=True))
                moved = stage.copy_(moved) if dst.is_cpu else moved
            dst.index_copy_(0, to.to(dst.device, non_blocking=True), moved)

        def batch():
            ends = to.numpy() * size + dst.data_ptr(), source.numpy() * size + src.data_ptr()
            self.batch(*ends, size)

        peers = {"gather*": gather}
        if len(to) <= MOST_LOOPED:
            peers["loop"] = loop
        if len(to) <= MOST_BATCHED:
            peers["batch call"] = batch
        return peers

    def random_views(self, rng):
        """Slices of two tensors of 1 to 4 dimensions, with 1 byte to 1 GiB between them."""
        pinned, pageable = ("device", "pinned"), ("device", "pageable")
        places = rng.choice(
            [pinned, pinned[::-1]] * 3 + [pageable, pageable[::-1]] + [("device",) * 2] * 2
        )
        dtype = rng.choice([torch.uint8, torch.float16, torch.float16, torch.float32, torch.int64])
        bits = rng.uniform(0, 30 - math.log2(dtype.itemsize))
        while True:
            shares = [rng.random() for _ in range(rng.randint(1, 4))]
            lengths = [bits * share / sum(shares) for share in shares]
            shape = [1 << round(n) if rng.random() < 0.6 else round(2**n) for n in lengths]
            (dst_strides, dst_offset), (src_strides, src_offset) = (
                _slice(rng, shape) for _ in places
            )
            try:
                offsets = dst_offset, src_offset
                return places, *self.views(places, dtype, shape, dst_strides, src_strides, offsets)
            except RuntimeError:  # It does not fit in the arena.
                bits -= 0.1


def _slice(rng, shape):
    """The strides and the offset of a dense tensor, or of a slice of a larger, permuted one."""
    order, sliced = list(range(len(shape))), rng.random() < 0.6
    if rng.random() < 0.15:
        rng.shuffle(order)
    strides, offset, reach = [0] * len(shape), 0, 1
    for axis in reversed(order):
        step = rng.choice([2, 3, 8]) if sliced and rng.random() < 0.15 else 1
        more = rng.choice([0, 0, 1, 8, shape[axis], 3 * shape[axis]]) if sliced else 0
        strides[axis] = reach * step
        offset += reach * rng.choice([0, more])
        reach *= shape[axis] * step + more
    return strides, offset
