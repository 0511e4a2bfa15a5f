"""How long a small request takes beside heavy ones of another API key, against alone.

The heavy ones are sent again and again from a process of their own. The aim is at most ten times.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import threading
import time
import urllib.request
from multiprocessing.synchronize import Event
from pathlib import Path

from bench.measure import DEFAULT_MODEL, Server, model_folder, served
from harness import heavy
from harness.web import COMPLETIONS

SMALL_KEY = "small"
HEAVY_KEY = "heavy"
AMBIGUOUS = "an ambiguous grammar"
BATCH = "1,000 prompts of 600 tokens"
# How many are sent at once, if not one.
COPIES = {"long prompt": 24, "long word": 8, "long chat": 8, "gRPC long prompt": 8, AMBIGUOUS: 4}
NUMBERS = itertools.count(1000)


def heavy_request(name: str) -> tuple[str, bytes]:
    if name == AMBIGUOUS:
        grammar = "root ::= s\ns ::= s s | s s s | [a-z ]"
        return heavy.encode(COMPLETIONS, {"prompt": "a", "grammar": grammar, **heavy.LONG})
    if name == BATCH:
        rng = random.Random(0)
        prompts = [rng.choices(range(100, 256), k=600) for _ in range(1000)]
        return heavy.encode(COMPLETIONS, {"prompt": prompts})
    return heavy.encoded(name)


def send_for_ever(server: Server, name: str, sending: Event) -> None:
    target, data = heavy_request(name)
    os.nice(19)  # Clients are usually on other machines.

    def send() -> None:
        while True:
            status, _, end = heavy.post(server, target, data, HEAVY_KEY)
            if status not in (200, 400, 429):
                print(f"error: {name} got {status}: {end}", flush=True)
                os._exit(1)

    for _ in range(COPIES.get(name, 1)):
        threading.Thread(target=send).start()
    sending.set()


def fetch(server: Server, path: str, data: bytes | None = None) -> str:
    headers = {"Authorization": f"Bearer {SMALL_KEY}"}
    with urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers)) as reply:
        return str(reply.read().decode())


def time_small_requests(server: Server, seconds: float) -> list[float]:
    """In milliseconds. Each has a prompt that no cache holds, and two tokens of output."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        body = {"prompt": f"{next(NUMBERS)} and", "max_tokens": 2, "ignore_eos": True}
        start = time.perf_counter()
        fetch(server, COMPLETIONS, json.dumps(body).encode())
        times.append(1000 * (time.perf_counter() - start))
    return times


def time_beside(server: Server, name: str, seconds: float) -> list[float]:
    context = multiprocessing.get_context("spawn")
    sending = context.Event()
    load = context.Process(target=send_for_ever, args=(server, name, sending))
    load.start()
    try:
        if not sending.wait(60):
            raise SystemExit(f"error: {name} was not sent")
        time.sleep(seconds / 6)
        times = time_small_requests(server, seconds)
        if not load.is_alive():
            raise SystemExit(f"error: {name} stopped early")
    finally:
        load.kill()
        load.join()
    while "\ntandem_memory_held_bytes 0\n" not in fetch(server, "/metrics"):
        time.sleep(0.05)
    time_small_requests(server, 0)  # These wait for the worker's last heavy pass.
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=3, help="beside each heavy request")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    options = parser.parse_args()

    folder = model_folder(options.model)
    names = [name for name in (*heavy.REQUESTS, AMBIGUOUS, BATCH) if options.only in name]
    with tempfile.TemporaryDirectory() as scratch:
        keys = Path(scratch) / "keys"
        keys.write_text(f"{SMALL_KEY}\n{HEAVY_KEY}\n")
        flags = ("--api-keys-file", keys)
        with served(folder, options.threads, "--context", 2048, router_flags=flags) as server:
            time_small_requests(server, 1)
            print("| Beside | At once | Alone, ms | Median, ms | Ratio | Slowest, ms | Ratio |")
            print("|---|---|---|---|---|---|---|")
            for name in names:
                alone = statistics.median(time_small_requests(server, options.seconds / 6))
                beside = time_beside(server, name, options.seconds)
                both = (statistics.median(beside), max(beside))
                cells = " | ".join(f"{taken:.0f} | {taken / alone:.1f}" for taken in both)
                print(f"| {name} | {COPIES.get(name, 1)} | {alone:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
