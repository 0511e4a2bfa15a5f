"""Gemma 3 and Gemma 4 against transformers."""

import json
import shutil

import pytest

from harness import oracle, quantize, refusals, tiny
from harness.family_checks import Checkpoints

SLIDING, FULL = "sliding_attention", "full_attention"
SMALL = {"hidden_size": 48, "intermediate_size": 70, "head_dim": 16, "sliding_window": 40}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
GEMMA3_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e4},
}
GEMMA4 = {**SMALL, **TWO_LAYERS, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}


def temper(folder):
    """Gemma 4 does not scale its scores, so its queries' norms are small, as trained ones are.

    Its routers' inputs are scaled up, so that the choices are clear.
    """

    def scale(tensors):
        for name, tensor in tensors.items():
            if name.endswith("q_norm.weight"):
                tensor *= len(tensor) ** -0.5
            elif name.endswith("router.scale"):
                tensor *= 64

    quantize.edit_tensors(folder, scale)


CHECKPOINTS = {
    "gemma3-text": {
        "family": "Gemma3Text",
        **SMALL,
        "sliding_window_pattern": 3,
        "num_key_value_heads": 1,
        "query_pre_attn_scalar": 200,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {
        "family": "Gemma3",
        "tied": True,
        **TWO_LAYERS,
        "head_dim": 24,
        "sliding_window": 70,
        "query_pre_attn_scalar": 168,
        "rope_parameters": GEMMA3_ROPE,
    },
    "gemma4": {
        "family": "Gemma4",
        "tied": True,
        **GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 4.0,
        "edit": temper,
    },
    "gemma4-wide-heads": {
        "family": "Gemma4Text",
        **GEMMA4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "global_head_dim": 264,
        "edit": temper,
    },
    "gemma4-small": {
        "family": "Gemma4Text",
        **GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 11,
        "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
        "edit": temper,
    },
    "gemma4-unified": {
        "family": "Gemma4Unified",
        "tied": True,
        **SMALL,
        **TWO_LAYERS,
        "global_head_dim": 24,
        "edit": temper,
    },
    "gemma4-experts": {
        "family": "Gemma4",
        "tied": True,
        **GEMMA4,
        **EXPERTS,
        "moe_intermediate_size": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "edit": temper,
    },
    "gemma4-text-experts": {
        "family": "Gemma4Text",
        **GEMMA4,
        **EXPERTS,
        "hidden_size": 35,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 21,
        "tie_word_embeddings": False,
        "edit": temper,
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Checkpoints(CHECKPOINTS, tmp_path_factory)


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_against_transformers(saved, name, where, record_property):
    record_property("largest_error", saved.check(name, where))


@pytest.mark.parametrize("name", ["gemma3", "gemma4-small", "gemma4-experts"])
def test_equal_bits(saved, name):
    oracle.check_equal_bits(saved.folder(name))


def with_text_config(source, tmp_path, **changes):
    folder = shutil.copytree(source, tmp_path / "changed")
    text = json.loads((folder / "config.json").read_text())["text_config"] | changes
    text = {key: value for key, value in text.items() if value is not ...}
    tiny.edit_json(folder / "config.json", text_config=text)
    return folder


# What transformers saves differs from what is published.
PUBLISHED = {
    "gemma3": {
        "rope_parameters": ...,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_theta": 2e4,
        "rope_local_base_freq": 300,
        "layer_types": ...,
        "sliding_window_pattern": 2,
        "max_position_embeddings": ...,
        "rms_norm_eps": ...,
    },
    "gemma4": {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_layout_of_the_config(saved, tmp_path, name):
    folder = with_text_config(saved.folder(name), tmp_path, **PUBLISHED[name])
    oracle.check(folder, reference=saved.reference(name))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 1),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, name, key, value):
    folder = with_text_config(saved.folder(name), tmp_path, **{key: value})
    assert f"text_config.{key} is" in refusals.refusal(folder)
