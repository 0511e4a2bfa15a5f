"""Runs the worker's check of its fast kernels, whose verdict the benchmarks then use."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu.shapes import CHUNK, DENSE
from gpu.table import show
from harness import cuda

# The run's logs hold it, as the worker's own cache.
HOME = Path(os.environ.get("TANDEM_GPU_LOGS", ".")) / "self-check"


def report_flags() -> list[str]:
    """For a benchmark program. There are none where the card has no fast kernels."""
    return [f"--kernel_report={file}" for file in HOME.glob("tandem/kernels/*.json")][:1]


def main() -> int:
    for old in HOME.glob("tandem/kernels/*.json"):
        old.unlink()
    command = [str(cuda.BUILD / "bin/tandem-worker"), "--self-check", *cuda.FLAGS]
    command += ["--max-batch-tokens", str(CHUNK)]
    env = {**os.environ, "HF_HOME": str(HOME)}
    with tempfile.TemporaryDirectory() as folder:
        if not cuda.REAL:  # The worker's own shapes are too large for the emulator.
            Path(folder, "config.json").write_text(json.dumps(DENSE.config()))
            command += ["--model", folder, "--synthetic-weights"]
            env["TANDEM_EMULATOR_CARD"] = "h100"
        result = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    verdicts = result.stdout.partition("|---|---|\n")[2].partition("\n\n")[0]
    for line in verdicts.splitlines():
        show(*line.strip("| ").split(" | ", 1))
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
