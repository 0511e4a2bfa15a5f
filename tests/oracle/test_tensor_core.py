"""The emulator's tensor core, and the model that judges a real one, against MMA-Sim."""

import subprocess

import numpy as np
import pytest
import torch

from gpu.tensor_core import AMPERE, HOPPER

sim = pytest.importorskip("mmasim.nv_ptx.sim", reason="it compares with the package mmasim")

TILES = 400
INSTRUCTIONS = {
    "ampere": lambda: sim.MMA("Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    "hopper": lambda: sim.MMA("Hopper", "m16n8k16.f32.bf16.bf16.f32"),
    "hopper-wgmma": lambda: sim.WGMMA("Hopper", "m64n8k16.f32.bf16.bf16"),
    "hopper-fp8": lambda: sim.WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3"),
}


def spread(random, shape, centre, width):
    """Values whose exponents lie around a centre that differs from tile to tile. Some are 0."""
    exponents = centre + random.integers(-width, width + 1, (TILES, *shape))
    values = np.ldexp(random.uniform(-2, 2, (TILES, *shape)), exponents)
    return torch.from_numpy(values * (random.random(values.shape) > 0.1)).float()


def operands(fp8):
    """From sums that cancel to sums that are subnormal or overflow."""
    random = np.random.default_rng(0)
    width = random.choice([0, 2, 8] if fp8 else [0, 3, 14, 40], (TILES, 1, 1))
    centre = random.choice([-6, 0] if fp8 else [-120, -68, 0, 0, 0, 62], (TILES, 1, 1))
    depth, dtype = (32, torch.float8_e4m3fn) if fp8 else (16, torch.bfloat16)
    a, b = (spread(random, shape, centre, width) for shape in [(16, depth), (depth, 8)])
    if fp8:
        a, b = a.clamp(-448, 448), b.clamp(-448, 448)
    else:
        a[0, 0, 0], a[1, 1, 9], b[2, 3, 3] = torch.inf, torch.nan, -torch.inf
    c = spread(random, (16, 8), np.clip(2 * centre, -140, 80), width)
    return a.to(dtype), b.to(dtype), c


def simulated(name, a, b, c):
    rows = a[:, :, None, :].expand(-1, -1, 8, -1)
    columns = b.transpose(1, 2)[:, None].expand(-1, 16, -1, -1)
    return INSTRUCTIONS[name]().dpa(rows, columns, c).numpy()


def emulated(build, name, a, b, c):
    depth = a.shape[-1]
    bits = torch.uint8 if depth == 32 else torch.uint16
    tiles = np.zeros(TILES, [("a", "u2", (16, 32)), ("b", "u2", (32, 8)), ("c", "f4", (16, 8))])
    tiles["a"][:, :, :depth] = a.view(bits).numpy()
    tiles["b"][:, :depth] = b.view(bits).numpy()
    tiles["c"] = c.numpy()
    command = [build / "testbin/tensor_core_driver", name.removesuffix("-wgmma")]
    sums = subprocess.check_output(command, input=tiles.tobytes())
    return np.frombuffer(sums, np.float32).reshape(TILES, 16, 8)


def assert_same_bits(given, expected):
    """Which NaN it is depends on the processor that runs the model."""
    assert np.array_equal(np.isnan(given), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(given[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_emulator_has_the_simulators_bits(build, name):
    a, b, c = operands(fp8=name.endswith("fp8"))
    expected = simulated(name, a, b, c)
    rounded = (a.double() @ b.double() + c).float().numpy()
    assert np.mean(rounded != expected) > 0.2, "the operands must tell the sums from rounded ones"
    assert_same_bits(emulated(build, name, a, b, c), expected)


@pytest.mark.parametrize(("name", "model"), [("ampere", AMPERE), ("hopper", HOPPER)])
def test_the_model_for_real_cards_has_them_too(name, model):
    a, b, c = operands(fp8=False)
    expected = simulated(name, a, b, c)
    finite = np.isfinite(expected).all((1, 2))
    left, right = a.float().numpy()[finite], b.float().transpose(1, 2).numpy()[finite]
    assert_same_bits(model.multiply(left, right, c.numpy()[finite]), expected[finite])
