"""SmolLM2-135M-Instruct, on its trained weights, through the router and the CUDA backend."""

import numpy as np
import pytest

from gpu.table import show
from harness import cuda
from harness.oracle import TOLERANCE
from harness.server import ids, request, serve

pytestmark = pytest.mark.slow

# Long enough for the wide kernel.
QUESTION = (
    "The capital of Germany is Berlin, the capital of Spain is Madrid, the capital of Italy is "
    "Rome, and the capital of Portugal is Lisbon. What is the capital of France?"
)


def answer(model, *flags):
    message = request(
        [("user", QUESTION)], 16, sampling={"temperature": 0}, logprobs={"top": 5, "prompt": True}
    )
    with serve(model, *flags) as server:
        return server.stub.Generate(message, timeout=3600)


def logprobs(reply):
    """Of each token, and of the five likeliest in its place."""
    scored = [*reply.prompt_logprobs, *reply.tokens]
    return np.array([[token.logprob, *(one.logprob for one in token.top)] for token in scored])


def test_cuda_in_float32_gives_the_cpus_tokens_and_log_probabilities(real_model):
    expected = answer(real_model, "--dtype", "float32")
    reply = answer(real_model, *cuda.FLAGS, "--dtype", "float32")
    assert reply.fingerprint.startswith("cuda-") and reply.usage.prompt_tokens > 64
    assert ids(reply) == ids(expected)
    assert "Paris" in reply.text
    error = np.abs(logprobs(reply) - logprobs(expected)).max()
    sizes = f"{reply.usage.prompt_tokens} + {len(reply.tokens)} tokens"
    show("SmolLM2-135M against the CPU", f"{error:.1e} over {sizes}")
    assert error < TOLERANCE


def test_cuda_answers_at_the_default_precision(real_model):
    reply = answer(real_model, *cuda.FLAGS)
    assert "-bf16-" in reply.fingerprint and "Paris" in reply.text
