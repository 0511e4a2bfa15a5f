"""The models whose shapes are benchmarked. A rehearsal takes sizes that the emulator can run."""

from dataclasses import dataclass

from harness.cuda import REAL

BYTES = 2  # Of a weight or a cached value.


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    inner: int  # Of the MLP, or of one expert.
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 1
    chosen: int = 1

    def config(self) -> dict[str, object]:
        experts = {
            "num_experts": self.experts,
            "num_experts_per_tok": self.chosen,
            "moe_intermediate_size": self.inner,
        }
        return {
            "model_type": "qwen3_moe" if self.experts > 1 else "qwen3",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 40960,
            "tie_word_embeddings": False,
            **(experts if self.experts > 1 else {}),
        }

    @property
    def qkv_columns(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def attention_weights(self) -> int:
        """In one layer, like all that follow."""
        return self.hidden * (self.qkv_columns + self.heads * self.head_dim)

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.inner

    def cache_bytes(self, keys: int) -> int:
        return BYTES * 2 * self.kv_heads * self.head_dim * keys

    def attention_flops(self, rows: int, keys: int) -> float:
        """For the last `rows` of `keys` positions, each of which sees those up to itself."""
        return 4 * self.heads * self.head_dim * rows * (keys - (rows - 1) / 2)


if REAL:
    DENSE = Shape("Qwen3-8B", 36, 4096, 12288, 32, 8, 128, 151936)
    EXPERTS = Shape("Qwen3-30B-A3B, 4 layers", 4, 2048, 768, 32, 4, 128, 151936, 128, 8)
    STREAMS, CONTEXT, PROMPTS, CHUNK = (1, 16, 64, 256), 1000, (4000, 32000), 4096
else:
    DENSE = Shape("A tiny dense model", 2, 64, 128, 4, 2, 32, 512)
    EXPERTS = Shape("A tiny model with experts", 1, 64, 32, 4, 2, 32, 512, 8, 2)
    STREAMS, CONTEXT, PROMPTS, CHUNK = (1, 3, 4, 5), 8, (40, 70), 48
