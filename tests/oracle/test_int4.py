"""--quantize int4 against ggml's Q4_0."""

import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from huggingface_hub import snapshot_download

from harness import oracle, quantize, tiny
from harness.protos import ROOT
from harness.server import request, serve

INT4 = ["--quantize", "int4"]


def round_as_ggml(tensors):
    """To Q4_0. llama.cpp keeps 6 bits of the head, and this keeps 8 of it and of the embedding.
    Float16 halves the twin, and adds less than a ten-thousandth to the squared error."""
    for name, matrix in tensors.items():
        if matrix.dim() == 2:
            kind = GGMLQuantizationType["Q4_0" if ".layers." in name else "Q8_0"]
            blocks = quants.quantize(matrix.float().numpy(), kind)
            tensors[name] = torch.from_numpy(quants.dequantize(blocks, kind)).half()


def logprobs(folder, texts, *flags):
    with serve(folder, *flags) as server:
        replies = [server.generate(request(text, 0, logprobs={"prompt": True})) for text in texts]
    return np.array([token.logprob for reply in replies for token in reply.prompt_logprobs])


def q4_0_twin(folder, tmp_path):
    twin = shutil.copytree(folder, tmp_path / "twin")
    quantize.edit_tensors(twin, round_as_ggml)
    return twin


def test_it_is_nearer_to_the_original_than_q4_0_is(tmp_path):
    folder = tiny.save_model(tmp_path / "model", intermediate_size=288)
    texts = [oracle.random_prompt(600)]
    exact = logprobs(folder, texts, "--dtype", "float32")
    ours = np.abs(logprobs(folder, texts, *INT4) - exact).mean()
    theirs = np.abs(
        logprobs(q4_0_twin(folder, tmp_path), texts, "--dtype", "float32") - exact
    ).mean()
    assert theirs / 4 < ours < theirs


def test_one_request_one_answer_with_rows_that_end_inside_a_group(tmp_path):
    oracle.check_equal_bits(tiny.save_model(tmp_path, intermediate_size=200), "cpu", *INT4)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["135M", "1.7B"])
def test_its_perplexity_is_no_worse_than_that_of_q4_0(size, tmp_path, record_property):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    files = ["tests/oracle/passage.txt", "LICENSE", "docs/architecture.md", "proto/wire.cc"]
    texts = [(ROOT / file).read_text()[:3500] for file in files]
    ours = np.exp(-logprobs(folder, texts, *INT4).mean())
    theirs = np.exp(-logprobs(q4_0_twin(folder, tmp_path), texts, "--dtype", "float32").mean())
    record_property("perplexities", {"int4": float(ours), "Q4_0": float(theirs)})
    assert ours <= theirs
