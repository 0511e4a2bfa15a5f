"""What ten times the streams, the prompt or the output cost the router and the worker.

The model is one narrow layer with a sliding window. Its own work is small and linear, so any cost
that grows faster is the server's.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from bench.cluster import start_router
from bench.measure import cpu_seconds, peak_bytes, run_bench, started
from harness.tiny import save_model

CONTEXT = 1 << 20


@dataclass(frozen=True)
class Job:
    streams: int = 1
    prompt_tokens: int = 64
    output_tokens: int = 1


JOBS = {
    "streams": Job(streams=400, output_tokens=128),
    "prompt_tokens": Job(prompt_tokens=80_000),
    "output_tokens": Job(output_tokens=4_000),
}


def costs(model: Path, job: Job) -> list[float]:
    """What the job adds to the CPU time of router and worker, then to their peak memory."""
    with ExitStack() as stack:
        flags = ("--model", model, "--threads", 1, "--cache-tokens", CONTEXT)
        worker_pid, worker = stack.enter_context(started("tandem-worker", *flags))
        queue = ("--max-queue", job.streams)
        router_pid, router = start_router(stack, model, [worker["listening"]], *queue)

        def used() -> list[float]:
            pids = (router_pid, worker_pid)
            return [*map(cpu_seconds, pids), *map(peak_bytes, pids)]

        before = used()
        run_bench(router["listening"], job.streams, job.prompt_tokens, job.output_tokens)
        return [now - then for now, then in zip(used(), before, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    print("| Ten times | Router's CPU, ms | Worker's CPU, ms | Router's MiB | Worker's MiB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"num_hidden_layers": 1, "sliding_window": 16, "max_position_embeddings": CONTEXT}
        model = save_model(Path(scratch), "Mistral", **sizes)  # type: ignore[no-untyped-call]
        for name, job in JOBS.items():
            size = getattr(job, name)
            larger = replace(job, **{name: 10 * size})
            pairs = [(costs(model, job), costs(model, larger)) for _ in range(options.pairs)]
            cells = []
            for column, unit in enumerate([1e-3, 1e-3, 2**20, 2**20]):
                small, large = (
                    statistics.median(pair[side][column] for pair in pairs) / unit
                    for side in (0, 1)
                )
                cells.append(f"{small:.0f} to {large:.0f}")
            print(f"| {size:,} {name.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
