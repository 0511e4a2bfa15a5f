"""Requests whose bits must not change, and others to run beside them."""

import random

from harness.server import request

POLICIES = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.9},
    "filters": {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalties": {
        "repeat_penalty": 1.3,
        "penalize_prompt": True,
        "frequency_penalty": 0.2,
        "presence_penalty": 0.3,
        "repeat_last_n": 9,
    },
    "bias": {"temperature": 0.7, "logit_bias": {44: 4.0, 46: -100.0}},
    "mirostat": {"mirostat": {"tau": 3, "eta": 0.3}, "frequency_penalty": 0.1},
    "grammar": {"repeat_penalty": 1.1},
    "grammar-mirostat": {"mirostat": {"tau": 2}},
}
# It never completes, and what it allows depends on the place in it.
ENDLESS = {"regex": r"([a-z]{2,5}=[0-9]{1,3},)+\x01{900}"}
OUTPUT_TOKENS = 24


def probes(prompt_tokens):
    """A request for each policy, with overlapping prompts. The first also scores its prompt."""
    text = random.Random(0).choices(range(256), k=prompt_tokens + 5 * len(POLICIES))
    return [
        request(
            text[: prompt_tokens + 5 * index],
            OUTPUT_TOKENS,
            stopping={"ignore_eos": True},
            sampling={**policy, "seed": index},
            constraint=ENDLESS if name.startswith("grammar") else None,
            logprobs={"top": 3, "prompt": index == 0},
        )
        for index, (name, policy) in enumerate(POLICIES.items())
    ]


def crowd(count, output_tokens=40):
    rng = random.Random(1)
    prompts = [rng.choices(range(256), k=rng.randint(1, 70)) for _ in range(count)]
    return [request(p, output_tokens, stopping={"ignore_eos": True}) for p in prompts]
