"""Each kernel's time on Qwen3-8B's shapes, beside its floor and beside PyTorch's kernel."""

import math
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from gpu.self_check import report_flags
from gpu.shapes import BYTES, CHUNK, CONTEXT, DENSE, EXPERTS, PROMPTS, STREAMS
from gpu.table import show
from gpu.yardsticks import DEVICE_FLAGS, Limits, measure_limits, random_tensor, torch_seconds
from harness.cuda import BUILD, REAL

COLD_BYTES = 256 << 20 if REAL else 1  # Copies that add up to this stay out of any L2 cache.
CASE_SECONDS = 0.01 if REAL else 0  # At the floor's speed.
MOST_REPEATS = 100
FLOAT = 4

# Given the number of copies, makes PyTorch's inputs and returns its kernel for each copy.
Peer = Callable[[int], Callable[[int], object]]


@dataclass
class Case:
    name: str
    operation: str  # With `sizes`, as kernel_speed takes them.
    sizes: tuple[int, ...]
    moved_bytes: float
    flops: float = 0
    peer_name: str = ""
    peer: Peer | None = None

    @property
    def copies(self) -> int:
        return min(math.ceil(COLD_BYTES / self.moved_bytes), MOST_REPEATS)

    def repeats(self, limits: Limits) -> int:
        wanted = math.ceil(CASE_SECONDS / limits.floor(self.moved_bytes, self.flops))
        return min(max(wanted, self.copies), MOST_REPEATS)


def product(name: str, rows: int, outputs: int, columns: int, gated: bool = False) -> Case:
    def peer(copies: int) -> Callable[[int], object]:
        x, weights = random_tensor(rows, columns), random_tensor(copies, outputs, columns)
        return lambda number: torch.nn.functional.linear(x, weights[number % copies])

    sizes = (rows, outputs, columns, int(gated))
    moved, flops = BYTES * outputs * columns, 2 * rows * outputs * columns
    return Case(f"{name}, {rows} rows", "product", sizes, moved, flops, "cuBLASLt", peer)


def attention(streams: int, rows: int, keys: int) -> Case:
    def peer(copies: int) -> Callable[[int], object]:
        queries = random_tensor(streams, DENSE.heads, rows, DENSE.head_dim)
        caches = random_tensor(copies, 2, streams, DENSE.kv_heads, keys, DENSE.head_dim)
        return lambda number: torch.nn.functional.scaled_dot_product_attention(
            queries, *caches[number % copies], is_causal=rows > 1, enable_gqa=True
        )

    name = f"Prefill attention, {keys} tokens"
    if rows == 1:
        name = f"Decode attention, {streams} x {keys} keys"
    sizes = (streams, rows, keys, DENSE.heads, DENSE.kv_heads, DENSE.head_dim)
    moved, flops = streams * DENSE.cache_bytes(keys), streams * DENSE.attention_flops(rows, keys)
    return Case(name, "attention", sizes, moved, flops, "PyTorch", peer)


def experts(rows: int) -> Case:
    choices = rows * EXPERTS.chosen
    sizes = (rows, EXPERTS.experts, EXPERTS.chosen, EXPERTS.hidden, EXPERTS.inner)
    moved = BYTES * min(choices, EXPERTS.experts) * EXPERTS.expert_weights
    flops = 2 * choices * EXPERTS.expert_weights
    return Case(f"Experts, {rows} rows", "experts", sizes, moved, flops)


def cases() -> Iterator[Case]:
    hidden, heads = DENSE.hidden, (DENSE.heads, DENSE.kv_heads, DENSE.head_dim)
    for rows in (*STREAMS, CHUNK):
        yield product("QKV", rows, DENSE.qkv_columns, hidden)
        yield product("Output", rows, hidden, DENSE.heads * DENSE.head_dim)
        yield product("Gate and up", rows, 2 * DENSE.inner, hidden, gated=True)
        yield product("Down", rows, hidden, DENSE.inner)
    for rows in (65, 128):  # On both sides of a tile's edge.
        yield product("Down", rows, hidden, DENSE.inner)
    yield from (attention(streams, 1, CONTEXT) for streams in STREAMS)
    yield attention(1, 1, PROMPTS[-1])
    yield from (attention(1, tokens, tokens) for tokens in PROMPTS)
    for rows in (1, CHUNK):
        moved = FLOAT * rows * DENSE.qkv_columns
        yield Case(f"Rotate and store, {rows} rows", "store", (1, rows, rows, *heads), moved)
        yield Case(f"Add and norm, {rows} rows", "norm", (rows, hidden), 4 * FLOAT * rows * hidden)
    for rows in (1, STREAMS[-1]):
        yield product("Head", rows, DENSE.vocabulary, hidden)
        moved = FLOAT * rows * DENSE.vocabulary
        yield Case(f"Sampling, {rows} rows", "logits", (rows, DENSE.vocabulary), moved)
    yield from (experts(rows) for rows in (*STREAMS, CHUNK))


def our_seconds(all_cases: list[Case], limits: Limits) -> list[float]:
    """As many as it has measured, if it fails."""
    arguments = [
        ",".join(map(str, (case.operation, case.repeats(limits), case.copies, *case.sizes)))
        for case in all_cases
    ]
    command = [str(BUILD / "testbin/kernel_speed"), *DEVICE_FLAGS, *report_flags(), *arguments]
    return list(map(float, subprocess.run(command, stdout=subprocess.PIPE).stdout.split()))


def describe(case: Case, seconds: float, limits: Limits) -> str:
    floor = limits.floor(case.moved_bytes, case.flops)
    text = f"{seconds * 1e6:.1f} us; floor {floor * 1e6:.1f}"
    if case.peer is None:
        return text
    try:
        theirs = torch_seconds(case.peer(case.copies), case.repeats(limits))
    except torch.OutOfMemoryError:
        return f"{text}; {case.peer_name} ran out of memory"
    return f"{text}; {case.peer_name} {theirs * 1e6:.1f}"


def main() -> None:
    limits = measure_limits()
    all_cases = list(cases())
    ours = our_seconds(all_cases, limits)
    for case, seconds in zip(all_cases, ours, strict=False):
        show(case.name, describe(case, seconds, limits))
    if len(ours) < len(all_cases):
        raise SystemExit(f"kernel_speed failed at: {all_cases[len(ours)].name}")


if __name__ == "__main__":
    main()
