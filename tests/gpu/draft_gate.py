"""Compares two folders from `tandem-worker --capture`, and names the first array to depart."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

# In the order in which a round computes them.
ARRAYS = [
    "main_hidden",
    "main_x",
    "first_input",
    "block_outs",
    "x_collapsed",
    "logits_pre",
    "logits_post",
    "markov_embed",
    "confidence",
]
TOLERANCE = 1e-3  # Of the expected array's largest value.

Rounds = dict[int, dict[str, Any]]  # By the anchor's position.


@dataclass
class Verdict:
    largest_error: float
    departure: str = ""


def read_rounds(folder: Path) -> Rounds:
    return {int(file.stem): load_file(file) for file in folder.glob("*.safetensors")}


def judge(actual: Rounds, expected: Rounds) -> Verdict:
    if not expected or actual.keys() != expected.keys():
        return Verdict(np.inf, f"the anchors are {sorted(actual)}, not {sorted(expected)}")
    largest = 0.0
    for anchor in sorted(expected):
        for name in (name for name in ARRAYS if name in expected[anchor]):
            want, got = np.asarray(expected[anchor][name]), actual[anchor].get(name)
            if got is None or got.shape != want.shape:
                return Verdict(np.inf, f"{name} is missing or misshapen at anchor {anchor}")
            error = float(np.abs(got - want).max() / np.abs(want).max())
            if not error <= TOLERANCE:
                return Verdict(error, f"{name} departs at anchor {anchor}, by {error:.1e}")
            largest = max(largest, error)
        if actual[anchor]["ids"].tolist() != expected[anchor]["ids"].tolist():
            return Verdict(np.inf, f"ids departs at anchor {anchor}")
    return Verdict(largest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("actual", type=Path)
    parser.add_argument("expected", type=Path)
    options = parser.parse_args()
    verdict = judge(read_rounds(options.actual), read_rounds(options.expected))
    if verdict.departure:
        raise SystemExit(f"error: {verdict.departure}")
    print(f"every array is within {verdict.largest_error:.1e} of its largest value")


if __name__ == "__main__":
    main()
