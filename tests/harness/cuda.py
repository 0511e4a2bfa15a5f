"""How tests reach the CUDA backend: in the emulator, unless TANDEM_TEST_GPU=1."""

import os
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
REAL = os.environ.get("TANDEM_TEST_GPU") == "1"
MODULE = BUILD / ("lib/libtandem_cuda.so" if REAL else "testlib/libtandem_cuda_emulated.so")
FLAGS = ["--device", "cuda", "--cuda-module", str(MODULE)]
# One layer can take long in the emulator, and on a card that many tests share.
FLAGS += ["--stall-seconds", "600"]
