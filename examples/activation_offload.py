"""Trains a Llama with its activations on the host: `python examples/activation_offload.py`."""

import contextlib

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import devstreams as ds

#: How many transfers may be under way. The device has room for about this many activations.
AHEAD = 4


def offloading(side, worth_moving):
    """Hooks for one forward pass, which send what it saves to the host, and fetch it back."""
    hosts, downloads, uploads = [], [], {}

    def pack(x):
        if not worth_moving(x):
            return x.detach()
        hosts.append(pinned_like(x))
        downloads.append(ds.copy(hosts[-1], x.detach(), stream=side))
        if len(downloads) > AHEAD:
            downloads.pop(0).wait()  # From here on, its memory can be used again.
        return len(hosts) - 1

    def unpack(packed):
        if isinstance(packed, torch.Tensor):
            return packed
        while len(hosts) > max(0, packed - AHEAD):
            x = torch.empty_like(hosts[-1], device=side.device)
            done = ds.copy(x, hosts.pop(), stream=side)
            uploads[len(hosts)] = x, done
        x, done = uploads.pop(packed)
        done.wait()
        return x

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def pinned_like(x):
    strides = torch.empty_like(x, device="meta").stride()
    return ds.empty_pinned(x.numel(), dtype=x.dtype).as_strided(x.shape, strides)


def make_model(device, width=64, layers=2):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(device)


def large_activations(model, least_bytes):
    """Tells them from small tensors, and from the weights, which autograd saves too."""
    weights = {weight.untyped_storage() for weight in model.parameters()}
    return lambda x: x.nbytes >= least_bytes and x.untyped_storage() not in weights


def backward(model, tokens, hooks):
    model.zero_grad()
    with hooks:
        loss = model(tokens, labels=tokens).loss
    loss.backward()


def main():
    device = ds.current_device()
    model, serial, side = make_model(device), make_model(device), ds.Stream(device)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, serial)]
    for _ in range(3):
        tokens = torch.randint(256, (4, 32)).to(device)
        backward(model, tokens, offloading(side, large_activations(model, 4096)))
        backward(serial, tokens, contextlib.nullcontext())
        for mine, wanted in zip(model.parameters(), serial.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, wanted.grad)
        for optimizer in optimizers:
            optimizer.step()
    print(f"same gradients as the serial version on {device}")


if __name__ == "__main__":
    main()
