"""What the benchmarks share: a served model, and ratios from alternating pairs."""

import json
import math
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

BUILD = Path(__file__).resolve().parents[2] / "build"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"error: {command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def json_of(*command: object) -> Any:
    text = output_of(*command)
    return json.JSONDecoder().raw_decode(text, text.index("{"))[0]


def run_bench(address: str, streams: int, prompt: int, output: int, *flags: object) -> Any:
    """The report of `tandem bench`, for one request on each stream. Sizes are in tokens."""
    return json_of(
        *(BUILD / "bin/tandem", "bench", "--json", "--server", address),
        *("--streams", streams, "--requests", streams),
        *("--prompt-tokens", prompt, "--output-tokens", output, *flags),
    )


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(output_of(BUILD / "bin/tandem", "pull", model).splitlines()[-1])


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


@dataclass
class Server:
    address: str
    url: str
    worker_pid: int


@contextmanager
def launched(
    program: str, *flags: object, log: IO[str] | None = None, build: Path = BUILD
) -> Iterator[subprocess.Popen[str]]:
    command = [str(word) for word in (build / "bin" / program, "--port", 0, *flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_addresses(process: subprocess.Popen[str], last: str = "listening") -> dict[str, str]:
    """The addresses that a program prints, by their line's first word, up to that of `last`."""
    addresses: dict[str, str] = {}
    while last not in addresses:
        if process.stdout is None or not (words := process.stdout.readline().split()):
            raise SystemExit(f"error: {process.args!r} did not start")
        addresses[words[0]] = words[-1]
    return addresses


@contextmanager
def started(
    program: str, *flags: object, log: IO[str] | None = None, build: Path = BUILD
) -> Iterator[tuple[int, dict[str, str]]]:
    with launched(program, *flags, log=log, build=build) as process:
        yield process.pid, read_addresses(process)


@contextmanager
def served(
    folder: Path,
    threads: int,
    *worker_flags: object,
    router_flags: Sequence[object] = (),
    ranks: int = 1,
    build: Path = BUILD,
) -> Iterator[Server]:
    """A router and one replica, each of whose ranks has `threads` threads."""
    flags = ("--model", folder, "--threads", threads, "--tensor-parallel", ranks, *worker_flags)
    with ExitStack() as stack:

        def launch_rank(rank: int, leader: str) -> subprocess.Popen[str]:
            own = ("--rank", rank, "--leader", leader)
            return stack.enter_context(launched("tandem-worker", *flags, *own, build=build))

        worker = launch_rank(0, "127.0.0.1:0")
        if ranks > 1:
            leader = read_addresses(worker, "leading")["leading"]
            for rank in range(1, ranks):
                launch_rank(rank, leader)
        address = read_addresses(worker)["listening"]
        router_flags = ("--model", folder, "--http-port", 0, "--workers", address, *router_flags)
        _, router = stack.enter_context(started("tandem-router", *router_flags, build=build))
        yield Server(router["listening"], f"http://{router['http']}", worker.pid)


@dataclass
class Comparison:
    """Rates from pairs of runs. Timings drift, so only the ratio within a pair is trusted."""

    subject: list[float]
    baseline: list[float]

    def pooled(self, size: int) -> "Comparison":
        """Joins each `size` consecutive pairs into one. Their runs must do equal work."""

        def pool(rates: list[float]) -> list[float]:
            starts = range(0, len(rates), size)
            return [statistics.harmonic_mean(rates[at : at + size]) for at in starts]

        return Comparison(pool(self.subject), pool(self.baseline))

    def interval(self) -> tuple[float, float, float]:
        """The median ratio, between the ends of its 95% interval."""
        ratios = sorted(a / b for a, b in zip(self.subject, self.baseline, strict=True))
        count = len(ratios)
        # The sign test's interval. Fewer than 6 pairs give their whole range, which is less sure.
        skip = 0
        while 2 * sum(math.comb(count, k) for k in range(skip + 2)) <= 0.05 * 2**count:
            skip += 1
        return ratios[skip], statistics.median(ratios), ratios[-1 - skip]

    def summary(self) -> str:
        """Table cells: both medians, and the ratio with its interval."""
        low, ratio, high = self.interval()
        medians = map(statistics.median, (self.subject, self.baseline))
        cells = [f"{rate:.{1 if rate < 100 else 0}f}" for rate in medians]
        return f"{' | '.join(cells)} | {ratio:.3f} ({low:.3f} to {high:.3f})"


def alternate(
    subject: Callable[[], Sequence[float]], baseline: Callable[[], Sequence[float]], pairs: int
) -> list[Comparison]:
    """Runs both in turns, swapping which goes first. Gives a comparison for each of their rates."""
    ours, theirs = [], []
    for pair in range(pairs):
        if pair % 2 == 0:
            ours.append(subject())
        theirs.append(baseline())
        if pair % 2 == 1:
            ours.append(subject())
    return [
        Comparison([run[i] for run in ours], [run[i] for run in theirs])
        for i in range(len(ours[0]))
    ]
