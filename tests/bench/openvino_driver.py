"""Holds one model in OpenVINO GenAI and times it. It runs in that package's own environment.

Usage: openvino_driver.py GGUF THREADS [f32] [stateful]

Each line of input is a JSON list of the streams, the prompt's tokens and the output's tokens. Each
is answered by a line of JSON with tokens a second: of the prompt if the output is one token, and
otherwise of the steps after the first token.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]

# Room for the largest case. It is allocated at the start, so that no run waits for it to grow.
CACHE_TOKENS = 6144
TOKENS_PER_BLOCK = 32
# Prompts are drawn from ids that every vocabulary has.
TOKEN_IDS = 30000


def greedy(output: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=output, ignore_eos=True, apply_chat_template=False)


def expect_tokens(answers: list[list[int]], output: int) -> None:
    if any(len(answer) != output for answer in answers):
        raise SystemExit(f"error: OpenVINO's answers do not all have {output} tokens")


class ContinuousBatching:
    """Paged attention, as OpenVINO's model server runs it."""

    def __init__(self, gguf: str, properties: dict[str, object]) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.num_kv_blocks = CACHE_TOKENS // TOKENS_PER_BLOCK
        scheduler.max_num_batched_tokens = CACHE_TOKENS  # The first step takes every prompt whole.
        self.pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)

    def token_times(self, prompts: Any, output: int) -> list[float]:
        """Seconds from the start to each step's tokens."""
        start = time.perf_counter()
        handles = [
            self.pipeline.add_request(index, openvino.Tensor(prompt[None]), greedy(output))
            for index, prompt in enumerate(prompts)
        ]
        times = []
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            times.append(time.perf_counter() - start)
        expect_tokens([handle.read_all()[0].generated_ids for handle in handles], output)
        return times


class Stateful:
    """One fixed batch with a contiguous cache, and no scheduler."""

    def __init__(self, gguf: str, properties: dict[str, object]) -> None:
        self.pipeline = genai.LLMPipeline(gguf, "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def token_times(self, prompts: Any, output: int) -> list[float]:
        """Seconds from the start to each step's tokens."""
        mask = openvino.Tensor(np.ones_like(prompts))
        inputs = genai.TokenizedInputs(openvino.Tensor(prompts), mask)
        result = self.pipeline.generate(inputs, greedy(output))
        expect_tokens(result.tokens, output)
        first_ms = result.perf_metrics.get_ttft().mean
        clock_ms = result.perf_metrics.raw_metrics.m_new_token_times
        return [(first_ms + now - clock_ms[0]) / 1000 for now in clock_ms]


def main() -> None:
    gguf, threads, *flags = sys.argv[1:]
    # The library prints to the standard output, which is kept for the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    # The cache would have 8 bits by default, where the other engines' have 16.
    properties: dict[str, object] = {"INFERENCE_NUM_THREADS": int(threads)}
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if has_bf16 and "f32" not in flags:
        properties |= {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "bf16"}
    else:
        properties |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}
    try:
        engine = (Stateful if "stateful" in flags else ContinuousBatching)(gguf, properties)
    except RuntimeError as error:
        if "gguf_utils" not in str(error):
            raise
        print(json.dumps({"unreadable": str(error).strip().splitlines()[-1]}), file=answers)
        return

    random = np.random.default_rng()
    for line in sys.stdin:
        streams, prompt, output = json.loads(line)
        times = engine.token_times(random.integers(TOKEN_IDS, size=(streams, prompt)), output)
        if len(times) != output:
            raise SystemExit(f"error: OpenVINO took {len(times)} steps for {output} tokens")
        if output == 1:
            rate = streams * prompt / times[0]
        else:
            rate = streams * (output - 1) / (times[-1] - times[0])
        print(json.dumps({"rate": rate}), file=answers)


if __name__ == "__main__":
    main()
