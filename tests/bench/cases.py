"""The workloads on which Tandem is compared with its peers, and the work that they take."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt: int
    output: int

    def tokens(self) -> int:
        return self.streams * (self.prompt + self.output)


DECODE = Case("Decode, one stream", 1, 16, 24)
PREFILL = Case("Prefill, 512 tokens", 1, 512, 1)
BATCH = Case("Decode, 16 streams", 16, 16, 20)
LONG = Case("Decode at 4,096 tokens", 1, 4096, 16)
CASES = [DECODE, PREFILL, BATCH, LONG]


class Work:
    """Of a dense model that is stored in 16 bits."""

    def __init__(self, folder: Path, int8: bool) -> None:
        config = json.loads((folder / "config.json").read_text())
        heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 2
        self.bytes_per_weight = 1 + 4 / 64 if int8 else 2
        self.weight_bytes = weights * self.bytes_per_weight
        self.head_weights = config["vocab_size"] * config["hidden_size"]
        tables = 1 if config.get("tie_word_embeddings") else 2
        self.layer_weights = weights - tables * self.head_weights
        self.token_bytes = 4 * layers * config.get("num_key_value_heads", heads) * head_dim
        self.flops_per_key = 4 * layers * heads * head_dim

    def per_token(self, case: Case) -> tuple[str, float]:
        """The limit that a case is held against, as machine_limits names it, and a token's use."""
        if case is PREFILL:
            return "fma_flops", 2 * self.layer_weights + self.flops_per_key * case.prompt / 2
        weights, keys = self.layer_weights + self.head_weights, case.prompt + case.output / 2
        if case is BATCH:
            return "fma_flops", 2 * weights + self.flops_per_key * keys
        return "read_bytes", weights * self.bytes_per_weight + self.token_bytes * keys
