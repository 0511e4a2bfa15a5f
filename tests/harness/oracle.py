"""Comparisons of a served checkpoint with transformers, and with itself."""

import functools
import random

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from harness import cuda, tiny
from harness.server import bits, ids, request, serve

TOLERANCE = 2e-3
PLACES = ["cpu", "cuda", "two-ranks"]
SCORED = {"logprobs": {"top": 5, "prompt": True}, "stopping": {"ignore_eos": True}}


def serve_at(where, folder, *flags):
    """`where` is one of PLACES."""
    device = cuda.FLAGS if where == "cuda" else []
    return serve(folder, *device, *flags, ranks=2 if where == "two-ranks" else 1)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(tiny.VOCAB_SIZE), k=length)


def load_reference(folder):
    """A function from a list of tokens to their logits, [tokens, vocabulary]."""
    # The grouped product that is the default refuses odd widths.
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]


@torch.no_grad()
def reference_logprobs(reference, tokens):
    """Row i is the distribution of token i + 1."""
    return reference(tokens)[:-1].log_softmax(-1).numpy()


def largest_error(server, reference, prompt, output_tokens):
    """Over the prompt's and the output's tokens, and the five likeliest at each position."""
    reply = server.generate(request(prompt, output_tokens, sampling={"seed": 1}, **SCORED))
    scored = [*reply.prompt_logprobs, *reply.tokens]
    expected = reference_logprobs(reference, prompt + ids(reply))
    assert len(scored) == len(expected) == len(prompt) + output_tokens - 1
    errors = []
    for token, row in zip(scored, expected, strict=True):
        errors += [one.logprob - row[one.id] for one in [token, *token.top]]
        errors += list([one.logprob for one in token.top] - np.sort(row)[:-6:-1])
    return float(np.abs(errors).max())


@functools.cache
def remembering_reference(folder):
    """Every place draws the same tokens, as a rule, so the reference runs once."""
    reference = load_reference(folder)
    remembered = functools.cache(lambda tokens: reference(list(tokens)))
    return lambda tokens: remembered(tuple(tokens))


def check(folder, where="cpu", reference=None):
    """Compares 300 positions in float32, the last 8 of them decoded, and returns the error."""
    with serve_at(where, folder, "--dtype", "float32") as server:
        error = largest_error(
            server, reference or remembering_reference(folder), random_prompt(292), 9
        )
    assert error < TOLERANCE
    return error


def check_equal_bits(folder, where="cpu", *flags):
    """Requests one by one and whole, against all at once in small chunks, cold and then cached."""
    shared = random_prompt(150)
    prompts = [shared + [1, 2, 3], shared[:131], random_prompt(45, 1), [7]]
    options = {"logprobs": {"top": 5}, "stopping": {"ignore_eos": True}}
    requests = [request(prompt, 12, sampling={"seed": 1}, **options) for prompt in prompts]
    with serve_at(where, folder, "--threads", 1, *flags) as server:
        expected = [bits(server.generate(message)) for message in requests]
    with serve_at(where, folder, "--threads", 2, "--max-batch-tokens", 23, *flags) as server:
        for _ in range(2):
            assert [bits(reply) for reply in server.generate_all(requests)] == expected
