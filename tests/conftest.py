"""Fixtures that every Python test may use."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parent.parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def build():
    """The build folder: programs are in bin/, test drivers in testbin/."""
    return ROOT / "build"


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small chat model with trained weights."""
    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
