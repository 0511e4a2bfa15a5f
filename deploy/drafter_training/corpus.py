"""The target's own answers to the training prompts, with the hidden states that came with them."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

TEMPERATURE = 0.7
TOP_K = 20
BATCH = 128


@dataclass
class Answer:
    tokens: torch.Tensor  # [length], the prompt's and then the answer's
    prompt_length: int
    taps: torch.Tensor  # [length - 1, taps * width]
    final: torch.Tensor  # [length - 1, width], what the target's head reads


class FixedCache:
    """Keys and values in buffers of their final size: growing them costs as much as the model."""

    def __init__(self, config: Any, batch: int, length: int) -> None:
        shape = (batch, config.num_key_value_heads, length, config.head_dim)
        self.buffers = [torch.zeros(2, *shape) for _ in range(config.num_hidden_layers)]
        self.length = 0

    def update(self, keys: Any, values: Any, layer: int, *_: Any) -> tuple[Any, Any]:
        end = self.length + keys.shape[2]
        buffer = self.buffers[layer]
        buffer[0, :, :, self.length : end] = keys
        buffer[1, :, :, self.length : end] = values
        return buffer[0, :, :, :end], buffer[1, :, :, :end]


def grouped_attention(_: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """Attention that reads each key once for all the heads that share it."""
    batch, heads, rows, size = q.shape
    group = heads // k.shape[1]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        q.reshape(batch, -1, group * rows, size),
        k,
        v,
        mask.repeat(1, 1, group, 1),
        scale=options["scaling"],
    )
    return mixed.reshape(batch, heads, rows, size).transpose(1, 2), None


AttentionInterface.register("grouped", grouped_attention)


class Batch:
    """Sequences that start with one prefix and go through the target side by side."""

    def __init__(self, target: Any, taps: list[int], prefix: list[int], room: int) -> None:
        self.trunk, self.tap_layers = target.model, taps
        self.cache = FixedCache(target.config, 1, len(prefix) + room)
        self.real = torch.zeros(1, 0, dtype=torch.bool)  # [sequences, columns], false for padding
        self.prefix_states = self.feed(torch.tensor([prefix]))

    def keep(self, sequences: torch.Tensor) -> None:
        for layer, buffer in enumerate(self.cache.buffers):
            self.cache.buffers[layer] = buffer[:, sequences]
        self.real = self.real[sequences]

    def feed(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the taps and the final states. A negative token is padding."""
        rows = tokens.shape[1]
        self.real = torch.cat([self.real, tokens >= 0], 1)
        causal = torch.ones(rows, self.real.shape[1], dtype=torch.bool).tril(self.cache.length)
        mask = (causal & self.real[:, None])[:, None]
        x = self.trunk.embed_tokens(tokens.clamp(min=0))
        turns = self.trunk.rotary_emb(x, self.real.cumsum(1)[:, -rows:] - 1)
        taps = []
        for index, layer in enumerate(self.trunk.layers):
            x = layer(x, mask, past_key_values=self.cache, position_embeddings=turns)
            if index in self.tap_layers:
                taps.append(x)
        self.cache.length += rows
        return torch.cat(taps, -1).bfloat16(), self.trunk.norm(x)


def answer_batch(
    target: Any, taps: list[int], prompts: list[list[int]], limit: int, mass: torch.Tensor
) -> list[Answer]:
    """Answers the prompts, and adds every distribution that was drawn from to `mass`."""
    prefix = list(os.path.commonprefix([prompt[:-1] for prompt in prompts]))
    rests = [prompt[len(prefix) :] for prompt in prompts]
    width = max(map(len, rests))
    batch = Batch(target, taps, prefix, width + limit)
    batch.keep(torch.zeros(len(prompts), dtype=torch.long))
    tokens = [list(prompt) for prompt in prompts]
    states = [[tuple(state[0] for state in batch.prefix_states)] for _ in prompts]
    ends = torch.tensor(target.generation_config.eos_token_id).view(-1)
    going = torch.arange(len(prompts))
    fed = torch.tensor([[-1] * (width - len(rest)) + rest for rest in rests])
    for _ in range(limit):
        tapped, final = batch.feed(fed)
        logits = target.lm_head(final[:, -1])
        mass += logits[fed[:, -1] >= 0].softmax(-1).sum(0)
        best = logits.topk(TOP_K)
        drawn = best.indices.gather(1, (best.values / TEMPERATURE).softmax(-1).multinomial(1))
        for row, sequence in enumerate(going.tolist()):
            if fed[row, -1] >= 0:
                real = fed[row] >= 0
                states[sequence].append((tapped[row, real], final[row, real]))
                tokens[sequence].append(int(drawn[row]))
        fed = drawn.masked_fill(torch.isin(drawn, ends) | (fed[:, -1:] < 0), -1)
        live = (fed[:, 0] >= 0).nonzero()[:, 0]
        if len(live) < BATCH // 16:
            break
        if len(live) < 0.85 * len(going):
            batch.keep(live)
            going, fed = going[live], fed[live]
    return [
        Answer(
            torch.tensor(text),
            len(prompt),
            torch.cat([state[0] for state in kept]),
            torch.cat([state[1] for state in kept]).bfloat16(),
        )
        for text, prompt, kept in zip(tokens, prompts, states, strict=True)
    ]


def states_after_each_token(target: Any, prefix: list[int], tokens: torch.Tensor) -> torch.Tensor:
    """The final state when each of `tokens` follows `prefix`, with no other context."""
    states = []
    for some in tokens.split(4 * BATCH):
        batch = Batch(target, [0], prefix, 1)
        batch.keep(torch.zeros(len(some), dtype=torch.long))
        states.append(batch.feed(some[:, None])[1][:, 0])
    return torch.cat(states)
