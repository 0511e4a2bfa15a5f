"""Times OpenVINO GenAI, in a process that keeps its model loaded from one run to the next.

Version 2026.4 converts a GGUF file as it loads it. F16, Q8_0 and Q4_0 keep their values. Q4_K is
requantised: each group's minimum is rounded to a 4-bit zero point. Q6_K is widened to a byte for
each weight. Files with BF16 or Q5_0 tensors are refused.
"""

import json
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.cases import PREFILL, Case
from bench.peer_search import ENVIRONMENT, Peer, UnreadableFileError

DRIVER = Path(__file__).with_name("openvino_driver.py")


class Driver:
    """At most one process of openvino_driver.py, since each holds a whole model."""

    def __init__(self) -> None:
        self.peer: Peer | None = None
        self.process: subprocess.Popen[str] | None = None
        self.warm_cases: set[Case] = set()

    def close(self) -> None:
        if self.process is not None:
            with suppress(BrokenPipeError), self.process:
                self.process.kill()
        self.peer, self.process, self.warm_cases = None, None, set()

    def start(self, peer: Peer) -> None:
        self.close()
        command = [peer.program, "-I", DRIVER, peer.gguf, peer.threads, *peer.flags]
        with (peer.scratch / "openvino.log").open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.peer = peer

    def run(self, case: Case) -> float:
        assert self.peer and self.process and self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            sizes = [case.streams, case.prompt, case.output]
            print(json.dumps(sizes), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            log = (self.peer.scratch / "openvino.log").read_text()
            raise SystemExit(f"error: {self.peer.label()} failed:\n{log[-2000:]}")
        answer = json.loads(line)
        if "unreadable" in answer:
            self.close()
            raise UnreadableFileError(answer["unreadable"])
        return float(answer["rate"])

    def rate(self, peer: Peer, case: Case) -> float:
        if peer != self.peer:
            self.start(peer)
        if case not in self.warm_cases:
            # OpenVINO compiles kernels for each number of rows that it meets.
            self.run(case if case is PREFILL else replace(case, prompt=16, output=4))
            self.warm_cases.add(case)
        return self.run(case)


@dataclass(frozen=True)
class OpenVino(Peer):
    """Its `program` is a Python that has the package openvino-genai."""

    driver: Driver = field(kw_only=True, compare=False)

    @property
    def name(self) -> str:
        return "OpenVINO GenAI"

    def options(self, case: Case) -> list[str]:
        """Without them it computes in bfloat16 where it can, with continuous batching."""
        return ["f32", "stateful"]

    def rate(self, case: Case) -> float:
        return self.driver.rate(self, case)
