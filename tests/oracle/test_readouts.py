"""Sampled log probabilities, ranks, sampling masks and chosen experts against transformers."""

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from harness import oracle, tiny
from harness.readouts import experts_of, save_mixture
from harness.server import ids, request

ALLOWED = range(40, 52)
POLICIES = [
    ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
    ({"temperature": 1.5, "top_k": 30}, [TemperatureLogitsWarper(1.5), TopKLogitsWarper(30)]),
    ({"top_k": 3}, [TopKLogitsWarper(3)]),  # Fewer are kept than `top` asks for.
    ({"temperature": 0}, [TopKLogitsWarper(1)]),
    ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
    (
        {"min_p": 0.1, "repeat_penalty": 1.5, "penalize_prompt": True},
        [RepetitionPenaltyLogitsProcessor(1.5), MinPLogitsWarper(0.1)],
    ),
    (
        {"allowed_token_ids": ALLOWED},
        [SuppressTokensLogitsProcessor(set(range(tiny.VOCAB_SIZE)) - set(ALLOWED))],
    ),
]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module", params=oracle.PLACES)
def server(request, mixture):
    with oracle.serve_at(request.param, mixture, "--dtype", "float32") as server:
        yield server


def check_scores(token, logprob, expected):
    """`expected` is the whole row of log probabilities."""
    order = [int(id) for id in expected.argsort(descending=True) if expected[id] > -np.inf]
    assert [one.id for one in token.top] == order[:5]
    assert token.rank == order.index(token.id) + 1
    ours = [logprob, *(one.logprob for one in token.top)]
    assert ours == pytest.approx(expected[[token.id, *order[:5]]].tolist(), abs=oracle.TOLERANCE)


@pytest.mark.parametrize(("sampling", "processors"), POLICIES)
@torch.no_grad()
def test_the_sampled_distribution(server, mixture, sampling, processors):
    prompt = oracle.random_prompt(6)
    logprobs = {"top": 5, "prompt": True, "sampled": True, "ranks": True, "sampling_masks": True}
    options = {"sampling": {**sampling, "seed": 1}, "stopping": {"ignore_eos": True}}
    reply = server.generate(request(prompt, 4, logprobs=logprobs, **options))
    tokens = prompt + ids(reply)
    logits = oracle.remembering_reference(mixture)(tokens)

    for token, row in zip(reply.prompt_logprobs, logits[: len(prompt) - 1], strict=True):
        check_scores(token, token.logprob, row.log_softmax(-1))
    assert len(reply.tokens) == 4
    for position, token in enumerate(reply.tokens, len(prompt)):
        raw = logits[position - 1]
        row = LogitsProcessorList(processors)(torch.tensor([tokens[:position]]), raw[None])[0]
        check_scores(token, token.sampled_logprob, row.log_softmax(-1))
        assert abs(token.logprob - raw.log_softmax(-1)[token.id]) < oracle.TOLERANCE
        kept = row.isfinite().nonzero().flatten().tolist()
        assert token.sampling_mask == (kept if len(kept) < tiny.VOCAB_SIZE else [])


@torch.no_grad()
def test_the_chosen_experts(server, mixture):
    prompt = oracle.prompt_without_a_close_call(oracle.remembering_reference(mixture), 40)
    reply = server.generate(request(prompt, 5, sampling={"seed": 1}, routed_experts_from=0))
    tokens = (prompt + ids(reply))[:-1]

    model = oracle.load_model(mixture)
    expected = [torch.zeros(len(tokens), 3)]
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[1]))
    model(torch.tensor([tokens]))
    assert reply.routed_experts.experts == 8
    np.testing.assert_array_equal(np.sort(experts_of(reply)), np.sort(np.stack(expected, 1)))
