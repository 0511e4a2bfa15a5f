"""Qwen3-8B's shape in bfloat16, against the memory's bandwidth, cuBLASLt and transformers."""

import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial

import torch
import transformers

from bench.measure import json_of
from gpu.steps import FIGURE
from harness.cuda import BUILD, MODULE, REAL

DEVICE = "cuda" if REAL else "cpu"
DEVICE_FLAGS = ["--device=cuda", f"--cuda_module={MODULE}"]
# A rehearsal takes the same path on sizes that the emulator can run.
HIDDEN, MLP, LAYERS, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = (
    (4096, 12288, 36, 32, 8, 128, 151936) if REAL else (64, 128, 2, 4, 2, 32, 512)
)
PROMPT, CONTEXT, STREAMS, STEPS, REPEATS = (2048, 128, 64, 64, 50) if REAL else (48, 8, 3, 4, 2)
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
PRODUCTS = {
    "QKV": ((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN),
    "output": (HIDDEN, HEADS * HEAD_DIM),
    "gate and up": (2 * MLP, HIDDEN),
    "down": (HIDDEN, MLP),
}


def show(name: str, value: str) -> None:
    print(f"{FIGURE}{name} | {value}", flush=True)


def seconds_for(work: Callable[[], object], repeats: int) -> float:
    """For each call, after as many to warm up."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if REAL:
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def bandwidth() -> float:
    """Bytes a second: the card's nominal rate, which published figures count against."""
    values = torch.ones(1 << (30 if REAL else 20), device=DEVICE)
    read: float = values.nbytes / seconds_for(values.sum, REPEATS)
    if not REAL:
        return read
    card = torch.cuda.get_device_properties(0)
    kilohertz, bits = getattr(card, "memory_clock_rate", 0), getattr(card, "memory_bus_width", 0)
    nominal: float = 2e3 * kilohertz * bits / 8
    show(card.name, f"{nominal / 1e9:.0f} GB/s nominal (0 if unknown), {read / 1e9:.0f} GB/s read")
    return max(nominal, read)


def engine() -> None:
    ceiling = bandwidth()
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model("qwen3", **CONFIG).save_pretrained(folder)
        cases = f"--cases=1x{CONTEXT},{STREAMS}x{CONTEXT},1x{PROMPT}"
        flags = [f"--model={folder}", "--synthetic", cases, f"--steps={STEPS}", f"--chunk={PROMPT}"]
        result = json_of(BUILD / "testbin/engine_speed", *DEVICE_FLAGS, *flags)
    one, many, long = (statistics.median(case["step_seconds"]) for case in result["cases"])
    # A step reads one row of the embedding.
    share = (result["weight_bytes"] - 2 * VOCABULARY * HIDDEN) / one / ceiling
    show("Class, and seconds to load", f"{result['class']}, {result['load_seconds']:.0f}")
    show("Decode, one stream", f"{1 / one:.1f} tokens/s, {share:.1%} of bandwidth (target 80%)")
    show(f"Decode at {PROMPT} tokens", f"{1 / long:.1f} tokens/s")
    show(f"Decode, {STREAMS} streams", f"{STREAMS / many:.0f} tokens/s")
    prefill = result["cases"][2]["prefill_seconds"]
    show(f"Prefill of {PROMPT} tokens", f"{PROMPT / prefill:.0f} tokens/s")
    with torch.inference_mode():
        their_prefill, their_step = transformers_seconds()
    show(
        "Decode against transformers", f"{their_step / one:.2f}x its {1 / their_step:.1f} tokens/s"
    )
    show("Prefill against transformers", f"{their_prefill / prefill:.2f}x")


def transformers_seconds() -> tuple[float, float]:
    """For a prompt, and for a decode step, run eagerly as `generate` does by default."""
    config = transformers.AutoConfig.for_model("qwen3", **CONFIG)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(VOCABULARY, (1, PROMPT), device=DEVICE)
    prefill = seconds_for(lambda: model(tokens, logits_to_keep=1), 2)
    cache = model(tokens[:, :CONTEXT]).past_key_values
    step = seconds_for(
        lambda: model(tokens[:, :1], past_key_values=cache).logits.argmax().item(), STEPS // 2
    )
    return prefill, step


def products() -> None:
    if REAL:
        torch.backends.cuda.preferred_blas_library("cublaslt")
    totals = [0.0, 0.0]
    for name, (outputs, columns) in PRODUCTS.items():
        sizes = [f"--rows={PROMPT}", f"--outputs={outputs}", f"--columns={columns}"]
        program = BUILD / "testbin/product_speed"
        ours = json_of(program, *DEVICE_FLAGS, *sizes, f"--repeats={REPEATS}")["seconds"]
        x, w = (torch.randn(n, columns, device=DEVICE).bfloat16() for n in (PROMPT, outputs))
        theirs = seconds_for(partial(torch.nn.functional.linear, x, w), REPEATS)
        rate = 2 * PROMPT * outputs * columns / ours / 1e12
        show(f"Product, {name}", f"{rate:.0f} TFLOP/s, {theirs / ours:.0%} of cuBLASLt")
        totals = [totals[0] + ours, totals[1] + theirs]
    show("A layer's products", f"{totals[1] / totals[0]:.0%} of cuBLASLt (target 65%)")


def main() -> int:
    failed = False
    for part in (products, engine):
        try:
            part()
        except (Exception, SystemExit):
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
