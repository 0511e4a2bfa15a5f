"""ggml's types, as they are held in memory, against the gguf package on random blocks."""

import subprocess

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

SUPPORTED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
COLUMNS = 768


def widen(build, kind, stored, columns=COLUMNS):
    command = [build / "testbin/ggml_blocks_driver", str(kind.value), str(columns)]
    return subprocess.run(command, input=stored, capture_output=True)


def random_blocks(kind, finite):
    """Enough for some rows: only blocks whose weights are all finite, or only the others."""
    width, size = GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2000, size), np.uint8)
    with np.errstate(invalid="ignore"):
        blocks = blocks[np.isfinite(quants.dequantize(blocks, kind)).all(1) == finite]
    return blocks[: len(blocks) - len(blocks) % (COLUMNS // width)]


@pytest.mark.parametrize("name", SUPPORTED)
def test_every_weight_is_exact(name, build):
    kind = GGMLQuantizationType[name]
    blocks = random_blocks(kind, finite=True)
    ours = np.frombuffer(widen(build, kind, blocks.tobytes()).stdout, np.float32)
    np.testing.assert_array_equal(ours, quants.dequantize(blocks, kind).ravel())
    assert b"not finite" in widen(build, kind, random_blocks(kind, finite=False).tobytes()).stderr


def test_other_types_and_partial_blocks_are_refused_by_name(build):
    for kind in GGMLQuantizationType:
        if kind.name not in [*SUPPORTED, "F32", "F16", "BF16"]:
            assert f"is {kind.name};".encode() in widen(build, kind, b"").stderr
    assert b"Q4_K needs" in widen(build, GGMLQuantizationType.Q4_K, b"", columns=576).stderr
