"""Kimi Linear, Qwen3-Next and Qwen3.5 against transformers; Kimi K3 against harness/kimi_k3.py."""

import functools
import json
import shutil

import pytest
import torch

from harness import kimi_k3, oracle, quantize, refusals, tiny
from harness.protos import ROOT
from harness.refusals import change
from harness.server import request

RELEASED = ROOT / "tests/oracle/released"
DELTA, FULL = "linear_attention", "full_attention"


def linear_attention(delta, full, heads, dim, taps=4):
    sizes = {"num_heads": heads, "head_dim": dim, "short_conv_kernel_size": taps}
    return {"kda_layers": delta, "full_attn_layers": full, **sizes}


KIMI_NARROW = {
    "pad_token_id": None,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "linear_attn_config": linear_attention([1, 2, 4], [3], heads=2, dim=14),
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 18,
    "moe_intermediate_size": 24,
    "num_experts": 8,
    "num_experts_per_token": 2,
}
# Wide enough to be quantised, also on two ranks.
KIMI_WIDE = {
    **KIMI_NARROW,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "linear_attn_config": linear_attention([2], [1], heads=4, dim=48, taps=3),
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 40,
    "kv_lora_rank": 72,
    "v_head_dim": 32,
    "moe_intermediate_size": 64,
    "num_experts": 6,
    "num_experts_per_token": 3,
    "num_shared_experts": 2,
}
QWEN_NARROW = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,
    "tie_word_embeddings": True,
}
QWEN_WIDE = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "layer_types": [DELTA, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 48,
    "linear_conv_kernel_dim": 5,
}
QWEN_MOE = {
    "family": "Qwen3_5MoeText",
    "intermediate_size": ...,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 36,
}
QWEN_NEXT = {**QWEN_MOE, "family": "Qwen3Next", "intermediate_size": 72}
CHECKPOINTS = {
    "kimi-released": {"family": "KimiLinear", **KIMI_NARROW},
    "kimi-modules": {"family": "KimiLinear", **KIMI_WIDE, "released_names": False},
    "k3-narrow": {
        **KIMI_NARROW,
        "q_lora_rank": 28,
        "routed_expert_hidden_size": 30,
        "attn_res_block_size": 3,
    },
    # Its bounds are low enough to bend every activation.
    "k3-wide": {
        **KIMI_WIDE,
        "routed_expert_hidden_size": 64,
        "latent_moe_use_norm": False,
        "attn_res_block_size": 1,
        "activation_situ_beta": 1.5,
        "activation_situ_linear_beta": 2.5,
    },
    "qwen-released": {"family": "Qwen3_5Text", **QWEN_NARROW},
    "qwen-modules": {"family": "Qwen3_5Text", **QWEN_WIDE, "released_names": False},
    "qwen-moe-released": {**QWEN_WIDE, **QWEN_MOE},
    # Two ranks both hold its one key head.
    "qwen-moe-modules": {
        **QWEN_NARROW,
        **QWEN_MOE,
        "num_hidden_layers": 2,
        "layer_types": [FULL, DELTA],
        "linear_num_key_heads": 1,
        "released_names": False,
    },
    "qwen-next-wide": {**QWEN_WIDE, **QWEN_NEXT},
    # Two ranks split the value heads of its one key head.
    "qwen-next-narrow": {
        **QWEN_NARROW,
        **QWEN_NEXT,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 6,
        "linear_value_head_dim": 12,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "released_names": False,
    },
}


def released_config(name, settings):
    """A release's config, at the sizes of a tiny checkpoint."""
    config = json.loads((RELEASED / f"{name}.json").read_text())
    text = config.get("text_config", config)
    linear = text["linear_attn_config"] | settings["linear_attn_config"]
    text.pop("quantization_config", None)
    text |= tiny.SIZES | settings | {"linear_attn_config": linear}
    text.pop("family", None)
    return config


def nest_as_released(folder):
    """Qwen's releases hold the text model beside a vision tower and a layer that drafts."""

    def rename(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            inner = name.removeprefix("model.").removeprefix("language_model.")
            tensors[f"model.language_model.{inner}"] = tensors.pop(name)
        tensors["model.visual.pos_embed.weight"] = torch.ones(3)
        tensors.setdefault("mtp.norm.weight", torch.ones(3))

    quantize.edit_tensors(folder, rename)
    text = json.loads((folder / "config.json").read_text())
    architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    config = {
        "architectures": [architecture],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config))


def strengthen(tensors):
    """Spreads the decays, so that some memories last the whole prompt, and some one position."""
    for name, tensor in tensors.items():
        if name.endswith("dt_bias"):
            tensor.copy_(torch.linspace(-7, 1, len(tensor))[torch.randperm(len(tensor))])
        elif name.endswith(("A_log", "conv1d.weight")):
            tensor *= 4


def save(folder, name):
    settings = CHECKPOINTS[name]
    if name.startswith("k3"):
        kimi_k3.save(folder, released_config("kimi-k3", settings))
    else:
        tiny.save_model(folder, **settings)
    quantize.edit_tensors(folder, strengthen)
    if name == "kimi-released":
        (folder / "config.json").write_text(json.dumps(released_config("kimi-linear", settings)))
        quantize.edit_tensors(folder, rename_dense_mlp)
    elif name == "kimi-modules":
        tiny.edit_json(folder / "config.json", linear_attn_config=...)
    elif name.endswith("released"):
        nest_as_released(folder)


def rename_dense_mlp(tensors, old="layers.0.block_sparse_moe.", new="layers.0.mlp."):
    """From the name that save_pretrained gives it to the release's."""
    names = [name for name in tensors if old in name]
    assert names
    for name in names:
        tensors[name.replace(old, new)] = tensors.pop(name)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a checkpoint, or a copy of it at `to` that the test may change."""
    root = tmp_path_factory.mktemp("delta")

    def folder(name, to=None):
        if not (root / name).exists():
            save(root / name, name)
        return shutil.copytree(root / name, to) if to else root / name

    return folder


@functools.cache
def reference_of(name, folder):
    return (kimi_k3.load_reference if name.startswith("k3") else oracle.remembering_reference)(
        folder
    )


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoint(name, where, saved, record_property):
    reference = reference_of(name, saved(name))
    record_property("largest_error", oracle.check(saved(name), where, reference))


def test_kimi_linear_as_save_pretrained_leaves_it(tmp_path):
    oracle.check(tiny.save_model(tmp_path, **CHECKPOINTS["kimi-released"]))


@pytest.mark.parametrize("name", ["kimi-released", "qwen-modules"])
def test_a_prompt_shorter_than_the_convolution_in_a_used_slot(name, saved):
    reference = reference_of(name, saved(name))
    with oracle.serve_at("cpu", saved(name), "--dtype", "float32", "--max-sequences", 1) as server:
        server.generate(request(oracle.random_prompt(20), 2))
        assert oracle.largest_error(server, reference, [5, 6], 6) < oracle.TOLERANCE


QUANTISED = {
    "k3-wide": functools.partial(quantize.mxfp4, pattern=r"\.experts\."),
    "qwen-modules": functools.partial(quantize.fp8, pattern=r"_proj(_qkv|_z)?\.", block=(32, 32)),
}


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_matches_its_widened_twin(name, where, saved, tmp_path, record_property):
    folder, twin = saved(name, tmp_path / "quantised"), tmp_path / "twin"
    QUANTISED[name](folder, twin)
    record_property("largest_error", oracle.check(folder, where, reference_of(name, twin)))


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *(("kimi-released", where) for where in oracle.PLACES),
        ("k3-narrow", "cpu"),
        ("qwen-modules", "cpu"),
        ("qwen-next-wide", "cpu"),
    ],
)
def test_one_request_one_answer(name, where, saved):
    oracle.check_equal_bits(saved(name), where)


def configure(**changes):
    """Sets keys of the text model's config; a dictionary updates the one that is there."""

    def apply(folder):
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        for key, value in changes.items():
            text[key] = text[key] | value if isinstance(value, dict) else value
        (folder / "config.json").write_text(json.dumps(config))

    return apply


def delta(**changes):
    return configure(linear_attn_config=changes)


KIMI, K3, QWEN, MOE = "kimi-released", "k3-narrow", "qwen-released", "qwen-moe-modules"
FAULTS = [
    (KIMI, change("1.self_attn.k_conv1d.weight"), "1.self_attn.k_conv1d.weight is missing"),
    (KIMI, change("1.self_attn.dt_bias", lambda t: t[:2]), "1.self_attn.dt_bias has shape [2]"),
    (KIMI, delta(short_conv_kernel_size=3), "q_conv1d.weight has shape [28, 1, 4]"),
    (KIMI, delta(short_conv_kernel_size=9), "short_conv_kernel_size is 9"),
    (KIMI, delta(head_dim=256), "linear_attn_config.head_dim is 256"),
    (KIMI, delta(kda_layers=[0, 1, 3]), "kda_layers is [0,1,3]"),
    (KIMI, delta(kda_layers=[1, 2, 3]), "kda_layers is [1,2,3]"),
    (KIMI, delta(use_full_rank_gate=True), "0.self_attn.g_proj.weight is missing"),
    (KIMI, configure(mla_use_nope=False), "mla_use_nope is false"),
    (KIMI, configure(routed_scaling_factor=None), "routed_scaling_factor is missing"),
    (KIMI, configure(moe_layer_freq=2), "moe_layer_freq is 2"),
    (KIMI, configure(hidden_act="gelu"), 'hidden_act is "gelu"'),
    (K3, change("1.self_attn.A_log", lambda t: t + 1), "A_log has 14 values for 2 heads"),
    (K3, change("1.self_attn.A_log", lambda t: t[:5]), "1.self_attn.A_log has shape [5]"),
    (K3, change("output_attn_res_norm.weight"), "output_attn_res_norm.weight is missing"),
    (K3, delta(gate_lower_bound=5), "text_config.linear_attn_config.gate_lower_bound is 5"),
    (K3, configure(num_hidden_layers=200), "attn_res_block_size is 3"),
    (QWEN, change("q_proj.weight", lambda t: t[:96]), "q_proj.weight has shape [96, 48]"),
    (QWEN, configure(layer_types=[DELTA] * 3 + ["sliding_attention"]), "layer_types is"),
    (QWEN, configure(linear_num_key_heads=3), "linear_num_key_heads is 3"),
    (QWEN, configure(attn_output_gate=False), "attn_output_gate is false"),
    (MOE, configure(mlp_only_layers=[0]), "mlp_only_layers is [0]"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_stops_loading_by_name(name, spoil, message, saved, tmp_path):
    folder = saved(name, tmp_path / "model")
    spoil(folder)
    assert message in refusals.refusal(folder)


@pytest.mark.parametrize("name", ["kimi-modules", "k3-wide", "qwen-moe-modules"])
def test_every_tensor_is_needed_in_its_shape(name, saved, tmp_path):
    folder = saved(name, tmp_path / "model")
    quantize.edit_tensors(folder, lambda tensors: tensors.pop(kimi_k3.UNUSED, None))
    refusals.check_tensors(folder)
