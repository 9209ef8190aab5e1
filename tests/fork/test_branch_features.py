"""A branch gives the serial program's results beside torch's other features."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hazards import SIZE, late, scribble, values
from subclasses import Wrapper
from torch.utils.checkpoint import checkpoint

import devstreams as ds
from devstreams.testing import stall

WIDTH = 32
not_simulated = pytest.mark.ds_backends("cpu", "cuda", "rocm")
with_replays = pytest.mark.ds_backends("cuda", "rocm", "npu")


@pytest.fixture
def make(ds_device):
    """`make()` is a small network, and `make(rows)` an input for it."""
    torch.manual_seed(0)

    def make(rows=None):
        if rows is not None:
            return torch.randn(rows, WIDTH).to(ds_device)
        first, second = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        return torch.nn.Sequential(first, torch.nn.Tanh(), second).to(ds_device)

    return make


def same(got, wanted):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(got, wanted, strict=True))


@pytest.mark.parametrize("slow", ["branch", "caller"])
def test_two_streams_share_one_model_under_autocast(ds_stream, ds_device, make, slow):
    model, a, b = make(), make(8), make(8)
    with torch.autocast(ds_device.type, torch.float16):
        wanted = [model(a).cpu(), model(b).cpu()]
    with torch.no_grad():
        for weight in model.parameters():  # So that a stale cast is a wrong one.
            weight.mul_(-1)
    with torch.autocast(ds_device.type, torch.float16):
        branch = ds.fork(ds_stream, late(model) if slow == "branch" else model, a * -1)
        y = (model if slow == "branch" else late(model))(b * -1)
        assert torch.is_autocast_cache_enabled()
        assert same([branch.join() * -1, y * -1], wanted)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", ["fork first", "fork last"])
def test_a_branch_inside_a_checkpoint(ds_stream, make, order, reentrant):
    shared, routed, x = make(), make(), make(8).requires_grad_()

    def block(x, side):
        if order == "fork last":
            return late(routed, 0.02)(x) + ds.fork(side, shared, x).join()
        branch = ds.fork(side, late(shared, 0.02), x)
        return routed(x) + branch.join()

    def gradients(side):
        leaves = [x, *shared.parameters(), *routed.parameters()]
        for leaf in leaves:
            leaf.grad = None
        checkpoint(block, x, side, use_reentrant=reentrant).sum().backward()
        return [leaf.grad.cpu() for leaf in leaves]

    wanted = gradients(None)
    scribble(x.device)
    assert same(gradients(ds_stream), wanted)


def test_a_saved_input_survives_when_the_result_is_hidden(ds_stream, full):
    other, weight, results = full(1, SIZE).requires_grad_(), full(1, SIZE).requires_grad_(), []
    for _ in range(2):
        weight.grad = None
        early = other * full(7, SIZE)  # Its backward runs last, and allocates on this stream.
        ds.fork(ds_stream, lambda x: results.append(weight * x), full(3, SIZE)).join()
        results[0].register_hook(lambda _: stall(ds_stream, 0.05))
        (early + results.pop()).sum().backward()
        assert values(weight.grad) == [3]


@not_simulated
def test_an_attention_layer_keeps_its_fused_path(ds_stream, ds_device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(ds_device).eval()
    x, padding = torch.randn(2, 6, WIDTH), torch.arange(6) >= torch.tensor([[4], [6]])
    inputs = {"src": x.to(ds_device), "src_key_padding_mask": padding.to(ds_device)}
    with torch.no_grad():
        assert same([ds.fork(ds_stream, model, **inputs).join()], [model(**inputs)])


@not_simulated
def test_a_transformers_cache_is_kept_while_a_branch_reads_it(ds_stream, ds_device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=WIDTH, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).to(ds_device).eval()
    tokens = torch.randint(64, (2, 9)).to(ds_device)

    @torch.no_grad()
    def logits(side):
        cache = model(tokens[:, :8]).past_key_values
        shape = cache.layers[0].keys.shape
        for layer in model.model.layers:
            layer.register_forward_pre_hook(lambda *_: stall(ds.current_stream(), 0.01))
        branch = ds.fork(side, model, tokens[:, 8:], past_key_values=cache)
        _ = [torch.full(shape, 9.0, device=ds_device) for _ in range(20)]
        return branch.join().logits

    assert same([logits(ds_stream)], [logits(None)])


@pytest.fixture
def replayed(ds_device, graphs):
    """`replayed(fn)` is `fn` compiled into graphs that share one pool of memory."""
    options = {"mode": "reduce-overhead"} if ds_device.type == "cuda" else {"backend": "npugraphs"}
    yield lambda fn: torch.compile(fn, **options)
    torch.compiler.reset()


def next_step(device):
    mark = "cudagraph_mark_step_begin" if device.type == "cuda" else "npugraph_mark_step_begin"
    getattr(torch.compiler, mark)()


@with_replays
@torch.no_grad()
def test_replayed_functions_do_not_overlap(ds_stream, ds_device, full, replayed):
    forked, beside = replayed(lambda x: (x * 2).tanh() * 0 + x), replayed(lambda x: x * x + x)
    for value in range(5):
        x = full(value)
        next_step(ds_device)
        branch = ds.fork(ds_stream, late(forked, 0.02), x)
        assert values(beside(x) + branch.join()) == [value * value + 2 * value]


@with_replays
@torch.no_grad()
def test_other_threads_fork_and_copy_beside_replays(ds_stream, ds_device, full, replayed):
    x, host = full(2), ds.empty_pinned(1024)
    replayed(lambda x: x + x)(x)

    def work():
        ds.copy(host, ds.fork(ds_stream, torch.neg, x).join(), stream=ds_stream).synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert values(host) == [-2]


@with_replays
@torch.no_grad()
def test_a_copy_of_a_replays_result_comes_before_the_next_replay(ds_stream, full, replayed):
    double, host = replayed(lambda x: x + x), ds.empty_pinned(1024)
    for value in range(5):
        x, other = full(value), full(-1)
        stall(ds_stream, 0.05)
        next_step(x.device)
        done = ds.copy(host, double(x), stream=ds_stream)
        dropped = ds.empty_pinned(1024)
        kept = weakref.ref(dropped.untyped_storage())
        next_step(x.device)
        last = double(other)
        ds.copy(dropped, last, stream=ds_stream)
        del dropped, last
        assert kept() is not None or done.query()
        done.synchronize()
        assert values(host) == [2 * value]


def test_a_compiled_function_may_replace_its_state(ds_stream, ds_device, full):
    class Decay(torch.nn.Module):
        def forward(self, x):
            self.state = self.state * x
            return self.state + 1

    def backend(graph, inputs):
        """Like inductor's code, it hides its calls from function modes."""

        def run(*inputs):
            with torch._C.DisableTorchFunction():
                return graph(*inputs)

        return run

    module, x = Decay(), full(2, SIZE)
    module.state = full(1, SIZE)
    compiled = torch.compile(module, backend="inductor" if x.is_cuda else backend)
    ds.fork(ds_stream, compiled, x).join()
    module.state = full(3, SIZE)
    branch = ds.fork(ds_stream, late(compiled, 0.3), x)
    scribble(ds_device)
    ds.current_stream().synchronize()
    assert ds_stream.query() == (ds_device.type == "cpu")
    assert values(branch.join()) == [7]
    torch.compiler.reset()


def test_a_compiled_function_that_shows_no_graph_is_waited_for(ds_stream, full):
    x, compiled = full(1), torch.compile(lambda: None, backend="eager")
    branch = ds.fork(ds_stream, late(lambda: (x.add_(1), compiled())))
    assert values(x) == [2]
    branch.join()


@not_simulated
def test_a_lazy_module_can_be_forked(ds_stream, ds_device, make):
    lazy, x = torch.nn.LazyLinear(3, device=ds_device), make(8)
    assert same([ds.fork(ds_stream, lazy, x).join()], [lazy(x)])


def test_a_branch_may_swap_a_modules_weights(ds_stream, ds_device, full):
    module = torch.nn.ParameterList([full(3), Wrapper(full(4))])
    holder = torch.nn.Module()
    holder.register_buffer("mean", full(0))
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ds.fork(ds_stream, module.half).join()
        ds.fork(ds_stream, holder.load_state_dict, {"mean": full(5)}).join()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert (module[0].dtype, values(module[0]), values(module[1].inner)) == (torch.half, [3], [4])
    assert values(holder.mean) == [5]


def test_a_branch_may_keep_a_view_that_autograd_cannot_use(ds_stream, full):
    weight = full(1).requires_grad_()

    def fn():
        first, _ = (h := weight * 2).chunk(2)
        return first, h.add_(1)

    ds.fork(ds_stream, fn).join()[1].sum().backward()
    assert values(weight.grad) == [2]


def test_a_subclass_is_asked_nothing_that_the_function_does_not_ask(ds_stream, full):
    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "added" if func is torch.add else NotImplemented

    x = full(1).as_subclass(Strict)
    assert ds.fork(ds_stream, lambda: torch.add(x, x)).join() == "added"
