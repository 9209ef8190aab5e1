"""Draws a program from a seed, and runs it with side streams or without."""

import contextlib
import dataclasses
import random

import torch
from models import MODELS, ROWS, WIDTH
from subclasses import Tagged, Wrapper
from torch.utils.checkpoint import checkpoint

import devstreams as ds
from devstreams.testing import stall

#: The streams of a run, after the caller's.
SIDES = "first", "second", "copies"
OVERLAPS = "fork first", "fork last", "nested", "mapped", "copies only"

#: A program has at most one feature of each group.
GROUPS = [
    ["autocast"],
    ["checkpoint", "reentrant checkpoint", "checkpoint in a branch"],
    ["saved-tensor hooks", "copies in hooks"],
    ["accumulation", "double backward", "inference mode"],
    ["subclass", "wrapper"],
    ["compile", "reduce-overhead"],
    ["capture"],
    ["DDP", "FSDP2"],
]
FEATURES = [feature for group in GROUPS for feature in group]

#: What torch itself cannot combine.
CONFLICTS = {
    "double backward": {"reentrant checkpoint", "compile", "reduce-overhead", "DDP", "FSDP2"},
    "inference mode": {"FSDP2", "wrapper"},
    "subclass": {"compile", "reduce-overhead"},
    "wrapper": {"compile", "reduce-overhead", "DDP", "FSDP2", "llama"},
    "capture": {"reduce-overhead", "DDP", "FSDP2", "copies in hooks"},
    "reduce-overhead": {
        "accumulation", "checkpoint", "reentrant checkpoint", "checkpoint in a branch",
    },
    "checkpoint in a branch": {"llama"},  # Its cache would be filled twice.
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Program:
    model: str
    overlap: str
    features: frozenset

    def __str__(self):
        return ", ".join([self.model, self.overlap, *sorted(self.features)])

    def __contains__(self, name):
        return name in self.features or name == self.model


def draw(seed, lacking):
    """The first seeds give each feature alone. Nothing that is `lacking` is drawn."""
    pick, features = random.Random(seed), [each for each in FEATURES if each not in lacking]
    while True:
        if seed < len(features):
            chosen = {features[seed]}
        else:
            chosen = {pick.choice(group) for group in GROUPS if pick.random() < 0.4}
        program = Program(pick.choice([*MODELS]), pick.choice(OVERLAPS), frozenset(chosen))
        clashes = [other for name in chosen for other in CONFLICTS.get(name, ())]
        idle = program.overlap == "copies only" and "copies in hooks" not in program
        if not (idle or any(name in program for name in (*clashes, *lacking))):
            return program


class Run:
    """Two steps of a program. Without `sides` it is serial. `slow` names the stream to stall."""

    def __init__(self, program, device, seed, sides=None, slow=None, seconds=0.0):
        self.program, self.device, self.seconds = program, device, seconds
        self.sides = sides or dict.fromkeys(SIDES)
        self.slow, self.stalled = slow, None
        torch.manual_seed(seed)
        self.inputs = [torch.randn(ROWS, WIDTH).to(device) for _ in range(4)]
        self.model = MODELS[program.model](self.middle).to(device)
        self.forward = self.prepared(self.model)

    def prepared(self, model):
        program = self.program
        if "FSDP2" in program:
            from torch.distributed.fsdp import fully_shard

            mesh = torch.distributed.device_mesh.init_device_mesh(
                self.device.type, (torch.distributed.get_world_size(),)
            )
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh)
        if compiled := "compile" in program or "reduce-overhead" in program:
            options = {"mode": "reduce-overhead"} if "reduce-overhead" in program else {}
            backend = "inductor" if self.device.type == "cuda" else "aot_eager"
            for block in model.blocks:
                block.forward = torch.compile(block.forward, backend=backend, **options)
        if "DDP" in program:
            # Small ones are reduced while the backward pass goes on. Dynamo refuses them.
            buckets = {} if compiled else {"bucket_cap_mb": 0.005}
            return torch.nn.parallel.DistributedDataParallel(
                model, **buckets, static_graph="reentrant checkpoint" in program
            )
        return model

    def results(self):
        """The outputs and gradients of each step, on the host."""
        step = self.captured() if "capture" in self.program else self.step
        results = []
        for inputs in (self.inputs[:2], self.inputs[2:]):
            results += [plain(tensor).clone() for tensor in step(*inputs)]
            with torch.no_grad():
                for weight in self.model.parameters():
                    weight.mul_(-0.9)
        return [result.float().cpu() for result in results]

    def captured(self):
        static, graph, stream = (
            [x * 0 for x in self.inputs[:2]],
            torch.cuda.CUDAGraph(),
            ds.Stream(),
        )
        stream.wait_stream(ds.current_stream())
        with stream:
            self.step(*static)
        with torch.cuda.graph(graph, stream=stream):
            outputs = self.step(*static)

        def replay(*inputs):
            for place, x in zip(static, inputs, strict=True):
                place.copy_(x)
            graph.replay()
            return outputs

        return replay

    def step(self, x, another):
        program, weights = self.program, list(self.model.parameters())
        self.stalled = ds.current_stream() if self.slow == "caller" else self.sides.get(self.slow)
        self.model.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        if "inference mode" in program:
            with torch.inference_mode():
                return [self.output(x)]
        y = self.output(x)
        loss = (y * y).sum() / y.numel()
        if "double backward" in program:
            loss = sum((g * g).sum() for g in torch.autograd.grad(loss, weights, create_graph=True))
        y = y.detach().clone()
        loss.backward()
        if "accumulation" in program:
            self.output(another).sum().backward()
        return [y, *(weight.grad for weight in weights)]

    def output(self, x):
        program = self.program
        if "subclass" in program or "wrapper" in program:
            x = Wrapper(x) if "wrapper" in program else x.as_subclass(Tagged)
        with contextlib.ExitStack() as stack:
            if "autocast" in program:
                cache = "capture" not in program  # Torch's manual requires this.
                stack.enter_context(torch.autocast(x.device.type, torch.float16, True, cache))
            if "saved-tensor hooks" in program:
                hooks = (lambda saved: saved.detach().clone()), torch.clone
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            if "copies in hooks" in program:
                hooks = self.download, self.upload
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            return self.forward(x).float()

    def download(self, saved):
        if type(saved) is not torch.Tensor or saved.device != self.device:
            return saved.detach()
        host = ds.empty_pinned(saved.shape, dtype=saved.dtype)
        ds.copy(host, saved.detach(), stream=self.sides["copies"])
        return host, torch.empty_like(saved, device="meta").stride()

    def upload(self, packed):
        if isinstance(packed, torch.Tensor):
            return packed
        host, strides = packed
        saved = torch.empty_strided(host.shape, strides, dtype=host.dtype, device=self.device)
        ds.copy(saved, host, stream=self.sides["copies"]).wait()
        return saved

    def middle(self, calls, h):
        def both(h):
            return self.overlapped(*map(self.delayed, calls(h)))

        if "checkpoint" in self.program or "reentrant checkpoint" in self.program:
            reentrant = "reentrant checkpoint" in self.program
            return checkpoint(both, h, use_reentrant=reentrant, preserve_rng_state=False)
        return both(h)

    def delayed(self, call):
        """`call`, with a stall before its forward work and before its backward work."""

        def delayed():
            self.pause()
            if "checkpoint in a branch" in self.program:
                y = checkpoint(call, use_reentrant=False, preserve_rng_state=False)
            else:
                y = call()
            y = y * 1
            if y.requires_grad:
                y.register_hook(self.pause)
            return y

        return delayed

    def pause(self, gradient=None):
        if self.stalled is not None and (
            self.stalled == ds.current_stream()
            or (self.slow == "copies" and "capture" not in self.program)
        ):
            stall(self.stalled, self.seconds)

    def overlapped(self, f, g):
        first, second, overlap = self.sides["first"], self.sides["second"], self.program.overlap
        if first is None or overlap == "copies only":
            return f() + g()
        if overlap == "fork last":
            return f() + ds.fork(first, g).join()
        if overlap == "mapped":
            y, z = ds.as_stream_list([first, second]).map(lambda call: call(), [f, g])
            return y + z

        def fork_first(side):
            branch = ds.fork(side, f)
            z = g()
            return branch.join() + z

        return (
            ds.fork(first, fork_first, second).join() if overlap == "nested" else fork_first(first)
        )


def plain(tensor):
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return (
        (tensor.inner if isinstance(tensor, Wrapper) else tensor).detach().as_subclass(torch.Tensor)
    )
