"""Quantises a saved checkpoint as the releases are, and writes its twin widened to float32.

Each function rewrites, in `folder`, the matrices whose names match `pattern`. They can be applied
one after the other with the same `twin`, which then holds what both did.
"""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from harness.tiny import edit_json

FILE = "model.safetensors"
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def edit_tensors(folder, edit):
    """Calls `edit` on the dictionary of a checkpoint's tensors, and saves it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}
    edit(tensors)
    save_file(tensors, folder / FILE, {"format": "pt"})


def rewrite(folder, twin, pattern, convert):
    """`convert(name, matrix)` gives the tensors that replace the matrix, and their value."""
    if not twin.exists():
        shutil.copytree(folder, twin)
    widened = {}

    def edit(tensors):
        for name in sorted(tensors):
            if name.endswith(".weight") and tensors[name].dim() == 2 and re.search(pattern, name):
                stored, widened[name] = convert(name, tensors.pop(name).float())
                tensors.update(stored)
        assert widened, f"no matrix matches {pattern}"

    edit_tensors(folder, edit)
    edit_tensors(twin, lambda tensors: tensors.update(widened))


def spread(scales, block, shape):
    whole = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return whole[: shape[0], : shape[1]]


def block_scales(matrix, block, largest):
    """Scales that fit each block into `largest`, loosely, so that neighbours differ."""
    peaks = torch.nn.functional.max_pool2d(matrix.abs()[None], tuple(block), ceil_mode=True)[0]
    slack = 1 + torch.rand(peaks.shape, generator=torch.Generator().manual_seed(0))
    return peaks * slack / largest


def fp8(folder, twin, pattern, block=(128, 128), deepseek_v4=False):
    """With `deepseek_v4`, scales are powers of two named X.scale."""

    def convert(name, matrix):
        scales = block_scales(matrix, block, 448)
        if deepseek_v4:
            scales = scales.log2().ceil().exp2()
            stored = {name.removesuffix("weight") + "scale": scales.to(torch.float8_e8m0fnu)}
        else:
            stored = {name + "_scale_inv": scales}
        factors = spread(scales, block, matrix.shape)
        codes = (matrix / factors).to(torch.float8_e4m3fn)
        return {name: codes, **stored}, codes.float() * factors

    rewrite(folder, twin, pattern, convert)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}
    edit_json(folder / "config.json", quantization_config=scheme)


def mxfp4(folder, twin, pattern, deepseek_v4=False):
    """In compressed-tensors' names, or with `deepseek_v4` in those, beside its FP8 config."""

    def convert(name, matrix):
        exponents = block_scales(matrix, (1, 32), 9).log2().ceil()
        factors = spread(exponents.exp2(), (1, 32), matrix.shape)
        nearest = ((matrix / factors).abs()[..., None] - FLOAT4).abs().argmin(-1)
        codes = (nearest + 8 * (matrix < 0)).to(torch.uint8)
        packed = codes[:, 0::2] | codes[:, 1::2] << 4
        scales = (exponents + 127).to(torch.uint8)
        if deepseek_v4:
            scale_name = name.removesuffix("weight") + "scale"
            stored = {name: packed.view(torch.int8), scale_name: scales.view(torch.float8_e8m0fnu)}
        else:
            stored = {name + "_packed": packed, name + "_scale": scales}
        return stored, FLOAT4[nearest].copysign(matrix) * factors

    rewrite(folder, twin, pattern, convert)
    if not deepseek_v4:
        scheme = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
        edit_json(folder / "config.json", quantization_config=scheme)
