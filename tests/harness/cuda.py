"""How tests reach the CUDA backend: in the emulator, unless TANDEM_TEST_GPU=1."""

import os
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
REAL = os.environ.get("TANDEM_TEST_GPU") == "1"
MODULE = BUILD / ("lib/libtandem_cuda.so" if REAL else "testlib/libtandem_cuda_emulated.so")
FLAGS = ["--device", "cuda", "--cuda-module", str(MODULE)]
# A pass shows no progress while the device has it, and the emulator keeps it for long.
FLAGS += [] if REAL else ["--stall-seconds", "600"]
