"""What LoRA adapters cost: 16 streams with one each, a base that has them loaded, and a load.

Each adapter has random float32 factors for every projection of attention and of the MLPs.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from bench.measure import DEFAULT_MODEL, alternate, model_folder, served
from bench.updates import post

STREAMS = 16
PROMPT_TOKENS = 16
TITLES = {
    "each": "16 streams, each with its own adapter",
    "shared": "16 streams with one adapter",
    "base": "16 streams of the base",
    "alone": "One stream with an adapter",
}


def matrix_shapes(model: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            for name in sorted(tensors.keys()):
                shapes[name] = tensors.get_slice(name).get_shape()
    return {name: shape for name, shape in shapes.items() if len(shape) == 2}


def save_adapter(shapes: dict[str, list[int]], rank: int, seed: int, folder: Path) -> int:
    """Returns the number of its values."""
    generator, tensors = np.random.default_rng(seed), {}
    for name, (outputs, inputs) in shapes.items():
        if name.endswith("_proj.weight"):
            stem = "base_model.model." + name.removesuffix(".weight")
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = generator.standard_normal(shape, np.float32) / 100
                tensors[f"{stem}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return sum(values.size for values in tensors.values())


def tokens_per_second(url: str, models: list[str | None], tokens: int) -> list[float]:
    """With a stream for each of `models`, in which None is the base."""

    def complete(model: str | None) -> None:
        prompt = random.choices(range(1000, 20000), k=PROMPT_TOKENS)
        body: dict[str, object] = {"model": model, "prompt": prompt, "max_tokens": tokens}
        post(f"{url}/v1/completions", body | {"ignore_eos": True})

    with ThreadPoolExecutor(len(models)) as pool:
        start = time.perf_counter()
        list(pool.map(complete, models))
        return [len(models) * tokens / (time.perf_counter() - start)]


def seconds_to_load(url: str, folder: Path) -> float:
    start = time.perf_counter()
    post(f"{url}/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/bench/run adapters", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--cases", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--pairs", type=int, default=15)
    options = parser.parse_args()
    model, threads = model_folder(options.model), len(os.sched_getaffinity(0))
    shapes = matrix_shapes(model)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"adapter-{seed}") for seed in range(STREAMS)]
        values = sum(save_adapter(shapes, options.rank, *pair) for pair in enumerate(folders))
        share = values / sum(rows * columns for rows, columns in shapes.values())
        print(f"The {STREAMS} adapters together have {share:.0%} as many values as the base.")
        flags = ("--updates-dir", scratch)
        with (
            served(model, threads, *flags, router_flags=flags) as server,
            served(model, threads) as plain,
        ):
            base: list[str | None] = [None] * STREAMS
            for url in (server.url, plain.url):
                tokens_per_second(url, base, 2)
            loads = [seconds_to_load(server.url, folder) for folder in folders]
            print(f"One loads in {statistics.median(loads):.3f} s, at most {max(loads):.3f} s.\n")

            names: list[str | None] = [folder.name for folder in folders]
            cases = {"each": names, "shared": names[:1] * STREAMS, "base": base, "alone": names[:1]}
            print("| Tokens/s | Adapters loaded | The base alone | Ratio |\n|---|---|---|---|")
            for case in options.cases:
                models = cases[case]
                (rates,) = alternate(
                    partial(tokens_per_second, server.url, models, options.tokens),
                    partial(tokens_per_second, plain.url, base[: len(models)], options.tokens),
                    options.pairs,
                )
                print(f"| {TITLES[case]} | {rates.summary()} |", flush=True)


if __name__ == "__main__":
    main()
