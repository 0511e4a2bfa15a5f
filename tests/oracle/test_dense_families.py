"""SmolLM3, Mistral 3, Qwen3-VL and Phi-3 against transformers."""

import shutil

import pytest

from harness import oracle, quantize, refusals, tiny
from harness.family_checks import Checkpoints
from harness.server import serve

SMALL = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 70}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 20 for i in range(9)],
    "long_factor": [1.0 + i for i in range(9)],
}
GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 5e4, "mrope_interleaved": True}


def name_as_published(folder):
    def rename(tensors):
        for name in list(tensors):
            published = name.replace("model.language_model.", "language_model.model.")
            tensors[published.replace("lm_head", "language_model.lm_head")] = tensors.pop(name)

    quantize.edit_tensors(folder, rename)


CHECKPOINTS = {
    "smollm3": {"family": "SmolLM3", **SMALL, "num_hidden_layers": 4, "pad_token_id": None},
    "smollm3-window": {
        "family": "SmolLM3",
        "num_hidden_layers": 2,
        "pad_token_id": None,
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": 40,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "mistral3": {
        "family": "Mistral3",
        **SMALL,
        "released_names": False,
        "edit": name_as_published,
        "head_dim": 16,
        "sliding_window": None,
    },
    "mistral3-ministral3": {
        "family": "Mistral3",
        "tied": True,
        "model_type": "ministral3",
        "num_hidden_layers": 2,
        "head_dim": 32,
        "rope_parameters": GROWING_QUERIES,
    },
    "ministral3": {
        "family": "Ministral3",
        **SMALL,
        "head_dim": 8,
        "rope_parameters": GROWING_QUERIES,
    },
    "ministral": {
        "family": "Ministral",
        **SMALL,
        "head_dim": 12,
        "sliding_window": 50,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen3-vl": {
        "family": "Qwen3VL",
        **SMALL,
        "head_dim": 32,
        "rope_parameters": {**MULTIMODAL_ROPE, "mrope_section": [6, 5, 5]},
    },
    "qwen3-vl-tied": {
        "family": "Qwen3VL",
        "tied": True,
        "num_hidden_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "rope_parameters": {**MULTIMODAL_ROPE, "mrope_section": [4, 2, 2]},
    },
    "phi3-window": {
        "family": "Phi3",
        **SMALL,
        "pad_token_id": None,
        "sliding_window": 45,
        "num_key_value_heads": 4,
    },
    "phi4-mini": {
        "family": "Phi3",
        "num_hidden_layers": 2,
        "pad_token_id": None,
        "original_max_position_embeddings": 128,
        "rope_parameters": LONG_ROPE,
        "tie_word_embeddings": True,
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Checkpoints(CHECKPOINTS, tmp_path_factory)


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_against_transformers(saved, name, where, record_property):
    record_property("largest_error", saved.check(name, where))


@pytest.mark.parametrize("name", ["smollm3-window", "mistral3-ministral3", "qwen3-vl", "phi4-mini"])
def test_equal_bits(saved, name):
    oracle.check_equal_bits(saved.folder(name))


def test_a_short_context_takes_long_ropes_short_factors(saved):
    prompt, reference = oracle.random_prompt(100), saved.reference("phi4-mini")
    errors = {}
    for context in (128, 129):
        with serve(saved.folder("phi4-mini"), "--dtype", "float32", "--context", context) as server:
            errors[context] = oracle.largest_error(server, reference, prompt, 5)
    assert errors[128] < oracle.TOLERANCE < errors[129]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers is [1]; each of the 4 layers"),
        (
            "phi4-mini",
            {"rope_parameters": {**LONG_ROPE, "long_factor": [2]}},
            "it must have 9 numbers",
        ),
        ("smollm3", {"rope_parameters": {**LONG_ROPE, "partial_rotary_factor": 1}}, "rope_type is"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "text_config.model_type is"),
    ],
)
def test_refusals(saved, tmp_path, name, changes, message):
    folder = shutil.copytree(saved.folder(name), tmp_path / name)
    tiny.edit_json(folder / "config.json", **changes)
    assert message in refusals.refusal(folder)
