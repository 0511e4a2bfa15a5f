"""How tests/gpu/run judges its steps, and its model of the tensor core."""

import os
import subprocess
import time

import numpy as np
import pytest

from gpu.step import Step, run
from gpu.table import table
from gpu.tensor_core import AMPERE, HOPPER
from harness.protos import ROOT


def outcome_of(script, folder, seconds=60):
    step = Step("a step", ["sh", "-c", script])
    return run(step, time.monotonic() + seconds, dict(os.environ), folder)


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("echo '3 passed, 1 skipped in 2s'", "3 passed"),
        ("echo '[  PASSED  ] 41 tests.'", "41 passed"),
        ("echo '[  PASSED  ] 0 tests.'", "FAILED: no test ran"),
        ("echo '2 skipped in 1s'", "FAILED: no test ran"),
        ("echo '1 failed, 3 passed'; exit 1", "FAILED with status 1"),
        ("echo '========= Error: Device not supported.'; exit 1", "skipped: compute-sanitizer"),
        ("echo '========= Invalid __global__ write'; exit 1", "FAILED with status 1"),
    ],
)
def test_verdicts(script, verdict, tmp_path):
    assert outcome_of(script, tmp_path).verdict.startswith(verdict)


def test_a_late_step_is_stopped(tmp_path):
    assert outcome_of("exec sleep 600", tmp_path, 0.1).verdict.startswith("FAILED to finish")


def test_the_table_has_figures_failures_and_the_reasons_for_skips(tmp_path):
    log = "figure: NCCL | 2.28.9\nSKIPPED [1] a.py:3: no card\nFAILED b.py::test_b - x | y"
    assert table([outcome_of(f"echo '{log}'; exit 1", tmp_path)]).splitlines()[3:] == [
        "| NCCL | 2.28.9 | |",
        "| [1] a.py:3: no card | skipped | |",
        "| b.py::test_b - x / y | failed | |",
    ]


@pytest.mark.parametrize(
    ("products", "accumulator", "on_hopper", "on_ampere"),
    [
        # Beside 1, Hopper keeps terms of 2^-25, and Ampere cuts each away.
        ([2.0**-25] * 16, 1, 1 + 2.0**-21, 1),
        ([2.0**-26] * 16, 1, 1, 1),
        # The sum is cut toward zero, not rounded.
        ([-3 * 2.0**-24], -1, -1 - 2.0**-23, -1 - 2.0**-23),
        # Ampere has cancelled the large terms before it meets the second group.
        ([1, -1, *[0] * 6, 2.0**-30], 0, 0, 2.0**-30),
    ],
)
def test_the_model_of_the_tensor_core(products, accumulator, on_hopper, on_ampere):
    a = np.float32([products + [0] * (16 - len(products))])
    operands = a, np.ones_like(a), np.float32([[accumulator]])
    assert HOPPER.multiply(*operands).item() == on_hopper
    assert AMPERE.multiply(*operands).item() == on_ampere


@pytest.mark.parametrize(
    ("step", "row"),
    [
        ("hardware", "| mma.sync against Hopper's model |"),
        ("self-check", "| cutlass_128x256 | passed |"),
        ("speed", "| Prefill, 70 tokens, experimental |"),
    ],
)
def test_the_measurements_run_in_the_emulator(step, row, tmp_path):
    command = [ROOT / "tests/gpu/run", "--emulated", "--only", step, "--logs", tmp_path / "logs"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0 and row in result.stdout, result.stdout
