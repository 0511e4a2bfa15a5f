"""Two pipeline stages, and two tensor-parallel ranks, against one worker, across a slow link.

Every worker process has one core. The leader, the router and the client are in one network
namespace and the follower is in another, so it takes root and two cores.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from bench.cases import Case
from bench.cluster import start_router
from bench.delay_line import ADDRESSES, DelayLine
from bench.measure import alternate, launched, model_folder, read_addresses, run_bench
from harness.network import Namespaces

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STREAM_PROMPT_TOKENS = 16
SPLITS = {"stages": "--pipeline-parallel", "ranks": "--tensor-parallel"}


@contextmanager
def pinned(core: int) -> Iterator[None]:
    """Processes that start in the block stay on `core`."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def start_replica(
    stack: ExitStack, link: DelayLine, model: Path, split: str | None, common: list[object]
) -> str:
    """Gives the address of a router for one worker, or for one at each end of the link."""
    flags: list[object] = ["--model", model, "--device", "cpu", "--threads", 1, *common]
    if not any(model.glob("*.safetensors")):
        flags.append("--synthetic-weights")
    cores = sorted(os.sched_getaffinity(0))
    own: list[object] = []
    if split:
        flags += [SPLITS[split], 2]
        own = ["--rank", 0, "--leader", f"{ADDRESSES[0]}:0"]
    with pinned(cores[0]):
        leader = stack.enter_context(launched("tandem-worker", *flags, *own))
    if split:
        own = ["--rank", 1, "--leader", read_addresses(leader, "leading")["leading"]]
        with pinned(cores[-1]), link.hosts[1].entered():
            stack.enter_context(launched("tandem-worker", *flags, *own))
    _, router = start_router(stack, model, [read_addresses(leader)["listening"]])
    return router["listening"]


def with_even_heads(model: Path, scratch: Path) -> Path:
    """The model if two ranks can share its heads, or else a config with one more key head."""
    config = json.loads((model / "config.json").read_text())
    heads = config["num_attention_heads"]
    key_heads = config.get("num_key_value_heads", heads)
    if heads % 2 == 0 and (key_heads % 2 == 0 or key_heads == 1):
        return model
    more_heads = heads + heads // key_heads
    print(
        f"Two ranks cannot share {heads} heads and {key_heads} key heads, so both sides of their "
        f"rows have {more_heads} and {key_heads + 1}, and synthetic weights."
    )
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    config |= {"num_attention_heads": more_heads, "num_key_value_heads": key_heads + 1}
    twin = shutil.copytree(model, scratch / "twin", ignore=shutil.ignore_patterns("*.safetensors*"))
    (twin / "config.json").write_text(json.dumps(config))
    return twin


class Runs:
    """Runs one case on one replica, and counts what the link costs meanwhile."""

    def __init__(self, link: DelayLine, router: str, case: Case) -> None:
        self.link, self.router, self.case = link, router, case
        self.seconds = self.link_seconds = 0.0

    def __call__(self) -> tuple[float]:
        """Tokens for each second of the whole run: the output's, or a lone prompt's."""
        case = self.case
        start, link_start = time.perf_counter(), self.link.cpu_seconds()
        report = run_bench(self.router, case.streams, case.prompt, case.output)
        self.seconds += time.perf_counter() - start
        self.link_seconds += self.link.cpu_seconds() - link_start
        counted = "prompt" if case.output == 1 else "output"
        return (report[f"{counted}_tokens_per_second"],)


def compare(
    link: DelayLine, model: Path, split: str, cases: list[Case], options: argparse.Namespace
) -> None:
    flags: list[object] = ["--cache-tokens", max(case.cache_tokens() for case in cases)]
    if options.quantize:
        flags += ["--quantize", options.quantize]
    with ExitStack() as stack:
        routers = [start_replica(stack, link, model, one, flags) for one in (split, None)]
        for case in cases:
            for router in routers:
                run_bench(router, case.streams, STREAM_PROMPT_TOKENS, 2)  # Warms it up.
            two, one = (Runs(link, router, case) for router in routers)
            (rates,) = alternate(two, one, options.pairs)
            cost = two.link_seconds / two.seconds
            print(f"| {case.name} | Two {split} | {rates.summary()} | {cost:.1%} |", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/bench/run stages", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--only", choices=SPLITS)
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--delay-ms", type=float, default=1, help="each way")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=128, help="of each stream")
    parser.add_argument("--prompt-tokens", type=int, default=4000, help="of the long prompt")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("error: this benchmark needs two cores")
    cases = [
        Case(
            f"{options.streams} streams",
            options.streams,
            STREAM_PROMPT_TOKENS,
            options.output_tokens,
        ),
        Case(f"A prompt of {options.prompt_tokens:,} tokens", 1, options.prompt_tokens, 1),
    ]
    splits = [split for split in SPLITS if options.only in (None, split)]
    models = dict.fromkeys(splits, model_folder(options.model))
    with ExitStack() as stack:
        try:
            network = stack.enter_context(Namespaces())
        except pytest.skip.Exception as reason:
            raise SystemExit(f"error: {reason}") from None
        hosts = network.add_host(), network.add_host()
        link = stack.enter_context(DelayLine(hosts, options.delay_ms / 1000))
        stack.enter_context(hosts[0].entered())
        print(
            f"A thread of this program, not netem, holds each packet for {options.delay_ms:g} ms "
            f"each way. A round trip takes {1000 * link.round_trip():.2f} ms."
        )
        if "ranks" in models:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            models["ranks"] = with_even_heads(models["ranks"], scratch)
        print("\n| Case | Replica | Tokens/s | One worker | Ratio | The link's use of a core |")
        print("|---|---|---|---|---|---|", flush=True)
        for split, model in models.items():
            compare(link, model, split, cases, options)


if __name__ == "__main__":
    main()
