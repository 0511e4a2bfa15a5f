"""A few layers of each large model at its released width, on synthetic weights."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench.measure import BUILD, Comparison, json_of, output_of

CONFIGS = Path(__file__).parent / "configs"
SHORT, LONG = 2_000, 20_000


def active_bytes(config: dict[str, Any], folder: Path) -> int:
    """What a step reads: the model with its chosen experts alone, less the embedding."""
    active = json.loads(json.dumps(config))
    text = active.get("text_config", active)
    chosen = text.get("num_experts_per_tok") or text.get("num_experts_per_token")
    text.update({key: chosen for key in ("n_routed_experts", "num_experts") if key in text})
    (folder / "config.json").write_text(json.dumps(active))
    plan = output_of(BUILD / "bin/tandem-worker", "--model", folder, "--plan", "--device", "cpu")
    embedding: int = 2 * text["vocab_size"] * text["hidden_size"]
    return int(plan.split("weights per rank:")[1].split()[0]) - embedding


def report(title: str, config: dict[str, Any], threads: int, steps: int) -> None:
    def bandwidth() -> float:
        return float(json_of(BUILD / "testbin/machine_limits", threads)["read_bytes"])

    with tempfile.TemporaryDirectory() as name:
        read = active_bytes(config, Path(name))
        (Path(name) / "config.json").write_text(json.dumps(config))
        flags = [f"--model={name}", f"--contexts={SHORT},{LONG}", f"--steps={steps}"]
        before = bandwidth()
        result = json_of(BUILD / "testbin/layer_speed", *flags, f"--threads={threads}")
        ceiling = max(before, bandwidth())
    short, long = (
        [[*step["seconds"], sum(step["seconds"])] for step in result["steps"][first::2]]
        for first in range(2)
    )
    share = read / statistics.median(step[-1] for step in short) / ceiling
    print(f"\n{title} as {result['class']}: a step reads {read / 1e9:.2f} GB of weights.")
    print(f"At {SHORT} tokens that is {share:.0%} of the bandwidth, {ceiling / 1e9:.1f} GB/s.\n")
    print(f"| Microseconds | At {LONG} | At {SHORT} | Ratio |\n|---|---|---|---|")
    names = [*(f"Layer {layer}" for layer in range(len(short[0]) - 2)), "Head", "Step"]
    for part, name in enumerate(names):
        times = Comparison(*([1e6 * step[part] for step in run] for run in (long, short)))
        print(f"| {name} | {times.summary()} |", flush=True)


def main() -> None:
    names = sorted(file.stem for file in CONFIGS.glob("*.json"))
    parser = argparse.ArgumentParser(prog="tests/bench/run models", description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, default=45)
    options = parser.parse_args()
    for name in options.names:
        if name not in names:
            parser.error(f"{name} is none of {', '.join(names)}")
        config = json.loads((CONFIGS / f"{name}.json").read_text())
        text = config.get("text_config", config)
        if "quantization_config" in text:
            report(f"{name}, quantised,", config, options.threads, options.steps)
            del text["quantization_config"]
        report(name, config, options.threads, options.steps)


if __name__ == "__main__":
    main()
