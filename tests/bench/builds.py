"""Alternates this build with another, through gRPC, to show what a change does to the speed."""

import argparse
import os
from functools import partial
from pathlib import Path

from bench.cases import CASES
from bench.measure import DEFAULT_MODEL, alternate, model_folder, served
from bench.peer import run_tandem


def compare(model: Path, ranks: int, options: argparse.Namespace) -> None:
    threads = max(1, options.threads // ranks)
    flags = ["--device", "cpu", *(["--quantize", "int8"] if options.int8 else [])]
    with (
        served(model, threads, *flags, ranks=ranks) as this,
        served(model, threads, *flags, ranks=ranks, build=options.other) as other,
    ):
        for case in [case for case in CASES if options.only in case.name]:
            runs = [partial(run_tandem, server, case) for server in (this, other)]
            for warm_up in runs:
                warm_up()
            (rates,) = alternate(runs[0], runs[1], options.pairs)
            print(f"| {case.name} | {ranks} | {rates.summary()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout's build folder")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--int8", action="store_true", help="round the weights to 8 bits")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="each in turn")
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--pairs", type=int, default=25)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="in all")
    options = parser.parse_args()
    print("| Tokens/s | Ranks | This build | The other | Ratio |")
    print("|---|---|---|---|---|")
    for ranks in options.ranks:
        compare(model_folder(options.model), ranks, options)


if __name__ == "__main__":
    main()
