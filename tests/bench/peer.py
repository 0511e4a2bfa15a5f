"""Alternates Tandem, through gRPC, with the fastest of llama.cpp, ik_llama.cpp and OpenVINO GenAI.

Each MODEL is a folder of 16-bit safetensors. Beside it lie the same weights as MODEL-f16.gguf,
MODEL-bf16.gguf, MODEL-q8_0.gguf, MODEL-q4_k_m.gguf and MODEL-q4_0.gguf, or those of them that the
chosen precisions need. Each row's fastest peer and settings are remembered in MODEL-peers, so
the table can be measured in parts; delete that folder to search again. Rows go to the standard
output, and the search's runs to the standard error.
"""

import argparse
import os
import random
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.cases import BATCH, DECODE, LONG, PREFILL, Case, Work
from bench.llama_cpp import LlamaCpp
from bench.measure import BUILD, Server, alternate, json_of, peak_bytes, run_bench, served
from bench.openvino_peer import Driver, OpenVino
from bench.peer_search import Peer, fastest


@dataclass(frozen=True)
class Precision:
    name: str
    file_types: tuple[str, ...]  # The peers take the fastest of these GGUF files.
    same_file: bool = False  # Whether Tandem serves that file too, or else the folder.
    flags: tuple[str, ...] = ()  # For Tandem's worker.

    def files(self, model: Path) -> list[Path]:
        return [model.with_name(f"{model.name}-{kind}.gguf") for kind in self.file_types]

    def source(self, model: Path) -> Path:
        return self.files(model)[0] if self.same_file else model


PRECISIONS = {
    "16": Precision("16 bits", ("bf16", "f16")),
    "8": Precision("8 bits", ("q8_0",), flags=("--quantize", "int8")),
    "q8_0": Precision("Q8_0", ("q8_0",), same_file=True),
    "q4_k_m": Precision("Q4_K_M", ("q4_k_m",), same_file=True),
    "q4_0": Precision("Q4_0", ("q4_0",), same_file=True),
}
CASES = {"decode": DECODE, "prefill": PREFILL, "streams": BATCH, "long": LONG}


def cache_flags(case: Case) -> tuple[object, ...]:
    tokens = case.cache_tokens()
    return ("--context", min(tokens, 8192), "--cache-tokens", tokens)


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


def raise_limits(limits: dict[str, float], threads: int) -> None:
    """Keeps the best of all that were measured, since neighbours only ever lower them."""
    seen = json_of(BUILD / "testbin/machine_limits", threads)
    limits["read_bytes"] = max(limits["read_bytes"], seen["read_bytes"])
    limits["flops"] = max(limits["flops"], seen["fma_flops"], seen["dot_flops"])


class Table:
    """Measures and prints its rows one at a time."""

    def __init__(self, options: argparse.Namespace, driver: Driver) -> None:
        self.options = options
        self.driver = driver
        self.limits = {"read_bytes": 0.0, "flops": 0.0}
        raise_limits(self.limits, options.threads)

    def peers(self, model: Path, gguf: Path) -> list[Peer]:
        scratch = model.with_name(f"{model.name}-peers")
        scratch.mkdir(exist_ok=True)
        common = (gguf, self.options.threads, scratch)
        peers: list[Peer] = [
            LlamaCpp(folder / "llama-batched-bench", *common) for folder in self.options.peer
        ]
        if self.options.openvino:
            peers.append(OpenVino(self.options.openvino, *common, driver=self.driver))
        return peers

    def print_row(self, model: Path, precision: Precision, case: Case) -> None:
        files, source = precision.files(model), precision.source(model)
        work = Work(model, source, precision.flags)
        peer, absent = fastest(self.peers(model, files[0]), files, case)
        with served(source, self.options.threads, *precision.flags, *cache_flags(case)) as server:
            run_tandem(server, case)
            peak = peak_bytes(server.worker_pid)  # Later runs would add cached prompts to it.
            # After this one the whole cache has been touched, as the peers' have before they count.
            run_tandem(server, case)
            (rates,) = alternate(
                partial(run_tandem, server, case), partial(run_peer, peer, case), self.options.pairs
            )
        raise_limits(self.limits, self.options.threads)

        limit, use = work.per_token(case)
        share = statistics.median(rates.subject) * use / self.limits[limit]
        # No limit is measured for products of integers.
        has_limit = limit == "read_bytes" or precision is PRECISIONS["16"]
        memory = peak / (work.weight_bytes + case.tokens() * work.token_bytes)
        cells = [
            case.name,
            rates.summary(),
            f"{share:.0%}" if has_limit else "",
            f"{memory:.2f}",
            "; ".join([peer.label(), *(f"{name} cannot read the file" for name in absent)]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        print(
            f"The worker's peak was {peak / 1e6:.0f} MB. The limits are",
            f"{self.limits['read_bytes'] / 1e9:.1f} GB/s and",
            f"{self.limits['flops'] / 1e9:.0f} GFLOP/s.",
            file=sys.stderr,
        )


def absolute_path(text: str) -> Path:
    """Links stay as they are: a virtual environment's Python is one, and a model may be."""
    return Path(os.path.abspath(text))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=absolute_path, nargs="+", metavar="MODEL")
    parser.add_argument(
        "--peer",
        type=absolute_path,
        action="append",
        default=[],
        help="the bin folder of a native build of llama.cpp or ik_llama.cpp",
    )
    parser.add_argument("--openvino", type=absolute_path, help="a Python that has openvino-genai")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        default=["16", "8", "q4_k_m"],
        help="8 is --quantize int8 against Q8_0; a GGUF type is the same file on both sides",
    )
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=["decode", "prefill", "streams"]
    )
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    if not options.peer and not options.openvino:
        parser.error("name a peer with --peer or --openvino")
    if options.pairs < 1:
        parser.error(f"--pairs is {options.pairs}; it must be at least 1")
    needed = [folder / "llama-batched-bench" for folder in options.peer]
    needed += [options.openvino] if options.openvino else []
    for model in options.models:
        needed.append(model / "config.json")
        needed += [file for name in options.precisions for file in PRECISIONS[name].files(model)]
    if missing := [str(path) for path in needed if not path.is_file()]:
        parser.error(f"these files are missing: {', '.join(missing)}")
    return options


def main() -> None:
    options = parse_options()
    print("| Tokens/s | Tandem | Peer | Ratio | Share of the limit | Memory | The fastest peer |")
    print("|---|---|---|---|---|---|---|")
    with closing(Driver()) as driver:
        table = Table(options, driver)
        for model in options.models:
            for precision in (PRECISIONS[name] for name in options.precisions):
                print(f"| **{model.name}, {precision.name}** | | | | | | |", flush=True)
                for name in options.cases:
                    table.print_row(model, precision, CASES[name])


if __name__ == "__main__":
    main()
