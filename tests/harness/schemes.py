"""Checkpoints in the schemes of compressed-tensors, ModelOpt, AWQ and GPTQ, with widened twins.

compressed-tensors' are written and read back by that package. The others are written here, and
tests/oracle/test_schemes.py compares these writers with their makers' packages if those are there.
"""

import json

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name

from harness.quantize import FLOAT4, rewrite
from harness.tiny import edit_json

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def under(name, tensors):
    """The tensors of the module whose weight has this name."""
    return {name.removesuffix("weight") + key: value.contiguous() for key, value in tensors.items()}


def extremes(matrix, settings):
    """The least and the greatest weight under each scale."""
    rows, columns = matrix.shape
    block = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": settings.block_structure,
    }.get(settings.strategy, (1, settings.group_size))
    tiles = matrix.view(rows // block[0], block[0], columns // block[1], block[1])
    least, most = tiles.amin((1, 3)), tiles.amax((1, 3))
    return (least[0], most[0]) if settings.strategy == "tensor" else (least, most)


def compress(matrix, scheme, scale_type):
    """A module's stored tensors, and their value."""
    settings, compressor = scheme.weights, BaseCompressor.get_value_from_registry(scheme.format)
    state = {"weight": matrix}
    if settings.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
    overall = state.get("weight_global_scale")
    scales, zeros = calculate_qparams(*extremes(matrix, settings), settings, overall)
    if settings.num_bits == 4 and settings.type == "float":
        stored = compressor.compress({**state, "weight_scale": scales}, scheme)
        # The package's own decompress rounds these products to bfloat16.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], *matrix.shape, torch.float32)
        return stored, dequantize(codes, scales.float(), args=settings, global_scale=overall)
    state |= {"weight_scale": scales.to(scale_type).float(), "weight_zero_point": zeros}
    stored = compressor.compress(state, scheme)
    widened = compressor.decompress(stored, scheme)["weight"]
    return {**stored, "weight_scale": stored["weight_scale"].to(scale_type)}, widened


def compressed_tensors(folder, twin, groups, ignore=(), scale_type=torch.bfloat16):
    """Each group is (its target, its format, the settings of its weights)."""
    schemes = [
        QuantizationScheme(targets=[target], format=format, weights=weights)
        for target, format, weights in groups
    ]

    def convert(name, matrix):
        module = name.removesuffix(".weight")
        linear = "_proj" in module or module == "lm_head"
        if linear and not any(match_name(module, entry) for entry in ignore):
            for scheme in schemes:
                if scheme.targets == ["Linear"] or match_name(module, scheme.targets[0]):
                    stored, widened = compress(matrix, scheme, scale_type)
                    return under(name, stored), widened
        return {name: matrix.bfloat16()}, matrix

    rewrite(folder, twin, "", convert)
    config = QuantizationConfig(
        config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        format=groups[0][1] if len(groups) == 1 else "mixed-precision",
        ignore=list(ignore),
        quantization_status="compressed",
    )
    edit_json(folder / "config.json", quantization_config=config.model_dump(mode="json"))


def model_opt_fp8(matrix):
    scale = matrix.abs().max() / 448
    codes = (matrix / scale).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return stored, codes.float() * scale


def model_opt_nvfp4(matrix):
    overall = matrix.abs().max() / (6 * 448)
    groups = matrix.view(len(matrix), -1, 16)
    scales = (groups.abs().amax(-1) / (6 * overall)).to(torch.float8_e4m3fn)
    factors = (scales.float() * overall)[..., None]
    nearest = ((groups / factors).abs()[..., None] - FLOAT4).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).to(torch.uint8).view(matrix.shape)
    stored = {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    stored |= {"weight_scale_2": overall, "input_scale": torch.tensor(0.1)}
    return stored, (FLOAT4[nearest].copysign(groups) * factors).view(matrix.shape)


def model_opt(folder, twin, algorithms, beside=False):
    """`algorithms` gives a pattern of tensors for each quant_algo. With `beside`, it is
    hf_quant_config.json that describes them, and not config.json."""
    layers = {}
    for algorithm, pattern in algorithms.items():

        def convert(name, matrix, algorithm=algorithm):
            layers[name.removesuffix(".weight")] = {"quant_algo": algorithm}
            stored, widened = (model_opt_fp8 if algorithm == "FP8" else model_opt_nvfp4)(matrix)
            return under(name, stored), widened

        rewrite(folder, twin, pattern, convert)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if len(algorithms) == 1:
        settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head", "*.mlp.gate"]}
    settings["kv_cache_quant_algo"] = "FP8"
    if beside:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        scheme = {"quant_method": "modelopt", **settings}
        edit_json(folder / "config.json", quantization_config=scheme)


def round_groups(matrix, bits, group, symmetric):
    """Codes [rows, columns], zero points and float16 scales [rows, groups], and their value."""
    top = 2**bits - 1
    groups = matrix.view(len(matrix), -1, matrix.shape[1] if group == -1 else group)
    least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((most - least) / top).half()
    zeros = (-least / scales).round().clamp(0, top)
    zeros[0] = 0  # Which GPTQ's first format stores with a borrow.
    if symmetric:
        zeros[:] = 2 ** (bits - 1)
    codes = ((groups / scales).round() + zeros).clamp(0, top)
    widened = ((codes - zeros) * scales).view(matrix.shape)
    return codes.view(matrix.shape).long(), zeros[..., 0].long(), scales[..., 0], widened


def pack_words(codes, bits, order=None):
    """Along the last dimension."""
    order = order or range(32 // bits)
    runs = codes.reshape(len(codes), -1, len(order))
    return sum(runs[..., index] << bits * place for place, index in enumerate(order))


def awq_tensors(matrix, group):
    codes, zeros, scales, widened = round_groups(matrix, 4, group, symmetric=False)
    qweight, qzeros = (pack_words(part.T, 4, AWQ_ORDER).int() for part in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, widened


def gptq_tensors(matrix, bits, group, symmetric, format="gptq"):
    codes, zeros, scales, widened = round_groups(matrix, bits, group, symmetric)
    ones = pack_words(torch.ones_like(zeros.T), bits) if format == "gptq" else 0
    columns = matrix.shape[1]
    stored = {
        "qweight": pack_words(codes, bits).T.int(),
        "qzeros": (pack_words(zeros.T, bits) - ones).int(),
        "scales": scales.T,
        "g_idx": torch.arange(columns, dtype=torch.int32) // (columns if group == -1 else group),
    }
    return stored, widened


def rewrite_modules(folder, twin, pattern, tensors_of):
    def convert(name, matrix):
        stored, widened = tensors_of(matrix)
        return under(name, stored), widened

    rewrite(folder, twin, pattern, convert)


def awq(folder, twin):
    rewrite_modules(folder, twin, "_proj", lambda matrix: awq_tensors(matrix, 64))
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    edit_json(folder / "config.json", quantization_config=scheme)


def gptq(folder, twin, format):
    """Each kind of projection has settings of its own, and the keys' stays plain."""
    for pattern, *settings in [
        ("q_proj", 8, 64, True),
        ("v_proj|o_proj", 4, -1, True),
        (r"mlp\..*_proj", 4, 32, False),
    ]:
        rewrite_modules(
            folder, twin, pattern, lambda matrix, own=settings: gptq_tensors(matrix, *own, format)
        )
    dynamic = {
        "-:.*k_proj": {},
        "+:.*q_proj": {"bits": 8, "group_size": 64, "sym": True},
        ".*self_attn": {"group_size": -1, "sym": True},
    }
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
    scheme |= {"checkpoint_format": format, "dynamic": dynamic}
    edit_json(folder / "config.json", quantization_config=scheme)
