"""What the card can do at best, and how PyTorch's kernels are timed on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpu.table import show
from harness.cuda import MODULE, REAL

DEVICE = "cuda" if REAL else "cpu"
DEVICE_FLAGS = ["--device=cuda", f"--cuda_module={MODULE}"]


def random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=torch.bfloat16)


def torch_seconds(work: Callable[[int], object], repeats: int) -> float:
    """For each call of `work`, which gets its number. Like ours, they are replayed as a graph."""

    def all_repeats() -> None:
        for number in range(repeats):
            work(number)

    all_repeats()
    run = all_repeats
    if REAL:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            all_repeats()
        run = graph.replay
    for _ in range(2):
        start = time.perf_counter()
        run()
        if REAL:
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


@dataclass
class Limits:
    bytes_a_second: float
    flops: float

    def floor(self, moved_bytes: float, flops: float) -> float:
        """The seconds that no kernel can beat."""
        return max(moved_bytes / self.bytes_a_second, flops / self.flops)


def measure_limits() -> Limits:
    """The rate of reading 2 GiB, and that of cuBLASLt on a product of 8,192 cubed."""
    if REAL:
        torch.backends.cuda.preferred_blas_library("cublaslt")
        card = torch.cuda.get_device_properties(0)
        facts = f"sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors"
        show(card.name, f"{facts}, {card.total_memory >> 20} MiB")
    values = torch.ones(1 << (29 if REAL else 16), device=DEVICE)
    side = 8192 if REAL else 64
    square = random_tensor(side, side)
    limits = Limits(
        values.nbytes / torch_seconds(lambda _: values.sum(), 10),
        2 * side**3 / torch_seconds(lambda _: square @ square, 10),
    )
    show("Floors", f"{limits.bytes_a_second / 1e9:.0f} GB/s, {limits.flops / 1e12:.0f} TFLOP/s")
    return limits
