"""Times llama.cpp and ik_llama.cpp with their own programs."""

import json
import math
import re
import subprocess
from dataclasses import dataclass, replace

from bench.cases import DECODE, LONG, PREFILL, Case
from bench.peer_search import ENVIRONMENT, Peer

NO_FLASH_ATTENTION = "-fa off"
BF16_CACHE = "-ctk bf16 -ctv bf16"


@dataclass(frozen=True)
class LlamaCpp(Peer):
    """Its `program` is llama-batched-bench, in a build's bin folder."""

    @property
    def is_ik(self) -> bool:
        return not self.program.with_name("llama-completion").exists()

    @property
    def name(self) -> str:
        return "ik_llama.cpp" if self.is_ik else "llama.cpp"

    def options(self, case: Case) -> list[str]:
        if self.is_ik:
            return ["-rtr", BF16_CACHE, NO_FLASH_ATTENTION, "-mqkv"]
        return [NO_FLASH_ATTENTION, *(["-kvu"] if case.streams > 1 else [])]

    def toggled(self, flag: str) -> Peer:
        """The bfloat16 cache is for flash attention alone."""
        flags = self.flags ^ {flag}
        return replace(self, flags=flags - {BF16_CACHE} if NO_FLASH_ATTENTION in flags else flags)

    def output(self, program: str, case: Case, *arguments: object) -> str:
        context = case.streams * 256 * math.ceil((case.prompt + case.output + 8) / 256)
        command = [self.program.with_name(program), "-m", self.gguf, "-c", context, *arguments]
        command += ["-t", self.threads, "-tb", self.threads, *" ".join(self.flags).split()]
        command += ["--no-mmap"] if self.is_ik else ["-lm", "none"]
        words = [str(word) for word in command]
        result = subprocess.run(
            words, env=ENVIRONMENT, cwd=self.scratch, capture_output=True, stdin=subprocess.DEVNULL
        )
        text = (result.stdout + result.stderr).decode(errors="replace")
        if result.returncode != 0:
            raise SystemExit(f"error: {' '.join(words)} failed:\n{text[-2000:]}")
        return text

    def rate(self, case: Case) -> float:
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
        cache_layout = "".join(sorted(self.flags & {NO_FLASH_ATTENTION, BF16_CACHE}))
        saved = self.scratch / f"{self.name}{cache_layout}.state"
        arguments: list[object] = ["-p", " a" * case.prompt, "-n", case.output + 1, "--ignore-eos"]
        arguments += ["--temp", 0, "--prompt-cache", saved]
        program = "llama-cli" if self.is_ik else "llama-completion"
        if not self.is_ik:
            arguments.append("-no-cnv")
        if not saved.exists():
            self.output(program, case, *arguments)
        text = self.output(program, case, *arguments, "--prompt-cache-ro")
        return float(re.findall(r"  eval time = .* ([\d.]+) tokens per second", text)[-1])
