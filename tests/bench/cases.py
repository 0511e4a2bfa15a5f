"""The workloads on which Tandem is compared with its peers, and the work that they take."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.measure import BUILD, output_of


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt: int
    output: int

    def tokens(self) -> int:
        return self.streams * (self.prompt + self.output)

    def cache_tokens(self) -> int:
        """Room for two runs. By default, old prompts would stay until they took half of memory."""
        return 2 * self.tokens()


DECODE = Case("Decode, one stream", 1, 16, 128)
PREFILL = Case("Prefill, 512 tokens", 1, 512, 1)
BATCH = Case("Decode, 16 streams", 16, 128, 128)
LONG = Case("Decode at 4,096 tokens", 1, 4096, 16)
CASES = [DECODE, PREFILL, BATCH, LONG]


class Work:
    """Of the dense model in `folder`, when a worker loads it from `source` with `flags`."""

    def __init__(self, folder: Path, source: Path, flags: Sequence[str]) -> None:
        config = json.loads((folder / "config.json").read_text())
        heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        text = output_of(BUILD / "bin/tandem-worker", "--plan", "--model", source, *flags)
        plan = {name: int(value) for name, value in re.findall(r"(.+): +(\d+)", text)}
        weights = plan["parameters"]
        self.weight_bytes = plan["weights per rank"]
        if source.is_file():
            # Bytes that Tandem adds to a file's as it loads them are its own cost.
            self.weight_bytes = min(self.weight_bytes, source.stat().st_size)
        self.bytes_per_weight = self.weight_bytes / weights
        self.head_weights = config["vocab_size"] * config["hidden_size"]
        tables = 1 if config.get("tie_word_embeddings") else 2
        self.layer_weights = weights - tables * self.head_weights
        self.mlp_weights = 3 * config["hidden_size"] * config["intermediate_size"]  # Of one layer.
        self.token_bytes = 4 * layers * config.get("num_key_value_heads", heads) * head_dim
        self.flops_per_key = 4 * layers * heads * head_dim

    def per_token(self, case: Case) -> tuple[str, float]:
        """The limit that a case is held against, and a token's use of it."""
        if case is PREFILL:
            used = self.layer_weights - self.mlp_weights  # A prompt's rows skip the last MLP.
            return "flops", 2 * used + self.flops_per_key * case.prompt / 2
        weights, keys = self.layer_weights + self.head_weights, case.prompt + case.output / 2
        if case is BATCH:
            return "flops", 2 * weights + self.flops_per_key * keys
        return "read_bytes", weights * self.bytes_per_weight + self.token_bytes * keys
