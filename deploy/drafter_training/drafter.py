"""The dense DSpark drafter in the shape that training needs: many blocks of one text at once."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3


def configure(target: Any, taps: list[int], **sizes: int) -> Any:
    return Qwen3Config(
        architectures=["Qwen3DSparkModel"],
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        num_attention_heads=target.num_attention_heads,
        num_key_value_heads=target.num_key_value_heads,
        head_dim=target.head_dim,
        max_position_embeddings=target.max_position_embeddings,
        rms_norm_eps=target.rms_norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        num_target_layers=target.num_hidden_layers,
        target_layer_ids=taps,
        markov_head_type="vanilla",
        enable_confidence_head=True,
        confidence_head_with_markov=True,
        **sizes,
    )


class Drafter(nn.Module):  # type: ignore[misc]
    """Parameters are named as in DeepSpec's checkpoints."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, rank = config.hidden_size, config.markov_rank
        self.config = config
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(
            qwen3.Qwen3DecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding(config.vocab_size, rank),
                "markov_w2": nn.Linear(rank, config.draft_vocab_size, bias=False),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + rank, 1)})
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)

    def forward(self, taps: Any, blocks: Any, anchors: Any, previous: Any) -> tuple[Any, Any]:
        """Returns logits [texts, anchors * block, draft vocabulary] and confidence logits.

        taps is [texts, length, taps * width], blocks the embedded [texts, anchors * block, width],
        anchors their positions [texts, anchors], and previous the true token before each row's.
        """
        size, length = self.config.block_size, taps.shape[1]
        starts = anchors.repeat_interleave(size, 1)
        rows = torch.arange(starts.shape[1])
        before = torch.arange(length).expand(len(taps), -1)
        cos, sin = self.rotary(blocks, torch.cat([before, starts + rows % size], 1))
        own_block = (rows[:, None] // size == rows // size).expand(len(taps), -1, -1)
        seen = torch.cat([before[:, None] < starts[..., None], own_block], 2)[:, None]

        def heads(x: Any) -> Any:
            return x.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)

        def turn(x: Any) -> Any:
            last = slice(-x.shape[2], None)
            return x * cos[:, None, last] + qwen3.rotate_half(x) * sin[:, None, last]

        context, y = self.hidden_norm(self.fc(taps)), blocks
        for layer in self.layers:
            attention, normed = layer.self_attn, layer.input_layernorm(y)
            both = torch.cat([context, normed], 1)
            mixed = nn.functional.scaled_dot_product_attention(
                turn(attention.q_norm(heads(attention.q_proj(normed)))),
                turn(attention.k_norm(heads(attention.k_proj(both)))),
                heads(attention.v_proj(both)),
                seen,
                enable_gqa=True,
            )
            y = y + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            y = y + layer.mlp(layer.post_attention_layernorm(y))
        hidden, markov = self.norm(y), self.markov_head["markov_w1"](previous)
        logits = self.lm_head(hidden) + self.markov_head["markov_w2"](markov)
        return logits, self.confidence_head["proj"](torch.cat([hidden, markov], -1))[..., 0]

    def save(self, folder: Path, vocabulary: Any, tap_scale: Any) -> None:
        """`tap_scale` is what the taps were multiplied by in training."""
        tensors = dict(self.state_dict())
        tensors["fc.weight"] = tensors["fc.weight"] * tap_scale
        tensors = {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config.to_dict(), indent=2) + "\n")
