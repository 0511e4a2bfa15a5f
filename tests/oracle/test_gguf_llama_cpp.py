"""Files that llama.cpp has made from SmolLM2-135M-Instruct. docs/gguf.md says how to make them."""

import math
import os
import re
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from harness.protos import ROOT
from harness.server import request, serve
from harness.texts import PROSE, varied_texts

FILES = sorted(Path(os.environ.get("TANDEM_GGUF_FILES", "/nonexistent")).glob("*.gguf"))
WINDOW, WINDOWS = 512, 4

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FILES, reason="TANDEM_GGUF_FILES names no folder of GGUF files"),
    pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem),
]


def test_token_ids_are_those_of_the_original(file, real_model):
    original = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    with serve(file) as server:
        for text in [*PROSE, *varied_texts(500, ["<|im_start|>", "<|im_end|>", "<repo_name>"])]:
            assert server.tokenize(text) == original.encode(text).ids, text
        reply = server.generate(request([("user", "Capital of France?")], sampling={"top_k": 1}))
    assert "Paris" in reply.text


def test_perplexity_is_within_a_hundredth_of_llama_cpps(file):
    text = ROOT / "docs/architecture.md"
    command = ["llama-perplexity", "-m", file, "-f", text, "-c", WINDOW, "--chunks", WINDOWS]
    command += ["-t", 1, "--no-escape"]
    log = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    logprobs = []
    with serve(file, "--threads", 1) as server:
        tokens = server.tokenize(text.read_text())
        for start in range(0, WINDOWS * WINDOW, WINDOW):
            message = request(tokens[start : start + WINDOW], 1, logprobs={"prompt": True})
            # llama.cpp scores what the second half of each window predicts.
            logprobs += [t.logprob for t in server.generate(message).prompt_logprobs[WINDOW // 2 :]]
    ours = math.exp(-sum(logprobs) / len(logprobs))
    print(f"{file.name}: {ours:.3f}, against {theirs:.3f}")
    assert ours == pytest.approx(theirs, rel=0.01)
