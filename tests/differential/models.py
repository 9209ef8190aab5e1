"""Small models. Each splits its middle into two calls, which may run on two streams."""

import functools

import torch
from torch import nn

WIDTH, ROWS = 32, 8


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(torch.tanh(self.up(x)))


class Model(nn.Module):
    """`middle(calls, h)` decides where and how the two calls are made."""

    def __init__(self, middle):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.middle = middle

    def forward(self, x):
        return self.head(self.middle(self.calls, torch.tanh(self.stem(x))))


class Mlp(Model):
    """Both calls use one set of weights."""

    def __init__(self, middle):
        super().__init__(middle)
        self.blocks = nn.ModuleList([FeedForward()])

    def calls(self, h):
        return [functools.partial(self.blocks[0], h * scale) for scale in (1, -2)]


class Experts(Model):
    """Both calls read one input."""

    def __init__(self, middle):
        super().__init__(middle)
        self.blocks = nn.ModuleList([FeedForward(), FeedForward()])

    def calls(self, h):
        return [functools.partial(expert, h) for expert in self.blocks]


class Llama(Model):
    """Each call goes on with its own sequence, from a cache that the caller has filled."""

    def __init__(self, middle):
        import transformers

        super().__init__(middle)
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=2,
            num_attention_heads=2, initializer_range=0.2,
        )  # fmt: skip
        self.llama = transformers.LlamaModel(config)
        del self.llama.embed_tokens

    @property
    def blocks(self):
        return [layer.mlp for layer in self.llama.layers]

    def calls(self, h):
        def go_on(start):
            h, cache = start.last_hidden_state, start.past_key_values
            return self.llama(inputs_embeds=h, past_key_values=cache).last_hidden_state[0]

        starts = [self.llama(inputs_embeds=h[None] * scale, use_cache=True) for scale in (1, -2)]
        return [functools.partial(go_on, start) for start in starts]


MODELS = {"mlp": Mlp, "experts": Experts, "llama": Llama}
