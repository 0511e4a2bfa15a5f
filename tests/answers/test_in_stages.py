"""Every family gives one worker's bits in pipeline stages, with drafts and cached prefixes."""

import copy
import random

import pytest

from answers.families import CASES, Case, served
from harness.server import bits, request

SHAPES = [{"stages": 2}, {"stages": 3}, {"stages": 2, "ranks": 2}]
# The others differ from one of these only in how their numbers are stored.
FAMILIES = [name for name, case in CASES.items() if not case.flags and "moe-" not in name]
# Among so few likely tokens, drafts from the text so far are often right, and often wrong.
FEW = {"logit_bias": {1: 14, 2: 14}}


def deepened(case):
    """With four layers, so that what layers share or hand down crosses the cuts."""
    config = copy.deepcopy(case.config)
    text = config.get("text_config", config)
    text["num_hidden_layers"] = 4
    if "linear_attn_config" in text:
        text["linear_attn_config"] |= {"full_attn_layers": [2, 4], "kda_layers": [1, 3]}
    if "compress_ratios" in text:
        text["compress_ratios"] = [128, 4, 0, 128]
    if text.get("model_type") == "glm_moe_dsa":
        text["indexer_types"] = ["full", "shared", "shared", "shared"]
    if "num_kv_shared_layers" in text:
        text["layer_types"] = ["full_attention", "sliding_attention", *2 * ["full_attention"]]
    return Case(config)


def answers(server, length, tokens):
    """A prompt in several chunks, and then two at once that share its start."""
    prompt = random.Random(0).choices([1, 2, 1, 2, 200], k=length)
    fields = {"stopping": {"ignore_eos": True}, "logprobs": {"top": 3}, "speculate": True}
    first, *later = [
        request([*prompt, end], tokens, sampling={**FEW, "seed": end}, **fields)
        for end in (1, 2, 3)
    ]
    replies = [server.generate(first), *server.generate_all(later)]
    assert all(reply.usage.cached_tokens > 0 for reply in replies[1:])
    assert sum(reply.usage.drafted_tokens for reply in replies) > 0
    return [(reply.fingerprint, bits(reply)) for reply in replies]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("family", FAMILIES)
def test_stages_change_no_bit(family, device, tmp_path):
    folder = deepened(CASES[family]).save(tmp_path)
    # The emulator is slow. DeepSeek V4 caches prefixes in blocks of 128 tokens.
    length, tokens = (270, 16) if device == "cpu" else (129 if "v4" in family else 24, 4)
    flags = ["--max-batch-tokens", 64, "--cache-tokens", 2048]

    def run(**shape):
        with served(folder, device, *flags, router_flags=["--draft", "ngram"], **shape) as server:
            return answers(server, length, tokens)

    expected = run()
    for shape in SHAPES:
        assert run(**shape) == expected, shape
