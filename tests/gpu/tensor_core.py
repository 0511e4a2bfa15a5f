"""The published model of a tensor core's bfloat16 sums (MMA-Sim, arXiv 2511.10909).

The exact products of a group and the accumulator are aligned to the largest exponent among them,
cut to a fixed number of fraction bits, and added exactly. The sum is cut toward zero to float32.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

LEAST_EXPONENT = -126  # Subnormal values count as having this one.
FLOAT32_FRACTION_BITS = 23


def exponent_of(values: Doubles) -> NDArray[np.int32]:
    exponents: NDArray[np.int32] = np.maximum(np.frexp(values)[1] - 1, LEAST_EXPONENT)
    return exponents


def cut(values: Doubles, last_bit: NDArray[np.int32]) -> Doubles:
    """Toward zero, to a multiple of 2 ** last_bit."""
    result: Doubles = np.ldexp(np.trunc(np.ldexp(values, -last_bit)), last_bit)
    return result


@dataclass(frozen=True)
class TensorCore:
    group: int  # Products that are added at once.
    fraction_bits: int
    zero_exponent: int  # What a zero counts as in the alignment.

    def multiply(self, a: Floats, b: Floats, c: Floats) -> Floats:
        """c[..., m, n] + a[..., m, k] * b[..., n, k]^T, for finite values and results."""
        left = a.astype(np.float64)[..., :, None, :]
        right = b.astype(np.float64)[..., None, :, :]
        products = left * right
        # A product is not normalised: its exponent is the sum of its factors'.
        exponents = exponent_of(left) + exponent_of(right)
        total = c.astype(np.float64)[..., None]
        for first in range(0, a.shape[-1], self.group):
            part = slice(first, first + self.group)
            terms = np.concatenate([products[..., part], total], -1)
            own = np.concatenate([exponents[..., part], exponent_of(total)], -1)
            largest = np.where(terms == 0, self.zero_exponent, own).max(-1, keepdims=True)
            total = cut(terms, largest - self.fraction_bits).sum(-1, keepdims=True)
            total = cut(total, exponent_of(total) - FLOAT32_FRACTION_BITS)
        return (total[..., 0] + 0.0).astype(np.float32)  # Adding makes -0 into +0.


AMPERE = TensorCore(group=8, fraction_bits=24, zero_exponent=-132)  # Ada too.
HOPPER = TensorCore(group=16, fraction_bits=25, zero_exponent=-133)  # Blackwell too.
