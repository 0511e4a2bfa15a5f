"""Runs one command of the GPU run under a deadline, and judges it."""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from gpu.table import Outcome

SECONDS_TO_SUM_UP = 4  # What an interrupted pytest gets, to say how far it came.
PASSED = re.compile(r"\b(\d+) passed\b|^\[  PASSED  \] (\d+) test", re.M)
# What compute-sanitizer says of a card that it cannot attach to, as in some sandboxes.
SANITIZER_REFUSAL = re.compile(r"^=+ Error: Device not supported.*", re.M)


@dataclass
class Step:
    name: str
    command: list[str]
    skipped: str = ""  # The reason.
    runs_tests: bool = True


def judge(step: Step, code: int, log: str) -> str:
    if refusal := SANITIZER_REFUSAL.search(log):
        return f"skipped: compute-sanitizer says {refusal[0].lstrip('= ')}"
    if code != 0:
        return f"FAILED with status {code}"
    if not step.runs_tests:
        return "done"
    counts = PASSED.findall(log)
    passed = int("".join(counts[-1])) if counts else 0
    return f"{passed} passed" if passed else "FAILED: no test ran"


def run(step: Step, deadline: float, settings: dict[str, str], logs: Path) -> Outcome:
    """`deadline` is by time.monotonic."""
    if step.skipped:
        return Outcome(step.name, f"skipped: {step.skipped}")
    path = logs / f"{step.name.replace(' ', '-')}.log"
    start = time.monotonic()
    with path.open("w") as log:
        try:
            process = subprocess.Popen(
                step.command, stdout=log, stderr=log, env=settings, start_new_session=True
            )
        except OSError as error:
            return Outcome(step.name, f"FAILED to start: {error}")
    try:
        code = process.wait(deadline - start)
    except subprocess.TimeoutExpired:
        code = None
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_SUM_UP)
    # A worker that is left behind would hold the card's memory in the next step.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    text = path.read_text(errors="replace")
    late = f"FAILED to finish in {deadline - start:.0f} s"
    verdict = late if code is None else judge(step, code, text)
    return Outcome(step.name, verdict, time.monotonic() - start, text)
