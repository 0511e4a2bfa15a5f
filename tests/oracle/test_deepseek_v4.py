"""DeepSeek V4 against transformers."""

import json
import re
import shutil

import pytest
import torch

from harness import oracle, quantize, refusals, tiny
from harness.protos import ROOT
from harness.server import request

RELEASED = ROOT / "tests/oracle/released"
WINDOW, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128}
# No two sizes are equal. With few indexer heads, scores tie at 0, and transformers breaks ties in
# no stated order. The limit is low enough to clamp.
NARROW = {
    "family": "DeepseekV4",
    "intermediate_size": ...,
    "num_key_value_heads": 1,
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 20,
    "o_groups": 2,
    "o_lora_rank": 12,
    "sliding_window": 19,
    "index_n_heads": 30,
    "index_head_dim": 16,
    "index_topk": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "swiglu_limit": 1.0,
    "rope_scaling": YARN,
}
# Wide enough to be quantised, also on two ranks.
WIDE = {
    **NARROW,
    "hidden_size": 96,
    "num_hidden_layers": 3,
    "compress_ratios": [128, 4, 128],
    "num_hash_layers": 2,
    "num_attention_heads": 8,
    "head_dim": 80,
    "qk_rope_head_dim": 20,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 32,
    "sliding_window": 128,
    "index_head_dim": 24,
    "index_topk": 40,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "hc_mult": 3,
}
ODD = {
    **NARROW,
    "hidden_size": 35,
    "layer_types": [HEAVY, HEAVY, SPARSE, HEAVY],
    "compress_rates": {SPARSE: 3, HEAVY: 32},
    "mlp_layer_types": ["moe", "hash_moe", "moe", "moe"],
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
    "hc_eps": 0.01,
    "rms_norm_eps": 0.01,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": True,
    "rope_scaling": ...,
    "released_names": False,
}
# Each has one of the three namings: save_pretrained's, the releases' and that of the modules.
CHECKPOINTS = {"narrow": NARROW, "wide": WIDE, "odd": ODD}
AS_RELEASED = {
    r"^model\.": "",
    "embed_tokens": "embed",
    r"hc_head\.hc_": "hc_head_",
    r"attn\.norm": "attn.kv_norm",
}


def save(folder, settings):
    def strengthen(tensors):
        for name, tensor in tensors.items():
            if name.endswith("tid2eid"):
                order = torch.rand(len(tensor), settings["n_routed_experts"]).argsort()
                tensor.copy_(order[:, : tensor.shape[1]])
            elif re.search("(base|scale|sinks?|ape|position_bias)$", name):
                tensor *= 8

    tiny.save_model(folder, **settings)
    quantize.edit_tensors(folder, strengthen)


def respell_as_released(folder, settings):
    """The releases also hold blocks that draft, and compress_ratios goes on for them."""

    def rename(tensors):
        for name in list(tensors):
            released = name
            for pattern, replacement in AS_RELEASED.items():
                released = re.sub(pattern, replacement, released)
            tensors[released] = tensors.pop(name)
        tensors["mtp.0.norm.weight"] = torch.ones(settings["hidden_size"])

    quantize.edit_tensors(folder, rename)
    config = json.loads((RELEASED / "deepseek-v4-flash.json").read_text())
    del config["quantization_config"], config["expert_dtype"]
    config |= {key: value for key, value in (tiny.SIZES | settings).items() if key in config}
    config["compress_ratios"] = [*settings["compress_ratios"], 0]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a checkpoint, or a copy of it at `to` that the test may change."""
    root = tmp_path_factory.mktemp("deepseek_v4")
    for name, settings in CHECKPOINTS.items():
        save(root / name, settings)
    respell_as_released(root / "wide", WIDE)
    return lambda name, to=None: shutil.copytree(root / name, to) if to else root / name


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoint(name, where, saved, record_property):
    record_property("largest_error", oracle.check(saved(name), where))


@pytest.mark.parametrize("where", oracle.PLACES)
def test_fp8_and_mxfp4_match_their_widened_twin(where, saved, tmp_path, record_property):
    folder, twin = saved("wide", tmp_path / "quantised"), tmp_path / "twin"
    float8 = r"attn\.w|indexer\.wq_b|shared_experts"
    quantize.fp8(folder, twin, float8, block=(32, 32), deepseek_v4=True)
    quantize.mxfp4(folder, twin, r"\.experts\.", deepseek_v4=True)
    record_property("largest_error", oracle.check(folder, where, oracle.load_reference(twin)))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_hashing_reaches_experts_that_bfloat16_cannot_number(where, tmp_path):
    """Pro has 384. Rounding would turn an odd number above 256 into an even one."""
    sizes = {"num_hidden_layers": 1, "compress_ratios": [0], "moe_intermediate_size": 8}
    save(tmp_path, NARROW | sizes | {"n_routed_experts": 300})

    def choose_odd_experts(tensors):
        for name, tensor in tensors.items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 30).argsort()[:, :3] * 2 + 239)

    def poison_the_others(tensors):
        even = [name for name in tensors if re.search(r"\.experts\.\d*[02468]\.", name)]
        assert len(even) == 3 * 150
        for name in even:
            tensors[name].fill_(torch.nan)

    quantize.edit_tensors(tmp_path, choose_odd_experts)
    oracle.check(tmp_path, where)
    quantize.edit_tensors(tmp_path, poison_the_others)
    with oracle.serve_at(where, tmp_path, "--dtype", "bfloat16") as server:
        reply = server.generate(request(oracle.random_prompt(20), 2, **oracle.SCORED))
    assert all(token.logprob < 0 for token in reply.prompt_logprobs)


@pytest.mark.parametrize(
    ("name", "where"), [*(("narrow", where) for where in oracle.PLACES), ("odd", "cpu")]
)
def test_one_request_one_answer(name, where, saved):
    oracle.check_equal_bits(saved(name), where)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", True),
        ("num_key_value_heads", 2),
        ("n_shared_experts", 2),
        ("norm_topk_prob", False),
        ("hc_mult", 5),
        ("head_dim", 1024),
        ("compress_ratios", [128, 8, 128]),
        ("o_groups", 3),
        ("vocab_size", 1 << 26),
        ("moe_intermediate_size", 1 << 26),
    ],
)
def test_a_config_feature_is_refused_by_name(key, value, saved, tmp_path):
    refusals.check_config(saved("wide", tmp_path / "model"), key, value)


def test_a_missing_or_misshapen_tensor_is_named(saved, tmp_path):
    refusals.check_tensors(saved("narrow", tmp_path / "model"))
