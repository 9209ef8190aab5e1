"""A branch gives the serial program's results beside torch's other features."""

import pytest
import torch
from hazards import SIZE, late, scribble, values
from torch.utils.checkpoint import checkpoint

import devstreams as ds
from devstreams.testing import stall

WIDTH = 32
not_simulated = pytest.mark.ds_backends("cpu", "cuda", "rocm")
on_gpus = pytest.mark.ds_backends("cuda", "rocm")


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


@on_gpus
@pytest.mark.ds_no_race_check("the checker does not compile")
def test_replayed_functions_do_not_overlap(ds_stream, make):
    a, b = (make().requires_grad_(False) for _ in range(2))
    forked = torch.compile(lambda x: a(x), mode="reduce-overhead")
    beside = torch.compile(lambda x: b(x) * 1, mode="reduce-overhead")
    host = ds.empty_pinned(8, WIDTH)
    for _ in range(5):
        x = make(8)
        torch.compiler.cudagraph_mark_step_begin()
        branch = ds.fork(ds_stream, late(forked, 0.02), x)
        torch.testing.assert_close(beside(x) + branch.join(), b(x) + a(x))
    for _ in range(5):
        x = make(8)
        torch.compiler.cudagraph_mark_step_begin()
        stall(ds_stream, 0.02)
        done = ds.copy(host, beside(x), stream=ds_stream)
        torch.compiler.cudagraph_mark_step_begin()
        beside(x * 0)
        done.synchronize()
        torch.testing.assert_close(host, b(x).cpu())
    torch.compiler.reset()
