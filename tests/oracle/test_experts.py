"""Qwen3-MoE against transformers, and quantised checkpoints against their widened twins."""

import functools
import shutil

import pytest
import torch

from harness import oracle, quantize, refusals, tiny
from harness.refusals import change, configure
from harness.server import bits, request

MOE = {"family": "Qwen3Moe", "num_hidden_layers": 2}
CHECKPOINTS = {
    "released-names": {
        **MOE,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "head_dim": 32,
    },
    "stacked": {
        **MOE,
        "released_names": False,
        "hidden_size": 40,
        "head_dim": 16,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 22,
        "mlp_only_layers": [0],
    },
    "dense": {"family": "Qwen3", "num_hidden_layers": 1, "head_dim": 48, "intermediate_size": 192},
}
EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"


def as_deepseek_v4(folder, twin):
    quantize.fp8(folder, twin, "self_attn", block=(32, 32), deepseek_v4=True)
    quantize.mxfp4(folder, twin, r"\.experts\.", deepseek_v4=True)


# The checkpoint that each starts from. Two ranks cut the blocks of the first two.
QUANTISED = {
    "fp8-dense": ("dense", functools.partial(quantize.fp8, pattern="_proj")),
    "fp8": (
        "released-names",
        functools.partial(quantize.fp8, pattern=r"\.experts\.", block=(24, 64)),
    ),
    "mxfp4": ("released-names", functools.partial(quantize.mxfp4, pattern=r"\.experts\.")),
    "fp8-and-mxfp4": ("released-names", as_deepseek_v4),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda name: tiny.save_model(tmp_path_factory.mktemp(name), **CHECKPOINTS[name])
    )


@pytest.fixture(scope="module")
def quantised(saved, tmp_path_factory):
    @functools.cache
    def make(name):
        source, convert = QUANTISED[name]
        root = tmp_path_factory.mktemp(name)
        convert(shutil.copytree(saved(source), root / "packed"), root / "twin")
        return root / "packed", root / "twin"

    return make


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", ["released-names", "stacked"])
def test_qwen3_moe(name, where, saved, record_property):
    record_property("largest_error", oracle.check(saved(name), where))


def test_one_request_one_answer(quantised):
    oracle.check_equal_bits(quantised("fp8-and-mxfp4")[0])


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("name", ["fp8-dense", "fp8-and-mxfp4"])
def test_quantised_against_transformers_on_the_twin(name, where, quantised, record_property):
    packed, twin = quantised(name)
    record_property(
        "largest_error", oracle.check(packed, where, oracle.remembering_reference(twin))
    )


@pytest.mark.parametrize("where", [place for place in oracle.PLACES if place != "cuda"])
@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_on_the_cpu_quantised_has_the_bits_of_its_twin(name, where, quantised):
    def answer(folder):
        message = request(oracle.random_prompt(40), 4, sampling={"seed": 1}, **oracle.SCORED)
        with oracle.serve_at(where, folder, "--dtype", "float32") as server:
            return bits(server.generate(message))

    packed, twin = quantised(name)
    assert answer(packed) == answer(twin)


def scheme(**fields):
    return configure(quantization_config=fields)


def last_byte_255(tensor):
    tensor.view(torch.uint8)[-1, -1] = 255
    return tensor


FAULTS = [
    ("fp8", change(EXPERT), f"{EXPERT} is missing"),
    ("fp8", change(EXPERT, lambda t: t.T), f"{EXPERT} has shape [64, 96]"),
    ("fp8", change(EXPERT, last_byte_255), f"{EXPERT} holds NaN"),
    ("fp8", change(EXPERT + "_scale_inv"), "weight_scale_inv is missing"),
    ("fp8", change(EXPERT + "_scale_inv", lambda t: t[1:]), "weight_scale_inv has shape [3, 1]"),
    ("fp8", change(EXPERT + "_scale_inv", lambda t: t / 0), "weight_scale_inv holds inf"),
    ("fp8", configure(quantization_config=...), "gate_proj.weight is F8_E4M3"),
    ("fp8", scheme(quant_method="fp8"), "weight_scale_inv has shape [3, 2]"),
    ("fp8", scheme(quant_method="fp8", weight_block_size=[8, 8]), "weight_block_size is [8,8]"),
    ("fp8", scheme(quant_method="fp8", fmt="e5m2"), 'fmt is "e5m2"'),
    (
        "mxfp4",
        scheme(quant_method="compressed-tensors", format="pack-quantized"),
        "config_groups is",
    ),
    ("mxfp4", change(EXPERT + "_scale", last_byte_255), "weight_scale is not finite"),
    ("mxfp4", change(EXPERT + "_packed", lambda t: t[:, 1:]), "weight_packed has shape [96, 31]"),
    ("mxfp4", configure(num_experts_per_tok=9), "num_experts_per_tok is 9"),
    ("mxfp4", configure(scoring_func="tanh"), 'scoring_func is "tanh"'),
    ("mxfp4", configure(topk_method="greedy"), 'topk_method is "greedy"'),
    ("mxfp4", configure(n_group=3), "n_group is 3"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_stops_loading_by_name(name, spoil, message, quantised, tmp_path):
    folder = shutil.copytree(quantised(name)[0], tmp_path / "model")
    spoil(folder)
    assert message in refusals.refusal(folder)
