"""The other processors that this one can stand in for."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from harness.server import BIN

HASWELL = SimpleNamespace(
    command=("qemu-x86_64", "-cpu", "Haswell,check=off"),
    needed=pytest.mark.skipif(
        not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64, from Debian's qemu-user"
    ),
)


def other_targets():
    """Its vector targets from AVX2 up, but for the one that a worker takes by itself."""
    flags = ["--model", ".", "--port", "0", "--device", "cpu", "--vector-target", "none"]
    refusal = subprocess.run([BIN / "tandem-worker", *flags], capture_output=True, text=True).stderr
    names = refusal.rpartition("this processor has ")[2].strip().split(", ")
    assert names[-1] == "sse2", refusal
    return names[1:-1]
