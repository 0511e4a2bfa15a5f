"""Comparisons of a served checkpoint with transformers, and with itself."""

import functools
import random

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from harness import cuda, tiny
from harness.close_calls import CloseCalls
from harness.server import bits, eventually, ids, request, serve

TOLERANCE = 2e-3
PLACES = ["cpu", "cuda", "two-ranks"]
SCORED = {"logprobs": {"top": 5, "prompt": True}, "stopping": {"ignore_eos": True}}


def serve_at(where, folder, *flags):
    """`where` is one of PLACES."""
    device = cuda.FLAGS if where == "cuda" else []
    return serve(folder, *device, *flags, ranks=2 if where == "two-ranks" else 1)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(tiny.VOCAB_SIZE), k=length)


def load_model(folder):
    # The grouped product that is the default refuses odd widths.
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).eval()


def as_reference(model):
    """A function from a list of tokens to their logits, [tokens, vocabulary]."""
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]


def load_reference(folder):
    return as_reference(load_model(folder))


@torch.no_grad()
def reference_logprobs(reference, tokens):
    """Row i is the distribution of token i + 1."""
    return reference(tokens)[:-1].log_softmax(-1).numpy()


def scored_without_a_close_call(server, reference, prompt, output_tokens):
    """A reply, and the reference's log probabilities for it."""
    for seed in range(1, 10):
        reply = server.generate(request(prompt, output_tokens, sampling={"seed": seed}, **SCORED))
        tokens = prompt + ids(reply)
        with CloseCalls(len(tokens)) as calls:
            expected = reference_logprobs(reference, tokens)
        if not calls.close[len(prompt) : -1].any():
            return reply, expected
    raise AssertionError("every output has a close call")


def largest_error(server, reference, prompt, output_tokens):
    reply, expected = scored_without_a_close_call(server, reference, prompt, output_tokens)
    assert len(expected) == len(prompt) + output_tokens - 1
    return error_of(reply, expected)


def error_of(reply, expected):
    """The largest over the prompt's and the output's tokens, and the five likeliest at each."""
    scored = [*reply.prompt_logprobs, *reply.tokens]
    errors = []
    for token, row in zip(scored, expected, strict=True):
        errors += [one.logprob - row[one.id] for one in [token, *token.top]]
        errors += list([one.logprob for one in token.top] - np.sort(row)[:-6:-1])
    return float(np.abs(errors).max())


remembering_reference = functools.cache(load_reference)


@functools.cache
def prompt_without_a_close_call(reference, length):
    """Random tokens, each drawn again until the reference's choices at it are clear."""
    prompt, draws = random_prompt(length), random_prompt(length, 1)
    for token in draws:
        with CloseCalls(length) as calls:
            reference_logprobs(reference, prompt)
        if calls.first is None:
            return prompt
        prompt[calls.first] = token
    raise AssertionError("the checkpoint's scores tie too often")


def check(folder, where="cpu", reference=None):
    """Compares 300 positions in float32, the last 8 of them decoded, and returns the error."""
    reference = reference or remembering_reference(folder)
    prompt = prompt_without_a_close_call(reference, 292)
    with serve_at(where, folder, "--dtype", "float32") as server:
        error = largest_error(server, reference, prompt, 9)
    assert error < TOLERANCE, error
    return error


def check_equal_bits(folder, where="cpu", *flags):
    """Requests one by one and whole, against all at once in small chunks, cached and preempted."""
    shared = random_prompt(150)
    rivals = [random_prompt(120, 1), random_prompt(125, 2)]  # They outgrow 256 tokens together.
    options = {"logprobs": {"top": 5}, "stopping": {"ignore_eos": True}, "sampling": {"seed": 1}}
    requests = [request(prompt, 12, **options) for prompt in [shared, shared[:131], [7]]]
    requests += [request(prompt, 40, **options) for prompt in rivals]
    with serve_at(where, folder, *flags, "--threads", 1) as server:
        expected = [bits(server.generate(message)) for message in requests]
    with serve_at(where, folder, *flags, "--threads", 2, "--max-batch-tokens", 23) as server:
        for _ in range(2):
            replies = server.generate_all(requests[:3])
            assert list(map(bits, replies)) == expected[:3]
        assert replies[0].usage.cached_tokens >= 128
    with serve_at(where, folder, *flags, "--cache-tokens", 256) as server:

        def preempted():
            assert list(map(bits, server.generate_all(requests[3:]))) == expected[3:]
            return server.worker.load().preemptions > 0

        eventually(preempted)
