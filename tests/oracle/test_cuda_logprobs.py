"""The CUDA backend's log probabilities against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import cuda, tiny
from harness.oracle import (
    TOLERANCE,
    largest_error,
    load_reference,
    random_prompt,
    reference_logprobs,
)
from harness.server import request, serve

CHECKPOINTS = {
    "llama-biases-f32": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "mistral-window-f16": {"family": "Mistral", "sliding_window": 70, "dtype": torch.float16},
    "qwen3-tied": {"family": "Qwen3", "head_dim": 128, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_cuda_in_float32(name, tmp_path, record_property):
    folder = tiny.save_model(tmp_path, num_hidden_layers=2, **CHECKPOINTS[name])
    with serve(folder, *cuda.FLAGS, "--dtype", "float32") as server:
        error = largest_error(server, load_reference(folder), random_prompt(290), 11)
    record_property("largest_error", error)
    assert error < TOLERANCE


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_cuda_in_bfloat16_errs_at_most_twice_as_much_as_transformers(
    family, tmp_path, record_property
):
    folder = tiny.save_model(tmp_path, family, head_dim=32)
    prompt = random_prompt(300)
    with serve(folder, *cuda.FLAGS) as server:
        reply = server.generate(request(prompt, 0, logprobs={"prompt": True}))
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()

    def scores(reference):
        return reference_logprobs(reference, prompt)[range(len(prompt) - 1), prompt[1:]]

    exact = scores(load_reference(folder))
    theirs = np.abs(
        scores(lambda tokens: rounded(torch.tensor([tokens])).logits[0].float()) - exact
    )
    ours = np.abs([token.logprob for token in reply.prompt_logprobs] - exact)
    record_property("mean_error_ratio", float(ours.mean() / theirs.mean()))
    record_property("largest_error_ratio", float(ours.max() / theirs.max()))
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()
