"""A reference for Kimi K3's text model, which transformers lacks, and its tiny checkpoints.

Delta attention, latent attention and routing are transformers' Kimi Linear modules, and the bounded
decay is its GLM-5 Next gate. The output gates, SiTU, the latent experts and the attention residuals
are written here.
"""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import KimiLinearConfig
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate
from transformers.models.kimi_linear import modeling_kimi_linear as kimi

from harness import tiny
from harness.quantize import FILE

UNUSED = "vision_tower.patch_embed.weight"


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def norm(config, size=None):
    return kimi.KimiLinearRMSNorm(size or config.hidden_size, config.rms_norm_eps)


class Delta(kimi.KimiLinearDeltaAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.activation = "silu"
        bound = config.linear_attn_config["gate_lower_bound"]
        self.forget_gate = Glm5NextTextForgetGate(
            SimpleNamespace(**vars(config), linear_lower_bound=bound)
        )
        self.g_proj = linear(config.hidden_size, self.qkv_dim)
        del self.g_a_proj, self.g_b_proj
        self.g_a_proj, self.g_b_proj = nn.Identity(), self.g_proj.forward


class Latent(kimi.KimiLinearAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.g_proj = linear(config.hidden_size, self.o_proj.in_features)

    def forward(self, x):
        future = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
        gate = self.g_proj(x).sigmoid()
        with self.o_proj.register_forward_pre_hook(lambda _, heads: heads[0] * gate):
            return super().forward(x, future)[0]


class Mlp(nn.Module):
    def __init__(self, config, features, width, names=("gate_proj", "up_proj", "down_proj")):
        super().__init__()
        self.betas = config.activation_situ_beta, config.activation_situ_linear_beta
        self.maps = linear(features, width), linear(features, width), linear(width, features)
        for name, module in zip(names, self.maps, strict=True):
            self.add_module(name, module)

    def forward(self, x):
        (gate, up, down), (a, b) = self.maps, self.betas
        return down(a * (gate(x) / a).tanh() * gate(x).sigmoid() * b * (up(x) / b).tanh())


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        width = config.moe_intermediate_size
        self.gate = kimi.KimiLinearTopkRouter(config)
        self.experts = nn.ModuleList(
            Mlp(config, latent, width, ("w1", "w3", "w2")) for _ in range(config.num_experts)
        )
        self.shared_experts = Mlp(config, hidden, width * config.num_shared_experts)
        self.routed_expert_down_proj = linear(hidden, latent)
        self.routed_expert_norm = (
            norm(config, latent) if config.latent_moe_use_norm else nn.Identity()
        )
        self.routed_expert_up_proj = linear(latent, hidden)

    def forward(self, x):
        _, weights, chosen = self.gate(x)
        latent = self.routed_expert_down_proj(x)
        routed = sum(
            (weights * (chosen == index)).sum(-1, keepdim=True) * expert(latent)
            for index, expert in enumerate(self.experts)
        )
        return self.routed_expert_up_proj(self.routed_expert_norm(routed)) + self.shared_experts(x)


def mix(sums, res_norm, res_proj):
    stack = torch.stack(sums)
    return (res_proj(res_norm(stack)).softmax(0) * stack).sum(0)


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        hidden = config.hidden_size
        self.starts_block = index % config.attn_res_block_size == 0
        full = config.layer_types[index] == "full_attention"
        self.self_attn = (Latent if full else Delta)(config, index)
        dense = config.mlp_layer_types[index] == "dense"
        self.mlp = Mlp(config, hidden, config.intermediate_size) if dense else Experts(config)
        self.input_layernorm, self.post_attention_layernorm = norm(config), norm(config)
        self.self_attention_res_norm, self.self_attention_res_proj = norm(config), linear(hidden, 1)
        self.mlp_res_norm, self.mlp_res_proj = norm(config), linear(hidden, 1)

    def forward(self, sums):
        """Changes `sums`: those of the finished blocks, and then the running one."""
        x = mix(sums, self.self_attention_res_norm, self.self_attention_res_proj)
        if self.starts_block:
            sums.append(torch.zeros_like(x))
        sums[-1] = sums[-1] + self.self_attn(self.input_layernorm(x))
        x = mix(sums, self.mlp_res_norm, self.mlp_res_proj)
        sums[-1] = sums[-1] + self.mlp(self.post_attention_layernorm(x))


class Model(nn.Module):
    def __init__(self, text_config):
        super().__init__()
        config = KimiLinearConfig(**text_config, attn_implementation="eager")
        hidden, layers = config.hidden_size, range(config.num_hidden_layers)
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.layers = nn.ModuleList(Layer(config, index) for index in layers)
        self.output_attn_res_norm, self.output_attn_res_proj = norm(config), linear(hidden, 1)
        self.norm, self.lm_head = norm(config), linear(hidden, config.vocab_size)
        self.padded_heads = max(config.linear_head_dim, config.linear_num_heads)

    def forward(self, tokens):
        sums = [self.embed_tokens(torch.tensor([tokens]))]
        for layer in self.layers:
            layer(sums)
        x = mix(sums, self.output_attn_res_norm, self.output_attn_res_proj)
        return self.lm_head(self.norm(x))[0]

    def as_released(self):
        """Views of the weights, under the release's names."""
        views = {}
        for name, tensor in self.state_dict().items():
            layer, in_mlp, _ = name.partition(".mlp.")
            if in_mlp and isinstance(self.get_submodule(layer).mlp, Experts):
                name = name.replace(".mlp.", ".block_sparse_moe.")
            prefix = "language_model." if name == "lm_head.weight" else "language_model.model."
            name = prefix + name.replace("forget_gate.", "")
            if ".conv1d." in name:
                for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                    views[name.replace("conv1d", f"{letter}_conv1d")] = part
            else:
                views[name] = tensor
        return views


def save(folder, config):
    """In bfloat16, with A_log padded and a tensor of the vision tower."""
    model = Model(config["text_config"])
    tiny.randomize(model)
    tensors = {UNUSED: torch.ones(3)}
    for name, view in model.as_released().items():
        tensors[name] = view.bfloat16()
        if name.endswith("A_log"):
            tensors[name] = nn.functional.pad(view, (0, model.padded_heads - len(view)))
    folder.mkdir()
    save_file(tensors, folder / FILE, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    tiny.save_tokenizer(folder)


def load_reference(folder):
    """As oracle.load_reference."""
    model = Model(json.loads((folder / "config.json").read_text())["text_config"]).eval()
    tensors = load_file(folder / FILE)
    for name, view in model.as_released().items():
        view.copy_(tensors[name][: len(view)])
    return model
