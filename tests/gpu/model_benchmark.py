"""Whole steps of the engine on synthetic weights in bfloat16, beside their floors."""

import json
import statistics
import tempfile
from pathlib import Path

import torch

from bench.measure import json_of
from gpu.self_check import report_flags
from gpu.shapes import BYTES, CHUNK, CONTEXT, DENSE, EXPERTS, PROMPTS, STREAMS, Shape
from gpu.table import show
from gpu.yardsticks import DEVICE_FLAGS, Limits, measure_limits
from harness.cuda import BUILD, REAL

STEPS = 32 if REAL else 2


def pass_floor(shape: Shape, limits: Limits, streams: int, rows: int, keys: int) -> float:
    """For `rows` new tokens of each stream, if they choose their experts evenly at random."""
    tokens = streams * rows
    experts_read = shape.experts * (1 - (1 - shape.chosen / shape.experts) ** tokens)
    read = shape.attention_weights + experts_read * shape.expert_weights
    used = shape.attention_weights + shape.chosen * shape.expert_weights
    products = limits.floor(BYTES * read, 2 * used * tokens)
    attention = streams * limits.floor(shape.cache_bytes(keys), shape.attention_flops(rows, keys))
    head = shape.hidden * shape.vocabulary
    return shape.layers * (products + attention) + limits.floor(BYTES * head, 2 * head * streams)


def describe(seconds: float, floor: float, tokens: int) -> str:
    return f"{seconds * 1e3:.2f} ms, {tokens / seconds:.0f} tokens/s; floor {floor * 1e3:.2f} ms"


def benchmark(shape: Shape, limits: Limits, experimental: bool = False) -> None:
    sizes = [*((streams, CONTEXT) for streams in STREAMS), *((1, tokens) for tokens in PROMPTS)]
    cases = ",".join(f"{streams}x{tokens}" for streams, tokens in sizes)
    flags = ["--synthetic", "--apart", f"--cases={cases}", f"--steps={STEPS}", f"--chunk={CHUNK}"]
    flags += [*report_flags(), f"--experimental_kernels={experimental}"]
    title = f"{shape.name}, experimental kernels" if experimental else shape.name
    suffix = ", experimental" if experimental else ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config()))
        result = json_of(BUILD / "testbin/engine_speed", *DEVICE_FLAGS, f"--model={folder}", *flags)
    show(title, f"{result['class']}, loaded in {result['load_seconds']:.0f} s")
    for (streams, tokens), case in zip(sizes, result["cases"], strict=True):
        name = f"Decode, {streams} x {tokens} tokens{suffix}"
        if not case["step_seconds"]:
            show(name, "skipped: its cache does not fit on this card")
            continue
        floor = pass_floor(shape, limits, streams, 1, tokens)
        show(name, describe(statistics.median(case["step_seconds"]), floor, streams))
        if tokens in PROMPTS:
            floor = pass_floor(shape, limits, 1, tokens, tokens)
            show(
                f"Prefill, {tokens} tokens{suffix}",
                describe(case["prefill_seconds"], floor, tokens),
            )


def main() -> None:
    limits = measure_limits()
    torch.cuda.empty_cache()  # The engine needs the whole card.
    for shape in (DENSE, EXPERTS):
        benchmark(shape, limits)
    benchmark(DENSE, limits, experimental=True)


if __name__ == "__main__":
    main()
