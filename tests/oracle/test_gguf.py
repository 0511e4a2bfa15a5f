"""GGUF files against transformers on their widened twins, and against themselves across ranks."""

import subprocess

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian

from harness import oracle
from harness.gguf_files import TinyGguf
from harness.refusals import refusal
from harness.server import BIN, bits, request, serve

BLOCKS_OF_256 = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 512}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True, "head_dim": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40}
FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3, "head_dim": 32, "tie_word_embeddings": True}),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 5}),
    "qwen2": ("Qwen2", {"rope_parameters": YARN}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "qwen3moe": ("Qwen3Moe", EXPERTS | {"moe_intermediate_size": 40}),
    "gemma3": ("Gemma3Text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA_ROPE}),
}
TYPES = "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
MIXTURE = {
    "token_embd": Type.Q6_K,
    "output": Type.Q8_0,
    "attn_q": Type.Q4_K,
    "attn_k": Type.Q5_0,
    "attn_v": Type.Q6_K,
    "attn_output": Type.IQ4_XS,
    "ffn_down": Type.Q5_K,
    "ffn_down_exps": Type.Q6_K,
}


def mixed(name):
    """As in a Q4_K_M file, but with more types."""
    return MIXTURE.get(name.split(".")[-2], Type.Q4_K)


@pytest.fixture(scope="module")
def llama():
    return TinyGguf()


@pytest.fixture(scope="module", params=["Llama", "Qwen3Moe"])
def mixture(request, tmp_path_factory):
    experts = EXPERTS | {"moe_intermediate_size": 256, "head_dim": 64}
    settings = BLOCKS_OF_256 | (experts if request.param == "Qwen3Moe" else {})
    model = TinyGguf(request.param, mixed, **settings)
    return model.save(tmp_path_factory.mktemp("mixed") / "m.gguf"), oracle.as_reference(model.twin)


def answer(file, *flags, **group):
    message = request(oracle.random_prompt(40), 8, sampling={"seed": 1}, **oracle.SCORED)
    with serve(file, *flags, **group) as server:
        reply = server.generate(message)
    return bits(reply), reply.fingerprint


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_on_two_ranks(tmp_path, name):
    family, settings = FAMILIES[name]
    model = TinyGguf(family, **settings)
    oracle.check(model.save(tmp_path / "m.gguf"), "two-ranks", oracle.as_reference(model.twin))


@pytest.mark.parametrize("name", TYPES.split())
def test_a_type(tmp_path, name):
    model = TinyGguf("Llama", lambda _: Type[name], **BLOCKS_OF_256)
    oracle.check(model.save(tmp_path / "m.gguf"), "cpu", oracle.as_reference(model.twin))


@pytest.mark.parametrize("where", ["two-ranks", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_mixture_of_types(mixture, where):
    file, reference = mixture
    oracle.check(file, where, reference)


def test_ranks_and_vector_targets_give_equal_bits(mixture):
    file, _ = mixture
    expected = answer(file)
    assert answer(file, ranks=2) == answer(file, ranks=4) == expected
    assert answer(file, "--vector-target", "avx2") == expected


def test_one_request_has_one_answer(mixture):
    oracle.check_equal_bits(mixture[0])


def test_a_plan_has_about_the_size_of_the_file(mixture):
    file, _ = mixture
    command = [BIN / "tandem-worker", "--model", file, "--plan", "--device", "cpu"]
    plan = subprocess.check_output(command, text=True)
    planned = int(plan.partition("weights per rank:")[2].split()[0])
    assert planned == pytest.approx(file.stat().st_size, rel=0.05)


def test_the_same_model_however_it_is_stored(llama, tmp_path):
    expected = answer(llama.save(tmp_path / "whole.gguf"))
    first = llama.save(tmp_path / "split.gguf", split_max_tensors=12, small_first_shard=True)
    assert first.name == "split-00001-of-00004.gguf"
    assert answer(first) == answer(tmp_path / "split-00003-of-00004.gguf", ranks=2) == expected
    assert answer(llama.save(tmp_path / "sha256-0a", {"general.name": "Other"})) == expected
    assert answer(llama.save(tmp_path / "wide.gguf", {"general.alignment": 4096}))[0] == expected[0]


def test_another_weight_or_setting_is_another_model(llama, tmp_path):
    norm = llama.tensors["output_norm.weight"][0].copy()
    norm[-1] += 1e-3
    files = [
        llama.save(tmp_path / "a.gguf"),
        llama.save(tmp_path / "b.gguf", tensors={"output_norm.weight": (norm, Type.F32)}),
        llama.save(tmp_path / "c.gguf", {"llama.rope.freq_base": 10001.0}),
    ]
    assert len({answer(file)[1].partition("-model_")[2] for file in files}) == len(files)


def floats(*shape):
    return np.ones(shape, np.float32), Type.F32


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, 'general.architecture is "mamba"; GGUF files are'),
        ({"general.type": "adapter"}, {}, 'general.type is "adapter"'),
        ({"llama.block_count": ...}, {}, "llama.block_count is missing"),
        ({"llama.attention.head_count": [4, 4, 2]}, {}, "head_count is [4,4,2]; it must be one"),
        ({"llama.rope.freq_base": float("nan")}, {}, "llama.rope.freq_base is not finite"),
        ({"llama.rope.dimension_count": 12}, {}, "llama.rope.dimension_count is 12"),
        ({"llama.rope.scaling.type": "longrope"}, {}, 'llama.rope.scaling.type is "longrope"'),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale is 0.5; that setting is not supported"),
        ({"llama.attention.causal": False}, {}, "only causal attention"),
        ({"llama.block_count": 2}, {}, "tensor blk.2.attn_norm.weight is not supported"),
        ({}, {"output.bias": floats(301)}, "tensor output.bias is not supported"),
        ({}, {"blk.0.ssm_a": floats(4)}, "tensor blk.0.ssm_a is not supported"),
        ({}, {"blk.1.ffn_up.weight": ...}, "no tensor for model.layers.1.mlp.up_proj.weight"),
        ({}, {"blk.1.ffn_up.weight": floats(96, 200)}, "blk.1.ffn_up.weight has shape [96, 200]"),
        ({}, {"output.weight": (np.zeros((301, 84), np.uint8), Type.Q2_K)}, "Q2_K"),
        ({}, {"rope_freqs.weight": floats(5)}, "tensor rope_freqs.weight must have one value"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(llama, tmp_path, keys, tensors, cause):
    assert cause in refusal(llama.save(tmp_path / "m.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-40], "is truncated: it has"),
        (lambda content: content[:1000], "bytes end in its header"),
        (lambda content: b"", "bytes end in its header"),
        (lambda content: b"<!DOCTYPE html>", "does not start as a GGUF file does"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content: b"GGUF\1" + content[5:], "GGUF version 1; 2 and 3 are supported"),
        (lambda content: content[:14] + b"\1" + content[15:], "the limit for each is 65536"),
    ],
)
def test_a_damaged_file(llama, tmp_path, spoil, cause):
    file = llama.save(tmp_path / "m.gguf")
    file.write_bytes(spoil(file.read_bytes()))
    assert cause in refusal(file)


def test_a_big_endian_file(llama, tmp_path):
    assert "big-endian" in refusal(llama.save(tmp_path / "m.gguf", endianess=GGUFEndian.BIG))


def test_a_part_that_is_missing_or_renamed(llama, tmp_path):
    first = llama.save(tmp_path / "m.gguf", split_max_tensors=20)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert "m-00002-of-00002.gguf: No such file or directory; all parts" in refusal(first)
    assert "must keep their names" in refusal(first.rename(tmp_path / "m.gguf"))
