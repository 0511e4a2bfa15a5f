"""Alternates Tandem, measured through gRPC, with llama.cpp on the same model in 16 or 8 bits.

llama.cpp is measured by its own llama-batched-bench, so it pays for no server and no sampling. Each
case uses the fastest of the given GGUF files and of its flash attention and cache settings.
"""

import argparse
import itertools
import json
import math
import os
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.measure import (
    BUILD,
    DEFAULT_MODEL,
    Server,
    alternate,
    json_of,
    model_folder,
    output_of,
    peak_bytes,
    served,
)


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt: int
    output: int

    def tokens(self) -> int:
        return self.streams * (self.prompt + self.output)

    def is_short(self) -> bool:
        return self.tokens() < 1024


DECODE = Case("Decode, one stream", 1, 16, 128)
PREFILL = Case("Prefill, 512 tokens", 1, 512, 1)
BATCH = Case("Decode, 16 streams", 16, 128, 128)
LONG = Case("Decode at 4,096 tokens of context", 1, 4096, 64)


def run_tandem(server: Server, case: Case) -> tuple[float, float]:
    """Tokens a second in the case's own phase, and output tokens a second over the whole run."""
    result = json.loads(
        output_of(
            *(BUILD / "bin/tandem", "bench", "--server", server.address, "--json"),
            *("--streams", case.streams, "--requests", case.streams),
            *("--prompt-tokens", case.prompt, "--output-tokens", case.output),
        )
    )
    if result["cached_tokens"] > 0:
        raise SystemExit("error: a prompt came from the prefix cache")
    overall = result["output_tokens_per_second"]
    if case is PREFILL:
        return 1000 * case.prompt / result["first_token_ms"]["p99"], overall
    return result["steady_tokens_per_second"], overall


def run_peer(command: list[object], case: Case) -> tuple[float, float]:
    # A short case runs twice, so that the run that counts is as warm as Tandem's server.
    streams = "1,1" if case.is_short() else case.streams
    sizes = ("-npl", streams, "-npp", case.prompt, "-ntg", case.output)
    context = ("-c", case.streams * 256 * math.ceil((case.prompt + case.output) / 256))
    lines = output_of(*command, *sizes, *context, "--output-format", "jsonl").splitlines()
    result = json.loads([line for line in lines if line.startswith("{")][-1])
    overall = case.streams * case.output / result["t"]
    return result["speed_pp" if case is PREFILL else "speed_tg"], overall


def best_peer_command(options: argparse.Namespace, case: Case) -> list[object]:
    base = [
        options.llama_cpp / "llama-batched-bench",
        "-t",
        options.threads,
        "-tb",
        options.threads,
    ]
    caches = [[], ["-kvu"]] if case.streams > 1 else [[]]
    commands: list[list[object]] = [
        [*base, "-m", gguf, "-fa", flash, *cache]
        for gguf, flash, cache in itertools.product(options.gguf, ["on", "off"], caches)
    ]
    trials = 3 if case.is_short() else 1
    return max(commands, key=lambda one: max(run_peer(one, case)[0] for _ in range(trials)))


def cache_bytes_per_token(folder: Path) -> int:
    config = json.loads((folder / "config.json").read_text())
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    kv_heads = config.get("num_key_value_heads", heads)
    return int(2 * 2 * config["num_hidden_layers"] * kv_heads * head_dim)


def report_memory(folder: Path, threads: int, weight_bytes: float, flags: list[str]) -> None:
    token_bytes = cache_bytes_per_token(folder)
    for case in (DECODE, PREFILL, BATCH):
        with served(folder, threads, *flags) as server:
            run_tandem(server, case)
            peak = peak_bytes(server.worker_pid)
        ratio = peak / (weight_bytes + case.tokens() * token_bytes)
        print(f"{case.name}: worker's peak {peak / 1e6:.0f} MB, {ratio:.2f}x weights and cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the bin folder of a native llama.cpp build")
    parser.add_argument(
        "gguf", type=Path, nargs="+", help="the model as f16, bf16 or q8_0 GGUF files"
    )
    parser.add_argument("--int8", action="store_true", help="quantise ours, to match q8_0")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the same model, in 16 bits")
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    folder = model_folder(options.model)
    weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    limits = json_of(BUILD / "testbin/machine_limits", options.threads)
    print(
        f"{options.threads} threads: read {limits['read_bytes'] / 1e9:.1f} GB/s, "
        f"float32 FMA {limits['fma_flops'] / 1e9:.0f} GFLOP/s, "
        f"bfloat16 dot product {limits['dot_flops'] / 1e9:.0f} GFLOP/s"
    )
    flags, shrink = (["--quantize", "int8"], (1 + 4 / 64) / 2) if options.int8 else ([], 1)
    report_memory(folder, options.threads, shrink * weight_bytes, flags)
    # Two operations for each weight of two bytes. Prefill skips the output head.
    config = json.loads((folder / "config.json").read_text())
    tables = 1 if config.get("tie_word_embeddings") else 2
    table_bytes = 2 * config["vocab_size"] * config["hidden_size"]
    layer_bytes = weight_bytes - tables * table_bytes
    flops = max(limits["fma_flops"], limits["dot_flops"])
    step_bytes = shrink * (layer_bytes + table_bytes)
    ceilings = {
        DECODE: limits["read_bytes"] / step_bytes,
        PREFILL: flops / layer_bytes,
        BATCH: min(flops, BATCH.streams * limits["read_bytes"]) / (layer_bytes + table_bytes),
        LONG: limits["read_bytes"] / (step_bytes + LONG.prompt * cache_bytes_per_token(folder)),
    }

    print("\n| Tokens/s | Tandem | llama.cpp | Ratio | Ceiling | llama.cpp's settings |")
    print("|---|---|---|---|---|---|")
    with served(folder, options.threads, *flags) as server:
        run_tandem(server, DECODE)
        for case, ceiling in ceilings.items():
            if options.only not in case.name:
                continue
            command = best_peer_command(options, case)
            phase, overall = alternate(
                partial(run_tandem, server, case), partial(run_peer, command, case), options.pairs
            )
            share = statistics.median(phase.subject) / ceiling
            settings = " ".join(Path(str(word)).name for word in command[6:])
            print(f"| {case.name} | {phase.summary()} | {ceiling:.0f} ({share:.0%}) | {settings} |")
            if case is BATCH:
                print(f"| The same with its prefill | {overall.summary()} | | {settings} |")


if __name__ == "__main__":
    main()
