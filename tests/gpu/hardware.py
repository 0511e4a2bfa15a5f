"""Records what a card's tensor cores and ex2.approx compute, which NVIDIA does not specify."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from gpu.table import show
from gpu.tensor_core import AMPERE, HOPPER, Floats
from harness.cuda import BUILD, REAL

PROBE = BUILD / "testbin" / ("hardware_probe" if REAL else "emulated_hardware_probe")
LACKS_INSTRUCTION = 2
TILES = 128 if REAL else 4  # Of each kind, with 512 sums each.
EX2_BITS = 23 if REAL else 10  # The table has an entry for each value of so many fraction bits.

Operands = tuple[Floats, Floats, Floats]  # [tiles, 64, 16], [tiles, 8, 16] and [tiles, 64, 8]


def probe(instruction: str, inputs: bytes) -> Floats | None:
    """None if the card lacks the instruction."""
    result = subprocess.run([PROBE, instruction], input=inputs, stdout=subprocess.PIPE)
    if result.returncode == LACKS_INSTRUCTION:
        return None
    result.check_returncode()
    return np.frombuffer(result.stdout, np.float32)


def multiply(instruction: str, operands: Operands) -> Floats | None:
    a, b, c = operands
    halves = [(x.view(np.uint32) >> 16).astype(np.uint16).reshape(len(x), -1) for x in (a, b)]
    tiles = np.concatenate([*halves, c.reshape(len(c), -1).view(np.uint16)], 1)
    results = probe(instruction, tiles.tobytes())
    return None if results is None else results.reshape(c.shape)


def to_bfloat16(values: Floats) -> Floats:
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def random_operands(random: np.random.Generator, spread: int, shift: int, zeros: float) -> Operands:
    """Exponents vary by `spread` round `shift`, and the share `zeros` of the values are 0."""

    def draw(rows: int, columns: int, scale: int) -> Floats:
        shape = (TILES, rows, columns)
        exponents = scale * shift + random.integers(-spread, spread + 1, shape)
        values = np.ldexp(random.normal(size=shape), exponents) * (random.random(shape) >= zeros)
        return np.asarray(values, np.float32)

    return to_bfloat16(draw(64, 16, 1)), to_bfloat16(draw(8, 16, 1)), draw(64, 8, 2)


def share_equal(one: Floats, other: Floats) -> str:
    equal = one.view(np.uint32) == other.view(np.uint32)
    return f"the same bits in {equal.sum():,} of {equal.size:,}"


def check_layouts(random: np.random.Generator) -> None:
    """Sums of small integers are exact in any model, so a difference is the probe's own fault."""
    a, b, c = (
        random.integers(-8, 9, (2, *shape)).astype(np.float32)
        for shape in [(64, 16), (8, 16), (64, 8)]
    )
    for instruction in ("mma", "wgmma"):
        results = multiply(instruction, (a, b, c))
        if results is not None and not np.array_equal(results, c + a @ b.swapaxes(1, 2)):
            raise ValueError(f"the probe lays out the operands of {instruction} wrongly")


def record_products(folder: Path) -> None:
    random = np.random.default_rng(0)
    # Like magnitudes, varied ones, very varied ones, many zeros, and subnormal results.
    kinds = [(0, 0, 0.0), (4, 0, 0.0), (20, 0, 0.0), (8, 0, 0.7), (4, -68, 0.1)]
    drawn = [random_operands(random, *kind) for kind in kinds]
    a, b, c = (np.concatenate(parts) for parts in zip(*drawn, strict=True))
    mma = multiply("mma", (a, b, c))
    wgmma = multiply("wgmma", (a, b, c))
    assert mma is not None
    np.savez_compressed(
        folder / "products.npz", a=a, b=b, c=c, mma=mma, wgmma=[] if wgmma is None else wgmma
    )
    check_layouts(random)
    hopper = HOPPER.multiply(a, b, c)
    show("mma.sync against Hopper's model", share_equal(mma, hopper))
    show("mma.sync against Ampere's model", share_equal(mma, AMPERE.multiply(a, b, c)))
    if wgmma is None:
        show("wgmma", "skipped: only sm_90 has it")
    else:
        show("wgmma against mma.sync", share_equal(wgmma, mma))
        show("wgmma against Hopper's model", share_equal(wgmma, hopper))
    # Attention takes this for granted when it masks a whole tile.
    unchanged = multiply("mma", (np.zeros_like(a), b, c))
    assert unchanged is not None
    show("mma.sync of zeros against its accumulator", share_equal(unchanged, c + np.float32(0)))


def ex2(x: Floats) -> Floats:
    results = probe("ex2", x.tobytes())
    assert results is not None
    return results


def record_ex2(folder: Path) -> None:
    """Saves every result in [1, 2) and (-2, -1] as steps between bits, and a sample of the rest."""
    one_to_two = (1 + np.arange(1 << EX2_BITS) / (1 << EX2_BITS)).astype(np.float32)
    random = np.random.default_rng(1)
    count = 1 << (EX2_BITS - 3)
    # What a softmax passes: magnitudes from almost 0 to past the point of flushing.
    sample = -np.exp2(random.uniform(-30, 7.1, count)).astype(np.float32)
    sample[:3] = [0, -126, -np.inf]
    inputs = [one_to_two, -one_to_two, sample]
    above, below, sampled = results = [ex2(x) for x in inputs]
    np.savez_compressed(
        folder / "ex2.npz",
        steps_above_one=np.diff(above.view(np.int32), prepend=np.int32(0)),
        steps_below_minus_one=np.diff(below.view(np.int32), prepend=np.int32(0)),
        sample=sample,
        sample_results=sampled,
    )
    x, y = np.concatenate(inputs), np.concatenate(results)
    normal = x >= -126
    exact = np.exp2(x[normal].astype(np.float64))
    error = np.abs(y[normal] - exact) / np.spacing(exact.astype(np.float32))
    show("ex2.approx against exact 2^x", f"at most {error.max():.2f} units in the last place")
    show("ex2.approx against rounded 2^x", share_equal(y[normal], exact.astype(np.float32)))
    # If so, one table of fractions serves every exponent.
    scaled = share_equal(ex2(one_to_two - 3), above / np.float32(8))
    show("ex2.approx(x - 3) against ex2.approx(x) / 8", scaled)
    if sampled[0] != 1 or y[~normal].any():
        raise ValueError("the kernels need ex2.approx to give exactly 1 at 0, and 0 below -126")


if __name__ == "__main__":
    record_ex2(Path(sys.argv[1]))
    record_products(Path(sys.argv[1]))
