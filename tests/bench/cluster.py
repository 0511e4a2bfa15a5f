"""How long a failure stalls a stream, how well replicas are chosen, what a router can carry, and
what hashing the weights adds to a start.
"""

import argparse
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any
from unittest import mock

from bench.measure import (
    BUILD,
    DEFAULT_MODEL,
    cpu_seconds,
    model_folder,
    peak_bytes,
    run_bench,
    started,
)

TRIALS = 5
PROMPT_TOKENS = 200
STREAMS = 5000
WORDS = [f"{a}{b}{c}" for a in "bdfklmnprst" for b in "aeiou" for c in "dgnrt"]


def start_router(
    stack: ExitStack, model: Path, workers: list[str], *flags: object, log: IO[str] | None = None
) -> tuple[int, dict[str, str]]:
    flags = ("--model", model, "--http-port", 0, "--workers", ",".join(workers), *flags)
    pid, router = stack.enter_context(started("tandem-router", *flags, log=log))
    while [one["state"] for one in replicas(router)].count("REPLICA_STATE_READY") < len(workers):
        time.sleep(0.05)
    return pid, router


def replicas(router: dict[str, str]) -> list[dict[str, Any]]:
    command = [str(BUILD / "bin/tandem"), "status", "--json", "--server", router["listening"]]
    return list(json.loads(subprocess.run(command, capture_output=True).stdout)["replicas"])


def post(router: dict[str, str], **body: Any) -> Any:
    data = json.dumps({"ignore_eos": True, "seed": 1, **body}).encode()
    return urllib.request.urlopen(f"http://{router['http']}/v1/completions", data)


def token_times(router: dict[str, str], prompt_tokens: int, output_tokens: int) -> Iterator[float]:
    prompt = random.choices(range(1000, 20000), k=prompt_tokens)
    with post(router, prompt=prompt, max_tokens=output_tokens, stream=True, logprobs=0) as reply:
        yield from (time.perf_counter() for line in reply if line.startswith(b"data: {"))


def stall(model: Path, fate: signal.Signals) -> tuple[float, float]:
    """The longest gap in a stream whose worker meets `fate`, and the time of as long a prefill."""
    with ExitStack() as stack:
        flags = ("--model", model, "--threads", 1)
        workers = [stack.enter_context(started("tandem-worker", *flags)) for _ in range(2)]
        _, router = start_router(stack, model, [worker["listening"] for _, worker in workers])
        stream = token_times(router, PROMPT_TOKENS, 60)
        times = [next(stream) for _ in range(10)]
        busy = [replica["running_requests"] for replica in replicas(router)].index(1)
        os.kill(workers[busy][0], fate)
        times += stream
        os.kill(workers[busy][0], signal.SIGKILL)
        gap, done = max((times[i] - times[i - 1], i) for i in range(1, len(times)))
        start = time.perf_counter()
        return gap, list(token_times(router, PROMPT_TOKENS + done, 1))[0] - start


def report_stalls(model: Path) -> None:
    print("| Worker | Stall, s | Replay, s | Beyond the replay, s (worst) |\n|---|---|---|---|")
    for name, fate in [("Killed", signal.SIGKILL), ("Hung", signal.SIGSTOP)]:
        trials = [stall(model, fate) for _ in range(TRIALS)]
        gaps, replays = zip(*trials, strict=True)
        beyond = [gap - replay for gap, replay in trials]
        cells = " | ".join(f"{statistics.median(column):.2f}" for column in (gaps, replays, beyond))
        print(f"| {name} | {cells} ({max(beyond):.2f}) |", flush=True)


def hold_chats(model: Path, count: int, log: Path) -> tuple[int, list[int]]:
    """The cached tokens, and each replica's completion tokens, of 128 chats through two routers."""
    with ExitStack() as stack:
        flags = ("--model", model, "--threads", 1, "--synthetic-weights")
        workers = [stack.enter_context(started("tandem-worker", *flags))[1] for _ in range(count)]
        addresses = [worker["listening"] for worker in workers]
        file = stack.enter_context(log.open("a"))
        routers = [
            start_router(stack, model, addresses, "--log-format", "json", log=file)[1]
            for _ in range(2)
        ]

        def chat(index: int) -> None:
            rng = random.Random(index)
            text = " ".join(random.Random(index % 3).choices(WORDS, k=40))  # A system prompt.
            for _ in range(rng.randint(2, 8)):
                text += "\n" + " ".join(rng.choices(WORDS, k=rng.randint(10, 60)))
                reply = post(rng.choice(routers), prompt=text, max_tokens=rng.randint(8, 40))
                text += json.load(reply)["choices"][0]["text"]

        with ThreadPoolExecutor(24) as pool:
            list(pool.map(chat, range(128)))
    ends = [end for line in log.read_text().splitlines() if "replica" in (end := json.loads(line))]
    load: Counter[str] = Counter()
    for end in ends:
        load[end["replica"]] += end["completion_tokens"]
    return sum(end["cached_tokens"] for end in ends), [load[address] for address in addresses]


def report_balance(source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = shutil.copytree(
            source, Path(scratch, "model"), ignore=shutil.ignore_patterns("*.safetensors")
        )
        config = json.loads((model / "config.json").read_text())
        small = {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 128, "head_dim": 8}
        (model / "config.json").write_text(json.dumps(config | small))
        alone, _ = hold_chats(model, 1, Path(scratch, "one"))
        hits, load = hold_chats(model, 4, Path(scratch, "four"))
    shares = ", ".join(f"{tokens / statistics.mean(load):.2f}" for tokens in load)
    print(f"\nFour replicas: {hits / alone:.1%} of one replica's {alone} cached tokens.")
    print(f"Their completion tokens, as multiples of the mean: {shares}.\n", flush=True)


def carry(model: Path, count: int, step_ms: int) -> str:
    """The router has one core to itself, and the workers and the client share the others."""
    own, *others = cores = sorted(os.sched_getaffinity(0))
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    command = [str(BUILD / "testbin/scripted_workers"), f"--replicas={count}"]
    command += [f"--model={model}", f"--step_ms={step_ms}", f"--vocab_size={vocab_size}"]
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, others)
        workers = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(workers.kill)
        addresses = next(workers.stdout or iter(())).strip().split(",")
        os.sched_setaffinity(0, [own])
        pid, router = start_router(stack, model, addresses, "--max-queue", STREAMS)
        os.sched_setaffinity(0, others)
        before = cpu_seconds(pid)
        result = run_bench(router["listening"], STREAMS, 64, 200)
        per_core = result["output_tokens"] / (cpu_seconds(pid) - before)
        peak = peak_bytes(pid) >> 20
    return f"{result['output_tokens_per_second']:.0f} | {per_core:.0f} | {peak}"


def report_capacity(model: Path) -> None:
    print("| Replicas | Step, ms | Tokens/s | For each second of the router's CPU | MiB |")
    print("|---|---|---|---|---|")
    for count in (1, 64):
        for step_ms in (100, 50, 20):
            print(f"| {count} | {step_ms} | {carry(model, count, step_ms)} |", flush=True)


def start_seconds(model: Path, home: str) -> float:
    """Until a worker listens. It remembers the weights' hashes under `home`."""
    begin = time.perf_counter()
    with (
        mock.patch.dict(os.environ, HF_HOME=home),
        open(os.devnull, "w") as log,
        started("tandem-worker", "--model", model, log=log),
    ):
        return time.perf_counter() - begin


def report_starts(model: Path) -> None:
    pairs = []
    for _ in range(3 * TRIALS):
        with tempfile.TemporaryDirectory() as home:
            pairs.append((start_seconds(model, home), start_seconds(model, home)))
    usual = statistics.median(later for _, later in pairs)
    ratio = statistics.median(first / later for first, later in pairs)
    print(f"\nA worker starts in {usual:.2f} s, and {ratio:.2f} times that if it must hash.")


def main() -> None:
    parts = {
        "stalls": report_stalls,
        "balance": report_balance,
        "capacity": report_capacity,
        "starts": report_starts,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name, report in parts.items():
        if options.only in (None, name):
            report(model_folder(options.model))


if __name__ == "__main__":
    main()
