"""GLM-4.7-Flash, GLM-5, DeepSeek V3 and V3.2, and Kimi K2 to K2.7 against transformers."""

import itertools
import json
import shutil

import pytest
import transformers

from harness import oracle, quantize, refusals, tiny

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# No two sizes are equal. With few indexer heads, scores tie at 0, and transformers breaks ties in
# no stated order.
NARROW = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 18,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
WIDE = {
    **NARROW,
    "hidden_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 72,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
}
FEW = {"index_n_heads": 24, "index_head_dim": 14, "index_topk": 9}
MANY = {"index_n_heads": 34, "index_head_dim": 20, "index_topk": 70}
CHECKPOINTS = {
    "glm-shared": {
        "family": "GlmMoeDsa",
        **NARROW,
        **FEW,
        "num_hidden_layers": 5,
        "index_topk_freq": 3,
        "index_skip_topk_offset": 2,
    },
    "glm-wide": {"family": "GlmMoeDsa", **WIDE, **MANY, "tie_word_embeddings": True},
    "glm-flash-narrow": {"family": "Glm4MoeLite", **NARROW, "first_k_dense_replace": ...},
    "glm-flash-wide": {"family": "Glm4MoeLite", **WIDE, "released_names": False},
    "v3.2-yarn": {"family": "DeepseekV32", **WIDE, **MANY, "rope_parameters": YARN},
    "v3.2-stacked": {"family": "DeepseekV32", **NARROW, **FEW, "released_names": False},
    "v3-yarn": {"family": "DeepseekV3", **WIDE, "rope_parameters": YARN},
    "v3-direct-queries": {
        "family": "DeepseekV3",
        **NARROW,
        "q_lora_rank": None,
        "rope_interleave": False,
        "norm_topk_prob": False,
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a checkpoint, or a copy of it at `to` that the test may change."""
    root = tmp_path_factory.mktemp("latent")

    def folder(name, to=None):
        if not (root / name).exists():
            tiny.save_model(root / name, **CHECKPOINTS[name])
        return shutil.copytree(root / name, to) if to else root / name

    return folder


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoint(name, where, saved, record_property):
    record_property("largest_error", oracle.check(saved(name), where))


VISION = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def as_kimi_publishes(folder):
    """From what save_pretrained leaves."""

    def rename(tensors):
        for name in [name for name in tensors if name.startswith("language_model.")]:
            tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)

    quantize.edit_tensors(folder, rename)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_json(
        folder / "config.json",
        architectures=["KimiK25ForConditionalGeneration"],
        text_config={**text, "model_type": "kimi_k2"},
    )


@pytest.mark.parametrize(
    ("names", "where"),
    [*itertools.product(["published", "modules"], oracle.PLACES), ("saved", "cpu")],
)
def test_kimi_k25_beside_its_vision_tower(names, where, tmp_path, record_property):
    sizes = {**WIDE, "rope_parameters": dict(YARN)} if names == "published" else NARROW
    config = transformers.Kimi_K25Config(
        text_config={**tiny.SIZES, **sizes},
        vision_config=dict(VISION),
        projection_hidden_size=VISION["hidden_size"],
        tie_word_embeddings=names == "modules",
        experts_implementation="eager",
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config).eval()
    tiny.randomize(model)
    model.save_pretrained(tmp_path, save_original_format=names != "modules")
    tiny.save_tokenizer(tmp_path)
    if names == "published":
        as_kimi_publishes(tmp_path)
    record_property("largest_error", oracle.check(tmp_path, where, oracle.as_reference(model)))


OLD_YARN = {**{key: YARN[key] for key in YARN if not key.startswith("rope_")}, "type": "yarn"}
RESPELLED = {
    "schedule": ("glm-shared", {"indexer_types": ..., "mlp_layer_types": ..., "head_dim": 12}),
    "pattern": (
        "glm-shared",
        {"indexer_types": ..., "index_topk_freq": 1, "index_topk_pattern": "FFSSF"},
    ),
    "indexer-pairing": (
        "v3.2-stacked",
        {"architectures": ["GlmMoeDsaForCausalLM"], "indexer_rope_interleave": False},
    ),
    "kimi-k2": (
        "v3-yarn",
        {
            "architectures": ...,
            "model_type": "kimi_k2",
            "rope_parameters": ...,
            "rope_theta": 1e4,
            "rope_scaling": OLD_YARN,
            "rope_interleave": ...,
        },
    ),
}


@pytest.mark.parametrize("case", RESPELLED)
def test_other_spellings_give_the_same_model(case, saved, tmp_path):
    name, changes = RESPELLED[case]
    folder = saved(name, tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    oracle.check(folder, reference=oracle.remembering_reference(saved(name)))


@pytest.mark.parametrize("where", oracle.PLACES)
def test_fp8_matches_its_widened_twin(where, saved, tmp_path, record_property):
    """As in the releases, blocks straddle the heads of kv_b_proj, and the last ones are partial."""
    folder, twin = saved("v3.2-yarn", tmp_path / "fp8"), tmp_path / "twin"
    quantize.fp8(folder, twin, r"(?<!weights)_proj|wq_b|wk", block=(32, 32))
    record_property("largest_error", oracle.check(folder, where, oracle.load_reference(twin)))


@pytest.mark.parametrize(
    ("name", "where"), [*(("glm-shared", where) for where in oracle.PLACES), ("v3-yarn", "cpu")]
)
def test_one_request_one_answer(name, where, saved):
    oracle.check_equal_bits(saved(name), where)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", True),
        ("mlp_bias", True),
        ("moe_layer_freq", 2),
        ("layer_types", ["sliding_attention"] * 5),
        ("indexer_types", ["shared"] * 5),
        ("kv_lora_rank", 1024),
        ("hidden_act", "gelu"),
        ("q_lora_rank", None),
    ],
)
def test_a_config_feature_is_refused_by_name(key, value, saved, tmp_path):
    refusals.check_config(saved("glm-shared", tmp_path / "model"), key, value)


def test_a_missing_or_misshapen_tensor_is_named(saved, tmp_path):
    refusals.check_tensors(saved("glm-shared", tmp_path / "model"))
