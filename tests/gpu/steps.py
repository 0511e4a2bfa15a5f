"""Runs each check of the CUDA backend under a time limit, and ends with one table."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
# Checks run side by side, and then the benchmark alone. Together they stay under 8 minutes.
CHECK_SECONDS = 240
BENCHMARK_SECONDS = 210
EMULATED_SECONDS = 1800
FIGURE = "figure: "  # Starts each line of a log that belongs in the table.


@dataclass
class Step:
    name: str
    command: list[str]
    skipped: str = ""  # The reason.


@dataclass
class Outcome:
    step: Step
    verdict: str
    seconds: float = 0
    log: str = ""


def pytest_step(name: str, selection: str, *paths: str, jobs: int = 0) -> Step:
    command = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        selection,
    ]
    if jobs and importlib.util.find_spec("xdist"):
        command += ["-n", str(jobs)]
    return Step(name, [*command, *(str(ROOT / "tests" / path) for path in paths)])


def with_cuda(pattern: str) -> list[str]:
    """Test files that use the CUDA backend. Others may need packages that are not installed."""
    marks = ("cuda", "PLACES")
    files = sorted((ROOT / "tests").glob(pattern))
    return [str(file) for file in files if any(mark in file.read_text() for mark in marks)]


def checks(emulated: bool) -> list[Step]:
    operations = [str(BUILD / "testbin/gpu_kernels_test"), "--gtest_brief=1"]
    sanitizer = shutil.which("compute-sanitizer")
    reason = "" if sanitizer else "compute-sanitizer is not on the PATH"
    steps = [Step("operations", operations)]
    for tool in ("memcheck", "racecheck"):
        command = [str(sanitizer), "--tool", tool, "--error-exitcode", "1"]
        # The small sizes that are meant for the emulator, since the tools are as slow.
        command = [
            "env",
            "TANDEM_TEST_SMALL=1",
            *command,
            *operations,
            "--gtest_filter=*/cuda_bf16",
        ]
        steps.append(Step(tool, command, "it needs a real GPU" if emulated else reason))
    jobs = 0 if emulated else 4
    others = with_cuda("e2e/test_*.py")
    return [
        *steps,
        pytest_step("transformers", "cuda and not nccl", *with_cuda("oracle/test_*.py"), jobs=jobs),
        pytest_step("equal bits", "cuda", "e2e/test_one_answer.py", jobs=jobs),
        pytest_step("serving", "cuda and not nccl and not test_one_answer", *others),
        pytest_step("two NCCL ranks", "nccl", *others),
    ]


def environment(emulated: bool) -> dict[str, str]:
    module = "testlib/libtandem_cuda_emulated.so" if emulated else "lib/libtandem_cuda.so"
    settings = {
        **os.environ,
        "TANDEM_TEST_GPU": "0" if emulated else "1",
        "TANDEM_CUDA_MODULE": str(BUILD / module),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # The checks run side by side.
    }
    if not emulated:
        settings["TANDEM_CACHE_TOKENS"] = "8192"  # Many workers share the card.
    # PyTorch's wheels bring an NCCL, which the system may lack.
    wheels = importlib.util.find_spec("nvidia")
    folders = [f"{root}/nccl/lib" for root in (wheels and wheels.submodule_search_locations or [])]
    if folders and not emulated:
        paths = filter(None, [settings.get("LD_LIBRARY_PATH"), *folders])
        settings["LD_LIBRARY_PATH"] = ":".join(paths)
    return settings


def run(step: Step, limit: int, settings: dict[str, str], logs: Path) -> Outcome:
    if step.skipped:
        return Outcome(step, f"skipped: {step.skipped}")
    path = logs / f"{step.name.replace(' ', '-')}.log"
    start = time.monotonic()
    with path.open("w") as log:
        try:
            process = subprocess.Popen(
                step.command, stdout=log, stderr=log, env=settings, start_new_session=True
            )
            code = process.wait(limit)
            verdict = "passed" if code == 0 else f"FAILED with status {code}"
        except OSError as error:
            verdict = f"FAILED to start: {error}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = f"FAILED to finish in {limit} s"
    print(f"{step.name}: {verdict}", flush=True)
    return Outcome(step, verdict, time.monotonic() - start, path.read_text(errors="replace"))


def report(outcomes: list[Outcome], emulated: bool) -> None:
    for outcome in outcomes:
        if outcome.verdict.startswith("FAILED"):
            print(f"\n== The end of {outcome.step.name}'s log\n{outcome.log[-1500:]}")
    if emulated:
        print("\nA rehearsal in the emulator, on a tiny model. The figures say nothing of a GPU.")
    print("\n| Step | Result | Seconds |\n|---|---|---|")
    for outcome in outcomes:
        print(f"| {outcome.step.name} | {outcome.verdict} | {outcome.seconds:.0f} |")
        for line in outcome.log.splitlines():
            if line.startswith(FIGURE):
                print(f"| {line.removeprefix(FIGURE)} | |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    parser.add_argument("--emulated", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--only", default="", help="run the steps whose names contain this")
    parser.add_argument("--logs", type=Path, default=BUILD / "gpu-logs")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    settings = environment(options.emulated)

    def run_all(steps: list[Step], limit: int) -> list[Outcome]:
        limit = EMULATED_SECONDS if options.emulated else limit
        chosen = [step for step in steps if options.only in step.name]
        with ThreadPoolExecutor(os.cpu_count() if options.emulated else len(steps)) as pool:
            return list(pool.map(lambda step: run(step, limit, settings, options.logs), chosen))

    benchmark = Step("benchmark", [sys.executable, "-P", "-m", "gpu.benchmark"])
    outcomes = run_all(checks(options.emulated), CHECK_SECONDS)
    outcomes += run_all([benchmark], BENCHMARK_SECONDS)
    if not outcomes:
        parser.error(f"no step's name contains {options.only}")
    report(outcomes, options.emulated)
    return int(any(outcome.verdict.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
