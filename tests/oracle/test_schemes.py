"""Quantised safetensors checkpoints against transformers on their widened twins."""

import json
import runpy
import shutil
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import oracle, quantize, refusals, schemes, tiny
from harness.refusals import change, configure
from oracle.test_plan import plan, run_plan

# The first layer is dense, and its last product has more than a block of 256 columns.
MODEL = {
    "family": "Qwen3Moe",
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "hidden_size": 128,
    "head_dim": 32,
    "attention_bias": True,
    "intermediate_size": 320,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
BY_ROW = {"num_bits": 8, "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4["scale_dtype"] = torch.float8_e4m3fn
MIXED = [
    ("re:.*0.self_attn.q_proj", "pack-quantized", {**INT4, "group_size": 128}),
    ("re:.*k_proj", "pack-quantized", {**INT4, "group_size": 64, "symmetric": False}),
    ("re:.*v_proj", "pack-quantized", BY_ROW),
    ("re:.*o_proj", "int-quantized", BY_ROW),
    ("re:.*0.mlp.(gate|up)_proj", "float-quantized", {**FP8, "strategy": "channel"}),
    ("model.layers.0.mlp.down_proj", "float-quantized", FP8),
    ("re:.*experts.*(gate|up)_proj", "nvfp4-pack-quantized", NVFP4),
    (
        "re:(?!.*mlp.down).*down_proj",
        "float-quantized",
        {**FP8, "strategy": "block", "block_structure": [32, 32]},
    ),
    ("lm_head", "pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
]
# How each is written, and the types that its fingerprint must name.
SCHEMES = {
    "w4a16": (
        partial(
            schemes.compressed_tensors,
            groups=[("Linear", "pack-quantized", INT4)],
            ignore=["lm_head", "re:.*1.self_attn.*"],
        ),
        "bf16_int4",
    ),
    "mixed": (partial(schemes.compressed_tensors, groups=MIXED), "bf16_fp8_int8_int4_int4z_nvfp4"),
    "modelopt-nvfp4": (
        partial(schemes.model_opt, algorithms={"NVFP4": "_proj"}, beside=True),
        "bf16_nvfp4",
    ),
    "modelopt-mixed": (
        partial(schemes.model_opt, algorithms={"FP8": "attn", "W4A16_NVFP4": "mlp.*_proj|head"}),
        "bf16_fp8_nvfp4",
    ),
    "awq": (schemes.awq, "bf16_int4z"),
    "gptq": (partial(schemes.gptq, format="gptq"), "bf16_int8_int4_int4z"),
    "gptq-v2": (partial(schemes.gptq, format="gptq_v2"), "bf16_int8_int4_int4z"),
}


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """The folders of a scheme's checkpoint and of its twin."""
    plain = tiny.save_model(tmp_path_factory.mktemp("plain"), **MODEL)

    @cache
    def make(name):
        root = tmp_path_factory.mktemp(name)
        SCHEMES[name][0](shutil.copytree(plain, root / "packed"), root / "twin")
        return root / "packed", root / "twin"

    return make


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, "cpu") for name in SCHEMES),
        *((name, "two-ranks") for name in ("mixed", "awq", "gptq")),
        ("mixed", "cuda"),
    ],
)
def test_against_transformers_on_the_twin(name, where, quantised, record_property):
    packed, twin = quantised(name)
    reference = oracle.remembering_reference(twin)
    prompt = oracle.prompt_without_a_close_call(reference, 40)
    with oracle.serve_at(where, packed, "--dtype", "float32") as server:
        error = oracle.largest_error(server, reference, prompt, 3)
        assert f"-weights_{SCHEMES[name][1]}-" in server.model().fingerprints[0]
    record_property("largest_error", error)
    assert error < oracle.TOLERANCE


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_one_request_one_answer(where, quantised):
    oracle.check_equal_bits(quantised("mixed")[0], where)


@pytest.mark.parametrize("name", SCHEMES)
def test_the_config_alone_plans_the_size_of_the_tensors(name, quantised):
    folder, twin = quantised(name)
    tensors = load_file(folder / quantize.FILE)
    stored = sum(tensor.nbytes for key, tensor in tensors.items() if not key.endswith("g_idx"))
    # A row may keep its own copy of a float32 scale, and vectors are held in float32.
    rows = sum(len(tensor) for tensor in load_file(twin / quantize.FILE).values())
    assert plan(folder)["weights per rank"] == pytest.approx(stored, abs=4 * rows)


def compressed(format="pack-quantized", **weights):
    groups = {"g": {"targets": ["Linear"], "weights": {**INT4, **weights}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


AWQ = {"quant_method": "awq", "bits": 4}
GPTQ = {"quant_method": "gptq", "bits": 4}
REFUSED = [
    ({"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
    ({"load_in_4bit": True}, "quant_method is missing"),
    (compressed("marlin-24"), 'format is "marlin-24"'),
    (compressed("mxfp8-quantized"), 'format is "mxfp8-quantized"'),
    (compressed(num_bits=3), "g.weights.num_bits is 3"),
    (compressed("int-quantized"), "g.weights.num_bits is 4"),
    (compressed(type="float"), 'g.weights.type is "float"'),
    (compressed(group_size=16), "group_size is 16"),
    (compressed(strategy="token"), 'strategy is "token"'),
    (compressed(actorder="group"), 'actorder is "group"'),
    (compressed(actorder=True), "actorder is true"),
    (compressed(num_bits=8, symmetric=False), "symmetric is false"),
    ({**compressed(), "ignore": ["re:("]}, "re:( is not a regular expression"),
    ({**compressed(), "sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config.format"),
    ({"quant_method": "modelopt"}, "quant_algo is missing"),
    ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
    ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
    ({"quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, 'a.quant_algo is "MXFP8"'),
    ({**AWQ, "bits": 3}, "bits is 3"),
    ({**AWQ, "version": "gemv"}, 'version is "gemv"'),
    ({**AWQ, "zero_point": False}, "zero_point is false"),
    ({**GPTQ, "bits": 2}, "bits is 2"),
    ({**GPTQ, "desc_act": True}, "desc_act is true"),
    ({**GPTQ, "checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
    ({**GPTQ, "dynamic": {".*mlp": {"bits": 3}}}, "mlp.bits is 3"),
]


@pytest.mark.parametrize(("scheme", "message"), REFUSED, ids=[case[1] for case in REFUSED])
def test_another_scheme_is_refused_from_the_config_alone(scheme, message, quantised, tmp_path):
    config = json.loads((quantised("awq")[1] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": scheme}))
    result = run_plan(tmp_path)
    assert result.returncode == 1 and message in result.stderr


def add_reordering(folder):
    name = "model.layers.0.self_attn.q_proj.weight_g_idx"
    quantize.edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(128).int()}))


DOWN = "0.mlp.down_proj."
FAULTS = [
    ("w4a16", change(DOWN + "weight_scale"), "weight_scale is missing"),
    ("w4a16", change(DOWN + "weight_scale", lambda t: t / 0), "weight_scale holds inf"),
    ("w4a16", change(DOWN + "weight_packed", lambda t: t[:, 1:]), "packed has shape [128, 39]"),
    ("w4a16", add_reordering, "weight_g_idx reorders the groups"),
    ("mixed", change("0.self_attn.k_proj.weight_zero_point"), "weight_zero_point is missing"),
    ("mixed", change("3.up_proj.weight_global_scale", lambda t: t * 0), "global_scale holds 0"),
    ("mixed", configure(quantization_config=compressed(group_size=128)), "zero_point is stored"),
    ("modelopt-nvfp4", change(DOWN + "weight_scale_2"), "weight_scale_2 is missing"),
    ("awq", change(DOWN + "qzeros", lambda t: t[1:]), "qzeros has shape [4, 16]"),
    ("awq", configure(quantization_config=GPTQ), "qweight has shape [128, 16]"),
    ("gptq", change(DOWN + "g_idx", lambda t: t.flip(0)), "g_idx reorders the groups"),
    ("gptq", change("0.self_attn.v_proj.qzeros", lambda t: t + 1), "qzeros stands for 9"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_stops_loading_by_name(name, spoil, message, quantised, tmp_path):
    folder = shutil.copytree(quantised(name)[0], tmp_path / "model")
    spoil(folder)
    assert message in refusals.refusal(folder)


def needs(module, package):
    return pytest.mark.skipif(not find_spec(module), reason=f"CI does not install {package}")


@pytest.fixture
def matrix():
    return torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@needs("modelopt", "nvidia-modelopt")
def test_model_opt_reads_our_nvfp4_alike(matrix):
    module = import_module("modelopt.torch.quantization.qtensor")
    stored, widened = schemes.model_opt_nvfp4(matrix)
    theirs = module.NVFP4QTensor(matrix.shape, torch.float32, stored["weight"]).dequantize(
        scale=stored["weight_scale"], double_scale=stored["weight_scale_2"], block_sizes={-1: 16}
    )
    torch.testing.assert_close(theirs, widened, rtol=1e-6, atol=0)


@pytest.mark.slow
@needs("awq", "autoawq")
def test_auto_awq_reads_our_awq_alike(matrix):
    # This file needs only torch, while importing its package needs much more.
    file = Path(find_spec("awq").origin).parent / "utils/packing_utils.py"
    dequantize = runpy.run_path(file)["dequantize_gemm"]
    stored, widened = schemes.awq_tensors(matrix, 64)
    stored = {name: tensor.contiguous() for name, tensor in stored.items()}
    theirs = dequantize(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, 64)
    assert theirs.T.equal(widened)
