"""Finds the peer and the settings that are fastest in a case, and remembers them on disk."""

import hashlib
import json
import os
import statistics
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

from bench.cases import Case

# With weights that are not mapped, this gives a peer the huge pages that Tandem asks for.
ENVIRONMENT = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

# A setting whose one run is below this share of the best gets no other.
CLOSE = 0.85
PLAYOFF_ROUNDS = 2


class UnreadableFileError(Exception):
    """A peer does not support the tensor types of a GGUF file."""


@dataclass(frozen=True)
class Peer(ABC):
    """Another engine, with one choice of file and flags."""

    program: Path
    gguf: Path
    threads: int
    scratch: Path  # A folder for the files that it writes about this model.
    flags: frozenset[str] = frozenset()

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def options(self, case: Case) -> list[str]:
        """The flags that make it faster in some cases and slower in others."""

    @abstractmethod
    def rate(self, case: Case) -> float:
        """Tokens a second in the case's own phase, without a server."""

    def toggled(self, flag: str) -> "Peer":
        return replace(self, flags=self.flags ^ {flag})

    def label(self) -> str:
        settings = " ".join([self.gguf.stem.rpartition("-")[2], *sorted(self.flags)])
        return f"{self.name} `{settings}`"


def trial(peer: Peer, case: Case) -> float:
    rate = peer.rate(case)
    print(f"{case.name}, {peer.label()}: {rate:.1f}", file=sys.stderr)
    return rate


def try_settings(peer: Peer, files: list[Path], case: Case) -> dict[Peer, float]:
    """Runs each file once, then each option once on top of the best settings so far."""
    rates: dict[Peer, float] = {}
    for other in (replace(peer, gguf=file) for file in files):
        try:
            rates[other] = trial(other, case)
        except UnreadableFileError as error:
            print(f"{peer.name} cannot read {other.gguf.name}: {error}", file=sys.stderr)
    if rates:
        for flag in peer.options(case):
            other = max(rates, key=rates.__getitem__).toggled(flag)
            rates[other] = trial(other, case)
    return rates


def play_off(rates: dict[Peer, float], case: Case) -> Peer:
    """Timings drift, so the best two and each peer's best take turns, if they are close."""
    ranked = sorted(rates, key=rates.__getitem__, reverse=True)
    leaders = {peer.name: peer for peer in reversed(ranked)}.values()
    finalists = {*ranked[:2], *leaders}
    runs = {peer: [rates[peer]] for peer in ranked if peer in finalists}
    for _ in range(PLAYOFF_ROUNDS):
        best = max(map(statistics.median, runs.values()))
        runs = {peer: seen for peer, seen in runs.items() if max(seen) >= CLOSE * best}
        if len(runs) == 1:
            break
        for peer, seen in runs.items():
            seen.append(trial(peer, case))
    return max(runs, key=lambda peer: statistics.median(runs[peer]))


def record_path(peers: list[Peer], files: list[Path], case: Case) -> Path:
    """Its name changes with the processor, the case, a file, a peer's program or its options."""
    processor = Path("/proc/cpuinfo").read_text().partition("\nmicrocode")[0]
    paths = [*files, *(peer.program for peer in peers)]
    stamps = sorted((str(path), path.lstat().st_mtime_ns) for path in paths)
    options = sorted(peer.options(case) for peer in peers)
    inputs = repr((processor, peers[0].threads, case, stamps, options))
    digest = hashlib.sha256(inputs.encode()).hexdigest()
    return peers[0].scratch / f"fastest-{digest[:16]}.json"


def fastest(peers: list[Peer], files: list[Path], case: Case) -> tuple[Peer, list[str]]:
    """The fastest peer with its settings, and the names of those that can read none of `files`."""
    path = record_path(peers, files, case)
    if not path.exists():
        rates: dict[Peer, float] = {}
        for peer in peers:
            rates |= try_settings(peer, files, case)
        if not rates:
            raise SystemExit(f"error: no peer can read {files[0]}")
        winner = play_off(rates, case)
        record = {
            "case": case.name,
            "program": str(winner.program),
            "gguf": str(winner.gguf),
            "flags": sorted(winner.flags),
            "absent": sorted({peer.name for peer in peers} - {peer.name for peer in rates}),
            "first_runs": {peer.label(): rate for peer, rate in rates.items()},
        }
        path.write_text(json.dumps(record, indent=2))
    saved = json.loads(path.read_text())
    peer = next(peer for peer in peers if str(peer.program) == saved["program"])
    return replace(peer, gguf=Path(saved["gguf"]), flags=frozenset(saved["flags"])), saved["absent"]
