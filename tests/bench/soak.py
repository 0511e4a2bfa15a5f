"""Mixes good, bad, abandoned and slowly read requests, and shows what router and worker hold.

The model is tiny, so that many requests pass, and its cache is small, so that they are preempted.
"""

import argparse
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from bench.cluster import start_router
from bench.measure import BUILD, started
from harness.tiny import save_model

CLIENTS = 8
PERIODS = 6
SETTINGS: list[dict[str, object]] = [
    {"temperature": 0},
    {"mirostat": 2, "n": 2},
    {"top_p": 0.9, "frequency_penalty": 1, "logprobs": 5, "stop": ["ab"]},
    {"regex": "[a-z ]{5,40}"},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
    {"speculate": True},
]
BAD_BODIES = [b"{", b"[" * 999, b'{"prompt": [9999]}', b'{"prompt": "a", "regex": "("}']


class Client:
    def __init__(self, router: dict[str, str], seed: int) -> None:
        self.router, self.random = router, random.Random(seed)

    def post(self, body: bytes) -> closing[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection(self.router["http"], timeout=300)
        connection.request("POST", "/v1/completions", body)
        return closing(connection)

    def body(self, **fields: object) -> bytes:
        prompt = [self.random.randrange(4)] * 64 + self.random.choices(range(256), k=40)
        fields = {"prompt": prompt, "max_tokens": 30, **self.random.choice(SETTINGS), **fields}
        return json.dumps(fields).encode()

    def whole(self) -> bool:
        with self.post(self.body()) as connection:
            return "choices" in json.load(connection.getresponse())

    def abandoned(self) -> bool:
        with self.post(self.body(stream=True, max_tokens=900)) as connection:
            return self.random.random() < 0.3 or connection.getresponse().read(5) == b"data:"

    def slow(self) -> bool:
        with self.post(self.body(stream=True, max_tokens=200, logprobs=20)) as connection:
            time.sleep(self.random.uniform(0, 3))
            return connection.getresponse().read().endswith(b"[DONE]\n\n")

    def bad(self) -> bool:
        with self.post(self.random.choice(BAD_BODIES)) as connection:
            return connection.getresponse().status == 400

    def torn(self) -> bool:
        host, port = self.router[self.random.choice(["http", "listening"])].split(":")
        with socket.create_connection((host, int(port))) as raw:
            return raw.send(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{") > 0

    def killed_over_grpc(self) -> bool:
        command = [str(BUILD / "bin/tandem"), "generate", "--server", self.router["listening"], "a"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as client:
            answered = client.stdout is not None and client.stdout.read(1) != b""
            client.kill()
        return answered

    def run(self, end: float) -> Counter[str]:
        kinds: list[Callable[[], bool]] = [self.whole, self.abandoned, self.bad, self.torn]
        kinds = [*3 * kinds, self.slow, self.killed_over_grpc]
        counts: Counter[str] = Counter()
        while time.monotonic() < end:
            kind = self.random.choice(kinds)
            counts[kind.__name__ if kind() else f"FAILED {kind.__name__}"] += 1
            time.sleep(0.1)
        return counts


def holdings(pid: int) -> list[float]:
    """Resident MiB, threads and descriptors."""
    status = Path(f"/proc/{pid}/status").read_text()
    resident, threads = (int(status.split(key)[1].split()[0]) for key in ("VmRSS:", "Threads:"))
    return [resident / 1024, threads, len(os.listdir(f"/proc/{pid}/fd"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    with ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_model(model)  # type: ignore[no-untyped-call]
        flags = ("--model", model, "--threads", 1, "--cache-tokens", 1024)
        worker_pid, worker = stack.enter_context(started("tandem-worker", *flags))
        router_pid, router = start_router(stack, model, [worker["listening"]])
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        start = time.monotonic()
        runs = [pool.submit(Client(router, i).run, start + 60 * minutes) for i in range(CLIENTS)]
        print(
            "| Until minute | Router's MiB | Threads | Descriptors | Worker's MiB | Threads |",
            end="",
        )
        print(" Descriptors |\n" + "|---" * 7 + "|")
        for period in range(1, PERIODS + 1):
            samples = []
            while time.monotonic() < start + 60 * minutes * period / PERIODS:
                samples.append(holdings(router_pid) + holdings(worker_pid))
                time.sleep(1)
            cells = [
                f"{statistics.median(column):.1f}".removesuffix(".0")
                for column in zip(*samples, strict=True)
            ]
            print(f"| {minutes * period / PERIODS:g} | {' | '.join(cells)} |", flush=True)
        counts = sum((run.result() for run in runs), Counter[str]())
    print(f"\n{counts.total()} requests: {dict(counts)}")
    if any(kind.startswith("FAILED") for kind in counts):
        raise SystemExit("error: some requests did not end as they should")


if __name__ == "__main__":
    main()
