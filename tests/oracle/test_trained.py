"""Larger models on their trained weights. The largest needs 6 GB of disk and 14 GB of memory."""

import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from harness import oracle
from harness.protos import ROOT
from harness.server import request, serve

pytestmark = pytest.mark.slow

SMOLLM3 = "SmolLM3-3B"
PATIENCE = 3600  # Seconds


def download(name):
    patterns = ["*.json", "*.safetensors", "*.jinja"]
    return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=patterns))


@pytest.mark.parametrize("name", ["SmolLM2-360M-Instruct", "SmolLM2-1.7B-Instruct", SMOLLM3])
def test_against_transformers_in_float32(name, record_property):
    folder = download(name)
    with serve(folder, "--dtype", "float32", "--context", 1024, "--cache-tokens", 1024) as server:
        files = ["tests/oracle/passage.txt", "proto/tandem/v1/inference.proto"]
        prose, code = (server.tokenize((ROOT / file).read_text()) for file in files)
        prompt = prose[:200] + code[:100]
        message = request(prompt, 16, sampling={"seed": 1}, **oracle.SCORED)
        reply = server.stub.Generate(message, timeout=PATIENCE)
    # Only now, so that the two need not fit in memory together.
    tokens = prompt + [token.id for token in reply.tokens]
    expected = oracle.reference_logprobs(oracle.load_reference(folder), tokens)
    assert len(expected) == 315
    error = oracle.error_of(reply, expected)
    record_property("largest_error", error)
    assert error < oracle.TOLERANCE


def test_smollm3_finds_one_line_in_a_long_context(record_property):
    generator = random.Random(0)
    codes = {room: generator.randrange(10_000, 100_000) for room in range(100, 700)}
    lines = "\n".join(f"The code of room {room} is {code}." for room, code in codes.items())
    question = f"{lines}\n\nWhat is the code of room 163? Give just the number."
    message = request(
        [("system", "/no_think"), ("user", question)], 16, sampling={"temperature": 0}
    )
    with serve(download(SMOLLM3), "--context", 8192, "--cache-tokens", 8192) as server:
        reply = server.stub.Generate(message, timeout=PATIENCE)
    record_property("prompt_tokens", reply.usage.prompt_tokens)
    assert reply.usage.prompt_tokens > 6000
    assert str(codes[163]) in reply.text
