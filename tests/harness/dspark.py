"""Tiny random DSpark drafters of both forms, assembled from transformers' layers."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from harness import quantize, tiny

DENSE = {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "intermediate_size": 56,
    "max_position_embeddings": 2048,
    "block_size": 5,
    "mask_token_id": 299,
    "markov_rank": 11,
}


def linear(inputs, outputs, bias=False):
    return nn.Linear(inputs, outputs, bias)


class ContextInFront:
    """Stands in for a cache, and so puts the context's keys and values before a block's."""

    def __init__(self, keys, values):
        self.keys, self.values = keys, values

    def update(self, keys, values, *_):
        return torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)


class Reference(nn.Module):
    """What the forms share. `target` is a list, to keep its parameters out of the drafter's."""

    def add_heads(self, width, tokens, draft_tokens, rank, gated=False, bias=False, joined=True):
        self.markov_head = nn.ModuleDict()
        if rank:
            self.markov_head["markov_w1"] = nn.Embedding(tokens, rank)
            self.markov_head["markov_w2"] = linear(rank, draft_tokens)
        if gated:
            self.markov_head["gate_proj"] = linear(width + rank, rank, True)
        self.confidence_head = nn.ModuleDict({"proj": linear(width + rank * joined, 1, bias)})

    def tap(self, tokens):
        model, outputs = self.target[0].model, {}
        modules = {-1: model.embed_tokens, **dict(enumerate(model.layers))}
        hooks = [
            modules[at].register_forward_hook(lambda _, __, out, at=at: outputs.update({at: out}))
            for at in set(self.taps)
        ]
        model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        states = [outputs[at][0] for at in self.taps]
        return torch.cat([state.mean(1) if state.dim() == 3 else state for state in states], -1)

    @torch.no_grad()
    def round(self, tokens):
        """The arrays of the greedy round whose anchor is the last of `tokens`."""
        taps, anchor = self.tap(tokens[:-1]), len(tokens) - 1
        block = torch.tensor([[tokens[-1]] + [self.mask] * (self.block - 1)])
        positions = torch.arange(anchor + self.block)[None]
        context, outs, hidden, logits = self.backbone(taps, block, positions)
        ids, embeds, biased, confidence = [tokens[-1]], [], [], []
        head, judge = self.markov_head, self.confidence_head["proj"]
        for h, row in zip(hidden, logits, strict=True):
            joined = h
            if "markov_w1" in head:
                embeds.append(e := head["markov_w1"].weight[ids[-1]])
                joined = torch.cat([h, e])
                gate = head["gate_proj"](joined).sigmoid() if "gate_proj" in head else 1
                row = row + head["markov_w2"](gate * e)
            biased.append(row)
            confidence.append(judge(joined[: judge.in_features]))
            best = int(row.argmax())
            ids.append(best + int(self.d2t[best]) if hasattr(self, "d2t") else best)
        return {
            "main_hidden": taps[-1],
            "main_x": context[-1],
            "block_outs": torch.cat(outs).flatten(2),
            "x_collapsed": hidden,
            "logits_pre": logits,
            "logits_post": torch.stack(biased),
            **({"markov_embed": torch.stack(embeds)} if embeds else {}),
            "confidence": torch.cat(confidence),
            "ids": torch.tensor(ids),
        }


class Dense(Reference):
    """Saves itself to `folder` in DeepSpec's layout. `own` names the ends that it brings."""

    def __init__(self, folder, target, own=(), **settings):
        super().__init__()
        width, tokens = target.config.hidden_size, target.config.vocab_size
        settings = {**DENSE, "hidden_size": width, "vocab_size": tokens, **settings}
        config = transformers.Qwen3Config(**settings, attn_implementation="eager")
        self.target, self.taps = [target], config.target_layer_ids
        self.settings, self.first_row = settings, int(not settings.get("sample_from_anchor", True))
        self.block, self.mask = config.block_size, config.mask_token_id
        self.fc = linear(len(self.taps) * width, width)
        self.hidden_norm, self.norm = qwen3.Qwen3RMSNorm(width), qwen3.Qwen3RMSNorm(width)
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, index) for index in layers)
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        draft_tokens = settings.get("draft_vocab_size", tokens)
        self.add_heads(
            width,
            tokens,
            draft_tokens,
            config.markov_rank,
            gated=settings.get("markov_head_type") == "gated",
            bias=True,
            joined=settings.get("confidence_head_with_markov", True),
        )
        self.embed_tokens = nn.Embedding(tokens, width) if "embed_tokens" in own else None
        self.lm_head = linear(width, draft_tokens) if "lm_head" in own else None
        tiny.randomize(self)
        if draft_tokens < tokens:
            kept = torch.randperm(tokens)[:draft_tokens].sort().values
            self.register_buffer("d2t", kept - torch.arange(draft_tokens))
        folder.mkdir()
        save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(settings))

    def window_mask(self, length):
        """As speculators trains: the window is counted back from the anchor, for every row."""
        keys, rows = torch.arange(length + self.block), length + torch.arange(self.block)[:, None]
        ahead = self.settings.get("sliding_window_non_causal", False)
        seen = (keys >= length - self.settings["sliding_window"]) & ((keys <= rows) | ahead)
        return torch.where(seen, 0, -torch.inf)[None, None]

    def backbone(self, taps, block, positions):
        target, length = self.target[0], len(taps)
        context = self.hidden_norm(self.fc(taps))
        y = (self.embed_tokens or target.model.embed_tokens)(block)
        cos, sin = self.rotary(y, positions)
        outs = []
        for layer in self.layers:
            attention = layer.self_attn
            shape = (1, length, -1, attention.head_dim)
            keys = attention.k_norm(attention.k_proj(context).view(shape)).transpose(1, 2)
            keys, _ = qwen3.apply_rotary_pos_emb(keys, keys, cos[:, :length], sin[:, :length])
            cache = ContextInFront(keys, attention.v_proj(context).view(shape).transpose(1, 2))
            turns = (cos[:, length:], sin[:, length:])
            mask = self.window_mask(length) if attention.sliding_window else None
            y = layer(y, attention_mask=mask, past_key_values=cache, position_embeddings=turns)
            outs.append(y)
        hidden = self.norm(y[0, self.first_row :])
        return context, outs, hidden, (self.lm_head or target.lm_head)(hidden)


OWN_KEYS = ["block_size", "mask_token_id", "markov_rank", "markov_head_type", "draft_vocab_size"]
OWN_KEYS += ["sample_from_anchor", "sliding_window_non_causal", "confidence_head_with_markov"]


def as_speculators(folder):
    """Rewrites a dense drafter in the layout that RedHatAI publishes."""
    layers = json.loads((folder / "config.json").read_text())
    config = {key: layers.pop(key) for key in OWN_KEYS if key in layers}
    del layers["architectures"]
    # The first releases have no such key, and their anchors predict nothing.
    if config.pop("sample_from_anchor", True):
        config["sample_from_anchor"] = True
    config |= {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": [tap + 1 for tap in layers.pop("target_layer_ids")],
        "target_hidden_size": None,
        "transformer_layer_config": {"model_type": "qwen3", **layers},
    }
    (folder / "config.json").write_text(json.dumps(config))
    kept = torch.ones(layers["vocab_size"], dtype=torch.bool)  # Only training reads it.
    quantize.edit_tensors(folder, lambda tensors: tensors.update(t2d=kept))


def as_specforge(folder):
    """Rewrites a dense drafter's config as SpecForge saves one."""
    config = json.loads((folder / "config.json").read_text())
    nested = {key: config.pop(key) for key in ("target_layer_ids", "mask_token_id", "markov_rank")}
    nested |= {"projector_type": "dspark", "confidence_head_alpha": 1.0}
    nested |= {"confidence_head_with_markov": True}
    config |= {"architectures": ["DSparkDraftModel"], "dflash_config": nested}
    (folder / "config.json").write_text(json.dumps(config))


RELEASED_NAMES = {
    r"^blocks\.": "mtp.",
    r"^main_": "mtp.0.main_",
    r"^hc_head\.hc_": "hc_head_",
    r"^(norm|hc_head|markov_head|confidence_head)": r"mtp.2.\1",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    "q_a_norm": "q_norm",
    r"([qo]_[ab]|kv)_proj": r"w\1",
    "sinks": "attn_sink",
    "e_score_correction_bias": "bias",
    r"\.gate_proj": ".w1",
    r"\.up_proj": ".w3",
    r"\.down_proj": ".w2",
}


class DeepseekV4(Reference):
    """Adds itself to the target's checkpoint in `folder`, as released."""

    def __init__(self, folder, target, taps):
        super().__init__()
        config = copy.deepcopy(target.config)
        config.layer_types, config.mlp_layer_types = ["sliding_attention"] * 3, ["moe"] * 3
        width, tokens, rank = config.hidden_size, config.vocab_size, 11
        self.target, self.taps, self.block, self.mask = [target], taps, 5, 299
        self.blocks = nn.ModuleList(v4.DeepseekV4DecoderLayer(config, index) for index in range(3))
        self.main_proj = linear(len(taps) * width, width)
        self.main_norm, self.norm = v4.DeepseekV4RMSNorm(width), v4.DeepseekV4RMSNorm(width)
        self.hc_head = v4.DeepseekV4HyperHead(config)
        self.add_heads(width, tokens, tokens, rank)
        tiny.randomize(self)
        quantize.edit_tensors(folder, lambda tensors: tensors.update(self.as_released()))
        tiny.edit_json(
            folder / "config.json",
            dspark_block_size=self.block,
            dspark_noise_token_id=self.mask,
            dspark_target_layer_ids=taps,
            dspark_markov_rank=rank,
        )

    def as_released(self):
        for name, tensor in self.state_dict().items():
            parts = {name: tensor}
            if ".experts." in name:
                stem, kind = name.rsplit(".", 1)
                kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
                parts = {
                    f"{stem}.{index}.{kind}.weight": part
                    for index, expert in enumerate(tensor)
                    for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True)
                }
            for name, part in parts.items():
                for pattern, replacement in RELEASED_NAMES.items():
                    name = re.sub(pattern, replacement, name)
                yield name, part.clone()

    def backbone(self, taps, block, positions):
        model, length = self.target[0].model, len(taps)
        context = self.main_norm(self.main_proj(taps))
        y = model.embed_tokens(block)
        cos, sin = model.rotary_emb(y, position_ids=positions, layer_type="main")
        y = y.unsqueeze(2).expand(-1, -1, model.config.hc_mult, -1).contiguous()
        outs = []
        for layer in self.blocks:
            keys = layer.self_attn.kv_norm(layer.self_attn.kv_proj(context))[None, None]
            keys = v4.apply_rotary_pos_emb(keys, cos[:, :length], sin[:, :length])
            keys = keys[:, :, -model.config.sliding_window :]
            y = layer(
                y,
                input_ids=block,
                position_embeddings={"main": (cos[:, length:], sin[:, length:])},
                position_ids=positions[:, length:],
                attention_mask=None,
                past_key_values=ContextInFront(keys, keys),
            )
            outs.append(y)
        hidden = self.hc_head(y)[0]
        return context, outs, hidden, self.target[0].lm_head(self.norm(hidden))
