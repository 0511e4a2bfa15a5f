"""Mixtral, GLM-4.5, MiniMax M2, gpt-oss and Qwen3-VL-MoE against transformers."""

import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness import oracle, quantize, tiny
from harness.family_checks import Checkpoints

WIDE = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32, "head_dim": 32}
ODD = {"num_hidden_layers": 2, "hidden_size": 40, "intermediate_size": 22, "head_dim": 12}
EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 3}
FIVE = {"num_local_experts": 5, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 15e4, "factor": 32.0, "truncate": False}
YARN |= {"original_max_position_embeddings": 64}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [2, 2, 2]}


def transpose_experts(folder):
    """As Qwen3-VL is published."""

    def transpose(tensors):
        stacks = [name for name in tensors if ".experts." in name]
        assert tensors[stacks[0]].shape == (5, 44, 18)  # The first down_proj.
        tensors.update({name: tensors[name].mT.contiguous() for name in stacks})

    quantize.edit_tensors(folder, transpose)


def sharpen_experts(folder):
    """So that the activation's limit is reached."""

    def scale(tensors):
        for name in tensors:
            if name.endswith("gate_up_proj"):
                tensors[name] *= 4
            elif name.endswith("sinks"):
                tensors[name] *= 16

    quantize.edit_tensors(folder, scale)


CHECKPOINTS = {
    "mixtral": {"family": "Mixtral", **WIDE, **EIGHT},
    "mixtral-window": {
        "family": "Mixtral",
        **ODD,
        **FIVE,
        "sliding_window": 40,
        "released_names": False,
    },
    "glm-4.5": {
        "family": "Glm4Moe",
        **WIDE,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "glm-4.5-air": {
        "family": "Glm4Moe",
        **ODD,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "n_group": 3,
        "topk_group": 2,
        "moe_intermediate_size": 18,
        "first_k_dense_replace": 0,
    },
    "minimax-m2": {
        "family": "MiniMaxM2",
        **WIDE,
        **EIGHT,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5e6,
            "partial_rotary_factor": 0.5,
        },
    },
    "minimax-m2-one-key": {
        "family": "MiniMaxM2",
        **ODD,
        **FIVE,
        "num_key_value_heads": 1,
        "released_names": False,
    },
    "gpt-oss": {
        "family": "GptOss",
        **WIDE,
        **EIGHT,
        "sliding_window": 32,
        "rope_parameters": YARN,
        "edit": sharpen_experts,
    },
    "gpt-oss-square": {
        "family": "GptOss",
        **ODD,
        **FIVE,
        "hidden_size": 35,
        "intermediate_size": 35,
        "num_key_value_heads": 1,
        "sliding_window": 70,
        "rope_parameters": YARN,
    },
    "qwen3-vl-moe": {
        "family": "Qwen3VLMoe",
        **ODD,
        "hidden_size": 44,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 18,
        "rope_parameters": QWEN_ROPE,
        "released_names": False,
        "edit": transpose_experts,
    },
    "qwen3-vl-moe-resaved": {
        "family": "Qwen3VLMoe",
        **WIDE,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
        "rope_parameters": {**QWEN_ROPE, "mrope_section": [6, 5, 5]},
        "released_names": False,
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Checkpoints(CHECKPOINTS, tmp_path_factory)


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_against_transformers(saved, name, where, record_property):
    record_property("largest_error", saved.check(name, where))


@pytest.mark.parametrize("name", ["mixtral", "glm-4.5", "minimax-m2", "gpt-oss", "qwen3-vl-moe"])
def test_equal_bits(saved, name):
    oracle.check_equal_bits(saved.folder(name))


def test_minimax_as_published_gives_the_turning_part_as_rotary_dim(saved, tmp_path):
    folder = shutil.copytree(saved.folder("minimax-m2"), tmp_path / "published")
    older = {
        "rope_parameters": ...,
        "partial_rotary_factor": ...,
        "rope_theta": 5e6,
        "rotary_dim": 16,
    }
    tiny.edit_json(folder / "config.json", **older)
    oracle.check(folder, reference=saved.reference("minimax-m2"))


@pytest.mark.parametrize("where", oracle.PLACES)
def test_gpt_oss_in_mxfp4(saved, tmp_path, where):
    """Random codes, which transformers' own reader widens for the reference."""
    packed = shutil.copytree(saved.folder("gpt-oss"), tmp_path / "packed")
    twin = shutil.copytree(packed, tmp_path / "twin")
    generator, widened = torch.Generator().manual_seed(0), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            shape = (experts, rows, columns // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 125, shape, dtype=torch.uint8, generator=generator)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            widened[name] = convert_moe_packed_tensors(blocks, scales).contiguous()

    quantize.edit_tensors(packed, pack)
    quantize.edit_tensors(twin, lambda tensors: tensors.update(widened))
    tiny.edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert len(widened) == 4
    oracle.check(packed, where, oracle.load_reference(twin))
