"""Sampling against an independent NumPy implementation of docs/sampling.md."""

import subprocess
import zlib

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import tiny
from harness.server import ids, request, serve

PROMPT = list(b"Once upon")
HISTORY = list(b"aabca")
DRAWS = 3000
POLICIES = {
    "temperature": {"temperature": 1.3},
    "top_k": {"top_k": 12},
    "top_p": {"top_p": 0.7, "temperature": 0.8},
    "min_p": {"min_p": 0.1},
    "penalties": {
        "repeat_penalty": 1.5,
        "frequency_penalty": -0.8,
        "presence_penalty": -1.0,
        "repeat_last_n": 4,
        "penalize_prompt": True,
    },
    "bias": {"logit_bias": {7: 5.0, 8: 4.0}},
    "mirostat": {"mirostat": {"tau": 3.5}},
    "grammar": {},
}


def softmax(z):
    weights = np.exp(z - z.max())
    return weights / weights.sum()


def gumbel(seed, index, tokens, prompt):
    crc = zlib.crc32(np.array(prompt, "<u4").tobytes())
    tokens = tokens.astype(np.uint64)
    a, b, c, d = tokens >> 1, *(np.full_like(tokens, word) for word in (index, 0, crc))
    low, high, word = seed & 0xFFFFFFFF, seed >> 32, 0xFFFFFFFF
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (right >> 32) ^ b ^ low, right & word, (left >> 32) ^ d ^ high, left & word
        low, high = (low + 0x9E3779B9) & word, (high + 0xBB67AE85) & word
    bits = np.where(tokens % 2 == 0, b << 32 | a, d << 32 | c) >> 12
    return -np.log(-np.log1p(-(bits + 0.5) / 2**52))


def distribution(logits, policy, history):
    x = logits.astype(np.float64)
    for token, bias in policy.get("logit_bias", {}).items():
        x[token] += bias
    if "repeat_penalty" in policy:
        counts = np.bincount(history[-policy["repeat_last_n"] :], minlength=len(x))
        seen = (counts > 0) | np.isin(np.arange(len(x)), PROMPT)
        x[seen] *= policy["repeat_penalty"] ** -np.sign(x[seen])
        x -= counts * policy["frequency_penalty"] + (counts > 0) * policy["presence_penalty"]
    p = softmax(x / policy.get("temperature", 1))
    if "mirostat" in policy:
        p[-np.log2(p) > 2 * policy["mirostat"]["tau"]] = 0
    if "top_k" in policy:
        p[p < np.sort(p)[-policy["top_k"]]] = 0
    if "top_p" in policy:
        p[np.array([p[p > one].sum() for one in p]) > policy["top_p"]] = 0
    p[p < policy.get("min_p", 0) * p.max()] = 0
    return p / p.sum()


def chi_squared_z(counts, p):
    """The statistic as a standard normal (Wilson and Hilferty), with rare tokens pooled."""
    expected = p * counts.sum()
    rare = (expected < 5) & (p > 0)
    cells = [(counts[token], expected[token]) for token in np.flatnonzero(expected >= 5)]
    cells += [(counts[rare].sum(), expected[rare].sum())] if rare.any() else []
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    freedom = len(cells) - 1
    return ((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / (2 / (9 * freedom)) ** 0.5


@pytest.fixture(scope="module")
def model_and_server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("tiny"))
    with serve(folder, "--dtype", "float32") as server:
        yield AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), server


@pytest.mark.parametrize("name", POLICIES)
def test_draws_through_worker_and_router_follow_the_policy(model_and_server, name, record_property):
    model, server = model_and_server
    history = HISTORY if name == "penalties" else []
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + history])).logits[0, -1].numpy()
    fields = {"resume_tokens": history, "logprobs": {}}
    if name == "grammar":
        fields["constraint"] = {"regex": "[a-z]"}
        logits[: ord("a")] = logits[ord("z") + 1 :] = -np.inf
    p = distribution(logits, POLICIES[name], history)

    def draw(seed):
        return request(
            PROMPT, len(history) + 1, sampling={**POLICIES[name], "seed": seed}, **fields
        )

    replies = []
    for first in range(0, DRAWS, 200):
        replies += server.generate_all([draw(seed) for seed in range(first, first + 200)])
    tokens = np.array([ids(reply)[0] for reply in replies])
    reported = [reply.tokens[0].sampled_logprob for reply in replies]
    np.testing.assert_allclose(np.exp(reported), p[tokens], rtol=1e-3)
    counts = np.bincount(tokens, minlength=len(p))
    record_property("chi_squared_z", float(chi_squared_z(counts, p)))
    assert chi_squared_z(counts, p) < 3.1  # p = 0.001
    # The same draws refute a distribution that is only a little sharper.
    assert chi_squared_z(counts, p**1.5 / (p**1.5).sum()) > 3.1


@pytest.mark.parametrize(
    ("tau", "eta", "temperature"), [(5, 0.1, 1), (3, 0.25, 0.8), (1.5, 0.5, 1.2), (4, 0.05, 1.5)]
)
def test_mirostat_on_500_rows_of_real_logits(
    build, real_model, tau, eta, temperature, record_property
):
    prompt, seed, vocabulary = [6403, 1980, 253, 655], 2**40 + 7, 49152
    command = [build / "testbin/mirostat_driver", real_model, 500, tau, eta, temperature, seed]
    mu, at_the_cutoff, largest_drift = 2.0 * tau, 0, 0
    with subprocess.Popen([*map(str, command + prompt)], stdout=subprocess.PIPE) as driver:
        for index in range(500):
            logits = np.frombuffer(driver.stdout.read(4 * vocabulary), np.float32)
            their_kept = np.frombuffer(driver.stdout.read(vocabulary), np.bool_)
            their_token, their_mu = np.frombuffer(driver.stdout.read(16))

            z = ((logits - logits.max()) / np.float32(temperature)).astype(np.float64)
            surprise = (np.log(np.exp(z).sum()) - z) / np.log(2)
            kept = surprise <= mu
            kept[z.argmax()] = True
            # Tandem's lse is a float32, so a token within its rounding may fall on either side.
            assert np.abs(surprise[kept != their_kept] - mu).max(initial=0) < 1e-5
            at_the_cutoff += (kept != their_kept).sum()
            tokens = np.flatnonzero(their_kept)
            token = tokens[(z[tokens] + gumbel(seed, index, tokens, prompt)).argmax()]
            mu -= np.float32(eta).item() * (
                (np.log(np.exp(z[tokens]).sum()) - z[token]) / np.log(2) - tau
            )
            assert token == their_token
            largest_drift = max(largest_drift, abs(mu - their_mu))
    record_property("tokens_at_the_cutoff", int(at_the_cutoff))
    record_property("largest_mu_difference", float(largest_drift))
    assert driver.returncode == 0
    assert largest_drift < 1e-5
