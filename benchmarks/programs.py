"""The examples on a GPU, beside their plain torch twins: `python -m benchmarks.programs`."""

import asyncio
import contextlib
import copy
import functools
import gc
import inspect
import random
import statistics
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import devstreams as ds
from examples import activation_offload, paged_cache, two_experts, weight_streaming

DEVICE = torch.device("cuda", 0)


def stream_weights(blocks, size, device):
    side = torch.cuda.Stream(device)
    slots = [torch.empty(size, device=device) for _ in range(2)]
    hosts = [torch.empty(size, pin_memory=True) for _ in blocks]
    for slot in slots:
        slot.record_stream(side)

    def upload(index):
        side.wait_stream(torch.cuda.current_stream())
        with side:
            slots[index % 2].copy_(hosts[index], non_blocking=True)

    def before(index):
        torch.cuda.current_stream().wait_stream(side)
        upload((index + 1) % len(blocks))

    for index, block in enumerate(blocks):
        weight_streaming.move_weights(block, hosts[index], slots[index % 2])
        block.register_forward_pre_hook(lambda module, args, index=index: before(index))
    upload(0)


class StagingSwapper:
    """Gathers, copies once and scatters, on a thread so that the loop is not blocked."""

    def __init__(self, device):
        self.side = torch.cuda.Stream(device)

    def move(self, dst, src, dst_blocks, src_blocks):
        with self.side:
            shape = paged_cache.cache_shape(len(src_blocks))
            staging = torch.empty(shape, dtype=src.dtype, pin_memory=True)
            to = torch.tensor(dst_blocks, device=dst.device)
            start = torch.tensor(src_blocks, device=src.device)
            # As 8-byte words, which torch indexes faster.
            dst, src, staging = (tensor.view(torch.int64) for tensor in (dst, src, staging))
            if src.is_cuda:
                staging.copy_(src.index_select(2, start))
                dst.index_copy_(2, to, staging)
            else:
                torch.index_select(src, 2, start, out=staging)
                dst.index_copy_(2, to, staging.to(dst.device, non_blocking=True))
        self.side.synchronize()

    async def swap(self, dst, src, dst_blocks, src_blocks, deadline):
        self.side.wait_stream(torch.cuda.current_stream())
        moving = asyncio.to_thread(self.move, dst, src, dst_blocks, src_blocks)
        await asyncio.wait_for(moving, deadline)


class LoopSwapper:
    """One copy per block, which is fast only where a block is contiguous on the host."""

    def __init__(self, device):
        self.side = torch.cuda.Stream(device)

    async def swap(self, dst, src, dst_blocks, src_blocks, deadline):
        self.side.wait_stream(torch.cuda.current_stream())
        with self.side:
            for to, start in zip(dst_blocks, src_blocks, strict=True):
                dst[:, :, to].copy_(src[:, :, start], non_blocking=True)
        (dst if dst.is_cuda else src).record_stream(self.side)
        done = self.side.record_event()
        await asyncio.wait_for(asyncio.to_thread(done.synchronize), deadline)


def both(side, shared, routed, x):
    current = torch.accelerator.current_stream()
    side.wait_stream(current)
    with side:
        first = shared(x)
    x.record_stream(side)
    second = routed(x)
    current.wait_stream(side)
    first.record_stream(current)
    return second + first


def offloading(side, worth_moving):
    hosts, downloads, uploads = [], [], {}

    def on_the_side(dst, src):
        side.wait_stream(torch.cuda.current_stream())
        with side:
            dst.copy_(src, non_blocking=True)
        return side.record_event()

    def pack(x):
        if not worth_moving(x):
            return x.detach()
        hosts.append(activation_offload.pinned_like(x))
        # It is kept until the wait. `record_stream` would keep it until the device caught up.
        downloads.append((x.detach(), on_the_side(hosts[-1], x.detach())))
        if len(downloads) > activation_offload.AHEAD:
            downloads.pop(0)[1].wait()
        return len(hosts) - 1

    def unpack(packed):
        if isinstance(packed, torch.Tensor):
            return packed
        while len(hosts) > max(0, packed - activation_offload.AHEAD):
            x = torch.empty_like(hosts[-1], device=side.device)
            done = on_the_side(x, hosts.pop())
            uploads[len(hosts)] = x, done
        x, done = uploads.pop(packed)
        done.wait()
        downloads.clear()
        return x

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def lines(code):
    """Lines of code, without blank ones, comments and docstrings."""
    return sum(line.strip()[:1] not in ("", '"', "#") for line in inspect.getsourcelines(code)[0])


def compare(name, ours, theirs, rounds=9):
    """Each side is its code, and a function that builds the job. The jobs take turns."""
    jobs, peaks = [], []
    for _, build in (ours, theirs):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # Each side pays for its own streams' workspaces.
        torch.cuda.empty_cache()  # It completes the frees that wait for a stream.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        jobs.append(build())
        for _ in range(3):
            jobs[-1]()
        torch.cuda.synchronize()
        peaks.append((torch.cuda.max_memory_reserved() - before) / 2**20)
    samples = [[], []]
    for _ in range(rounds):
        for job, times in zip(jobs, samples, strict=True):
            start = time.perf_counter()
            job()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e3)
    mine, peer = map(statistics.median, samples)
    # The host's speed drifts, so each round is compared with the one beside it.
    ratio = statistics.median(other / own for own, other in zip(*samples, strict=True))
    print(
        f"| {name} | {mine:.2f} / {peer:.2f} | {ratio:.2f}x "
        f"| {peaks[0]:.0f} / {peaks[1]:.0f} | {lines(ours[0])} / {lines(theirs[0])} |"
    )


def weights():
    model, prompt = GPT2LMHeadModel(GPT2Config()).eval(), torch.tensor([[5, 6, 7]], device=DEVICE)

    def build(code):
        ready = weight_streaming.streamed(copy.deepcopy(model), DEVICE, code)
        return lambda: weight_streaming.generate(ready, prompt, 16)

    codes = weight_streaming.stream_weights, stream_weights
    sides = [(code, functools.partial(build, code)) for code in codes]
    compare("GPT-2 124M, 16 tokens", *sides, rounds=15)


def cache(blocks=256):
    device = torch.ones(paged_cache.cache_shape(blocks), dtype=torch.bfloat16, device=DEVICE)
    host = ds.empty_pinned(device.shape, dtype=device.dtype).fill_(1)
    by_block = host.view(blocks, 32, 2, 16, 8, 128).movedim(0, 2)
    loop = asyncio.new_event_loop()

    def build(code, spill, count):
        swapper, pick = code(DEVICE), random.Random(0).sample

        async def out_and_in():
            parked = pick(range(blocks), count)
            await swapper.swap(spill, device, parked, pick(range(blocks), count), 30)
            await swapper.swap(device, spill, pick(range(blocks), count), parked, 30)

        return lambda: loop.run_until_complete(out_and_in())

    for layout, spill, peer in (
        ("", host, StagingSwapper),
        (", host by block", by_block, LoopSwapper),
    ):
        for count in (4, 64):
            codes = paged_cache.Swapper, peer
            sides = [(code, functools.partial(build, code, spill, count)) for code in codes]
            compare(f"Cache swap, {count} blocks out and in{layout}", *sides)


@torch.no_grad()
def experts():
    shared, routed = (two_experts.make_expert(2048, 1408, DEVICE) for _ in range(2))
    x = torch.randn(64, 2048, device=DEVICE)

    def build(code, kind, graph):
        step = functools.partial(code, kind(DEVICE), shared, routed, x)
        step = two_experts.graphed(step, DEVICE) if graph else step
        return lambda: [step() is None for _ in range(100)]

    for graph in (False, True):
        pairs = (two_experts.both, ds.Stream), (both, torch.Stream)
        sides = [(code, functools.partial(build, code, kind, graph)) for code, kind in pairs]
        compare(f"Two experts, 100 steps{' in a graph' if graph else ''}", *sides, rounds=61)


def activations():
    model = activation_offload.make_model(DEVICE, width=1024, layers=8).bfloat16()
    tokens = torch.randint(256, (8, 1024), device=DEVICE)
    worth_moving = activation_offload.large_activations(model, 1 << 20)

    def build(code, kind):
        side = kind(DEVICE)

        def step():
            activation_offload.backward(model, tokens, code(side, worth_moving))
            model.zero_grad()

        return step

    def resident(side, worth_moving):
        return contextlib.nullcontext()

    ours = activation_offload.offloading, ds.Stream
    for name, peer in (("", offloading), (", beside no offloading", resident)):
        pairs = ours, (peer, torch.cuda.Stream)
        sides = [(code, functools.partial(build, code, kind)) for code, kind in pairs]
        compare(f"Llama 135M, one step with offloaded activations{name}", *sides, rounds=5)


if __name__ == "__main__":
    print("| Program | ms, ours / torch | Speed-up | Reserved MiB | Lines |\n" + "| --- " * 5 + "|")
    weights()
    cache()
    experts()
    activations()
