"""--kv-cache-dtype fp8, against transformers with a cache that rounds alike."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import DynamicCache

from answers.families import CASES
from harness import oracle, tiny
from harness.protos import ROOT
from harness.refusals import refusal
from harness.server import request, serve

FP8 = ["--kv-cache-dtype", "fp8"]


def rounded(heads):
    scale = (heads.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (heads / scale).to(torch.float8_e4m3fn).float() * scale


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **named):
        return super().update(rounded(keys), rounded(values), *rest, **named)


def scores(server, prompt):
    reply = server.generate(request(prompt, 0, logprobs={"prompt": True}))
    return np.array([token.logprob for token in reply.prompt_logprobs])


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_it_follows_transformers_with_a_rounded_cache(where, tmp_path):
    folder = tiny.save_model(tmp_path, "Qwen3", head_dim=32, num_hidden_layers=1)
    model, prompt = oracle.load_model(folder), oracle.random_prompt(120)
    with oracle.serve_at(where, folder, *FP8) as server:
        ours = scores(server, prompt)
        assert "-bf16-cache_fp8-" in server.model().fingerprints[0]

    def error_against(cache):
        def reference(tokens):
            return model(torch.tensor([tokens]), past_key_values=cache).logits[0]

        theirs = oracle.reference_logprobs(reference, prompt)[range(len(ours)), prompt[1:]]
        return np.abs(ours - theirs).mean()

    # What is left is bfloat16's error, which also tips some values to the next code.
    assert error_against(RoundingCache()) < 0.6 * error_against(DynamicCache())


@pytest.mark.parametrize("where", oracle.PLACES)
@pytest.mark.parametrize("case", ["qwen3", "glm"])
def test_one_request_one_answer(case, where, tmp_path):
    oracle.check_equal_bits(CASES[case].save(tmp_path), where, "--synthetic-weights", *FP8)


def test_it_is_refused_where_it_cannot_apply(tmp_path):
    folder = CASES["deepseek-v4"].save(tmp_path)
    error = refusal(folder, "--device", "cpu", "--synthetic-weights", *FP8)
    assert "--kv-cache-dtype fp8 is not supported for DeepSeek V4" in error


@pytest.mark.slow
def test_perplexity_on_trained_weights(record_property):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", ignore_patterns="onnx/*")
    text = (ROOT / "LICENSE").read_text() + (ROOT / "tests/oracle/passage.txt").read_text()
    perplexities = []
    for flags in [[], FP8]:
        with serve(folder, *flags) as server:
            perplexities.append(float(np.exp(-scores(server, text).mean())))
    record_property("perplexities", perplexities)
    print(perplexities)
    assert perplexities[1] < 1.02 * perplexities[0]
