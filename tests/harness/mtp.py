"""Tiny random multi-token prediction layers, and their rounds as transformers computes them.

The layer and its last norm are a transformers model of one layer. Its rows are numbered as in
training: row t joins the hidden state at t with the token at t + 1.
"""

import json
import shutil

import torch
from safetensors.torch import load_file

from harness import oracle, quantize, tiny

STEPS = 3
# The parts that a model of one layer lacks, by role.
DEEPSEEK = {"embedding": "enorm", "hidden": "hnorm", "projection": "eh_proj"}
QWEN = {"embedding": "pre_fc_norm_embedding", "hidden": "pre_fc_norm_hidden", "projection": "fc"}


def published_names(folder):
    """The module of each role in the checkpoint at `folder`."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"].startswith("qwen"):
        prefix, roles = "mtp", {**QWEN, "norm": "norm", "layer": "layers.0"}
    else:
        prefix = f"model.layers.{config['num_hidden_layers']}"
        roles = {**DEEPSEEK, "norm": "shared_head.norm", "layer": ""}
    return {role: f"{prefix}.{name}".rstrip(".") for role, name in roles.items()}


def renamed(names, one_layer):
    """For each tensor of the model of one layer, its name in the checkpoint."""
    pairs = {"model.norm.weight": f"{names['norm']}.weight"}
    for name in load_file(one_layer / quantize.FILE):
        if ".layers.0." in name:
            pairs[name] = f"{names['layer']}.{name.partition('.layers.0.')[2]}"
        elif name.endswith("language_model.norm.weight"):
            pairs[name] = pairs.pop("model.norm.weight")
    return pairs


def add_layer(folder, one_layer, settings):
    """Adds a layer to the checkpoint in `folder`, which `settings` made, under the published names.

    `one_layer` is the folder for the model that stands for it.
    """
    own = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    if settings["family"].startswith("Qwen"):
        own = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    tiny.save_model(one_layer, **settings | own)
    names, stored = published_names(folder), load_file(one_layer / quantize.FILE)
    # Reversed, since the same seed made the target's first layer.
    added = {new: stored[old].flip(-1) for old, new in renamed(names, one_layer).items()}
    width = settings["hidden_size"]
    added[f"{names['projection']}.weight"] = 0.15 * torch.randn(width, 2 * width)
    added |= {f"{names[role]}.weight": 0.5 + torch.rand(width) for role in ("embedding", "hidden")}
    quantize.edit_tensors(folder, lambda tensors: tensors.update(added))


class Reference:
    """Reads the target and its layer from `folder`."""

    def __init__(self, folder, one_layer):
        names, stored = published_names(folder), load_file(folder / quantize.FILE)
        own = {old: stored[new].clone() for old, new in renamed(names, one_layer).items()}
        copy = shutil.copytree(one_layer, one_layer.with_name(f"{folder.name}-layer"))
        quantize.edit_tensors(copy, lambda tensors: tensors.update(own))
        self.target, self.layer = oracle.load_model(folder), oracle.load_model(copy).model
        self.projection = stored[f"{names['projection']}.weight"].float()
        self.norms = {}
        for role in ("embedding", "hidden"):
            norm = type(self.layer.norm)(len(self.projection), self.layer.config.rms_norm_eps)
            norm.weight.data = stored[f"{names[role]}.weight"].float()
            self.norms[role] = norm

    def project(self, tokens, hidden):
        embedded = self.target.model.embed_tokens(torch.tensor(tokens))
        joined = [self.norms["embedding"](embedded), self.norms["hidden"](hidden)]
        return torch.cat(joined, -1) @ self.projection.T

    def last_row(self, rows, first_step_row):
        """The layer's output, before and after its norm."""
        seen = {}
        hooks = [self.layer.norm.register_forward_pre_hook(lambda _, args: seen.update(x=args[0]))]
        mask = None
        if getattr(self.target.config, "index_share_for_mtp_iteration", False):

            def share(_module, _args, selected):
                selected[:, first_step_row:] = selected[:, first_step_row].clone()

            hooks.append(self.layer.layers[0].self_attn.indexer.register_forward_hook(share))
            mask = torch.full((len(rows), len(rows)), torch.finfo(rows.dtype).min).triu(1)
            mask[first_step_row:] = mask[first_step_row].clone()
            mask = mask[None, None]
        normed = self.layer(inputs_embeds=rows[None], attention_mask=mask, use_cache=False)
        for hook in hooks:
            hook.remove()
        return seen["x"][0, -1], normed.last_hidden_state[0, -1]

    @torch.no_grad()
    def round(self, tokens):
        """The arrays of the greedy round whose anchor is the last of `tokens`."""
        states = self.target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        rows, ids = self.project(tokens[1:], states[0]), tokens[-1:]
        first_step_row, steps = len(rows) - 1, []
        for _ in range(STEPS):
            output, hidden = self.last_row(rows, first_step_row)
            logits = self.target.lm_head(hidden)
            steps.append((output[None], hidden, logits))
            ids.append(int(logits.argmax()))
            rows = torch.cat([rows, self.project(ids[-1:], hidden[None])])
        names = ["block_outs", "x_collapsed", "logits_pre"]
        arrays = dict(zip(names, map(torch.stack, zip(*steps, strict=True)), strict=True))
        arrays |= {"main_hidden": states[0, -1], "first_input": rows[first_step_row][None]}
        return {**arrays, "ids": torch.tensor(ids)}
