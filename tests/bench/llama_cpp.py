"""Times llama.cpp and ik_llama.cpp with their own programs, and finds their best settings."""

import json
import math
import os
import re
import statistics
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from bench.cases import DECODE, LONG, PREFILL, Case

# With weights that are not mapped, this gives a peer the huge pages that Tandem asks for.
ENVIRONMENT = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
PLAYOFF_ROUNDS = 3


@dataclass(frozen=True)
class Peer:
    programs: Path
    gguf: Path
    threads: int
    scratch: Path  # Of one model. It keeps the long context between runs.
    flags: frozenset[str] = frozenset()

    @property
    def is_ik(self) -> bool:
        return not (self.programs / "llama-completion").exists()

    @property
    def name(self) -> str:
        return "ik_llama.cpp" if self.is_ik else "llama.cpp"

    def settings(self) -> str:
        return " ".join([self.gguf.stem.rpartition("-")[2], *sorted(self.flags)])

    def options(self, case: Case) -> list[str]:
        """The flags that make it faster in some cases and slower in others."""
        if self.is_ik:
            return ["-fa off", "-mqkv"]
        return ["-fa off", *(["-kvu"] if case.streams > 1 else [])]

    def output(self, program: str, case: Case, *arguments: object) -> str:
        context = case.streams * 256 * math.ceil((case.prompt + case.output + 8) / 256)
        command = [self.programs / program, "-m", self.gguf, "-c", context, *arguments]
        command += ["-t", self.threads, "-tb", self.threads, *" ".join(self.flags).split()]
        command += ["--no-mmap", "-rtr"] if self.is_ik else ["-lm", "none"]
        words = [str(word) for word in command]
        result = subprocess.run(
            words, env=ENVIRONMENT, cwd=self.scratch, capture_output=True, stdin=subprocess.DEVNULL
        )
        text = (result.stdout + result.stderr).decode(errors="replace")
        if result.returncode != 0:
            raise SystemExit(f"error: {' '.join(words)} failed:\n{text[-2000:]}")
        return text

    def rate(self, case: Case) -> float:
        """Tokens a second in the case's own phase, without a server or sampling."""
        if case is LONG:
            return self.rate_after_saved_prompt(case)
        # A short case runs twice, so that the run that counts is as warm as Tandem's server.
        short = case is DECODE or (case is PREFILL and self.gguf.stat().st_size < 500e6)
        outputs = f"{min(2, case.output)},{case.output}" if short else case.output
        sizes = ("-npl", case.streams, "-npp", case.prompt, "-ntg", outputs)
        if self.is_ik:
            lines = self.output("llama-batched-bench", case, *sizes).splitlines()
            cells = [line for line in lines if re.match(r"\| *\d", line)][-1].split("|")
            return float(cells[6 if case is PREFILL else 8])
        text = self.output("llama-batched-bench", case, *sizes, "--output-format", "jsonl")
        result = json.loads([line for line in text.splitlines() if line.startswith("{")][-1])
        return float(result["speed_pp" if case is PREFILL else "speed_tg"])

    def rate_after_saved_prompt(self, case: Case) -> float:
        saved = self.scratch / f"{self.name}-{'-fa off' in self.flags}.state"
        arguments: list[object] = ["-p", " a" * case.prompt, "-n", case.output + 1, "--ignore-eos"]
        arguments += ["--temp", 0, "--prompt-cache", saved]
        program = "llama-cli" if self.is_ik else "llama-completion"
        if not self.is_ik:
            arguments.append("-no-cnv")
        if not saved.exists():
            self.output(program, case, *arguments)
        text = self.output(program, case, *arguments, "--prompt-cache-ro")
        return float(re.findall(r"  eval time = .* ([\d.]+) tokens per second", text)[-1])


def fastest(peers: list[Peer], files: list[Path], case: Case) -> Peer:
    """Tries each flag and file in turn. The best few then take turns, as timings drift."""
    rates: dict[Peer, float] = {}
    for peer in peers:
        rates[peer] = peer.rate(case)
        changes: list[str | Path] = [*peer.options(case), *files[1:]]
        for change in changes:
            if isinstance(change, Path):
                other = replace(peer, gguf=change)
            else:
                other = replace(peer, flags=peer.flags | {change})
            rates[other] = other.rate(case)
            peer = max(peer, other, key=rates.__getitem__)
    ranked = sorted(rates, key=rates.__getitem__, reverse=True)
    leaders = {peer.name: peer for peer in reversed(ranked)}.values()
    close = [peer for peer in {*ranked[:2], *leaders} if rates[peer] > 0.75 * rates[ranked[0]]]
    if len(close) > 1:
        rounds = [[peer.rate(case) for peer in close] for _ in range(PLAYOFF_ROUNDS)]
        rates = dict(zip(close, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(*(f"{peer.name} {peer.settings()}: {rate:.1f}" for peer, rate in rates.items()), sep="; ")
    return max(rates, key=rates.__getitem__)
