"""Alternates Tandem, measured through gRPC, with the faster of llama.cpp and ik_llama.cpp.

Each MODEL is a folder of 16-bit safetensors. Beside it lie the same weights as MODEL-f16.gguf,
MODEL-bf16.gguf and MODEL-q8_0.gguf. The peers keep their long contexts in MODEL-contexts.
"""

import argparse
import os
import random
import statistics
from functools import partial
from pathlib import Path

from bench.cases import BATCH, CASES, DECODE, LONG, PREFILL, Case, Work
from bench.llama_cpp import Peer, fastest
from bench.measure import BUILD, Server, alternate, json_of, peak_bytes, run_bench, served


def run_tandem(server: Server, case: Case) -> tuple[float]:
    """Tokens a second in the case's own phase. Only the long context repeats its prompt."""
    seed = 0 if case is LONG else random.randrange(1, 2**32)
    result = run_bench(server.address, case.streams, case.prompt, case.output, "--seed", seed)
    if case is not LONG and result["cached_tokens"] > 0:
        raise SystemExit("error: a prompt came from the prefix cache")
    if case is PREFILL:
        return (1000 * case.prompt / result["first_token_ms"]["p99"],)
    return (result["steady_tokens_per_second"],)


def run_peer(peer: Peer, case: Case) -> tuple[float]:
    return (peer.rate(case),)


def report_memory(model: Path, threads: int, work: Work, flags: list[str]) -> None:
    for case in (DECODE, PREFILL, BATCH):
        with served(model, threads, *flags) as server:
            run_tandem(server, case)
            peak = peak_bytes(server.worker_pid)
        ratio = peak / (work.weight_bytes + case.tokens() * work.token_bytes)
        print(f"{case.name}: worker's peak {peak / 1e6:.0f} MB, {ratio:.2f}x weights and cache")


def raise_limits(limits: dict[str, float], threads: int) -> None:
    """Keeps the best of all that were measured, since neighbours only ever lower them."""
    for name, value in json_of(BUILD / "testbin/machine_limits", threads).items():
        limits[name] = max(value, limits.get(name, 0))


def compare(model: Path, bits: int, limits: dict[str, float], options: argparse.Namespace) -> None:
    scratch = model.with_name(f"{model.name}-contexts")
    scratch.mkdir(exist_ok=True)
    flags = ["--quantize", "int8"] if bits == 8 else []
    kinds = ["q8_0"] if bits == 8 else ["f16", "bf16"]
    files = [model.with_name(f"{model.name}-{kind}.gguf") for kind in kinds]
    peers = [Peer(one.resolve(), files[0], options.threads, scratch) for one in options.peer]
    work, group = Work(model, bits == 8), f"{model.name}, {bits} bits"
    print(f"\n| **{group}** | | | | | |")
    report_memory(model, options.threads, work, flags)
    with served(model, options.threads, *flags) as server:
        for case in [case for case in CASES if options.only in case.name]:
            peer = fastest(peers, files, case)
            run_tandem(server, case)
            (rates,) = alternate(
                partial(run_tandem, server, case), partial(run_peer, peer, case), options.pairs
            )
            raise_limits(limits, options.threads)
            limit, use = work.per_token(case)
            share = statistics.median(rates.subject) * use / limits[limit]
            print(
                f"| {case.name} | {rates.summary()} | {f'{share:.0%} ' * (bits == 16)}|",
                f"{peer.name} `{peer.settings()}` |",
                flush=True,
            )
    print(*(f"{name} {value / 1e9:.1f} G/s" for name, value in limits.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument(
        "--peer", type=Path, action="append", required=True, help="a native build's bin folder"
    )
    parser.add_argument("--bits", type=int, nargs="+", choices=[8, 16], default=[8, 16])
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    print("| Tokens/s | Tandem | Peer | Ratio | Share of the limit | The faster peer |")
    limits: dict[str, float] = {}
    raise_limits(limits, options.threads)
    for model in options.models:
        for bits in options.bits:
            compare(model.resolve(), bits, limits, options)


if __name__ == "__main__":
    main()
