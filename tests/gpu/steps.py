"""Checks and benchmarks the CUDA backend within 8 minutes, and ends with one table."""

import argparse
import importlib.util
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from bench.measure import DEFAULT_MODEL
from gpu.step import Step, run
from gpu.table import Outcome, table

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PYTHON = [sys.executable, "-P", "-m"]
EMULATED_SECONDS = 3600  # For each stage of a rehearsal.


@dataclass
class Stage:
    """Steps that share the card. Time that a stage does not use goes to the next."""

    ends_by: int  # Seconds from the start of the run.
    steps: list[Step]


def pytest_step(name: str, *arguments: str, jobs: int = 0) -> Step:
    options = ["-n", str(jobs)] if jobs and importlib.util.find_spec("xdist") else ["-s"]
    return Step(name, [*PYTHON, "pytest", "-q", "-p", "no:cacheprovider", *options, *arguments])


def with_cuda(pattern: str) -> list[str]:
    """Test files that use the CUDA backend. Others may need packages that are not installed."""
    marks = ("cuda", "PLACES")
    files = sorted((ROOT / "tests").glob(pattern))
    return [str(file) for file in files if any(mark in file.read_text() for mark in marks)]


def operation_steps(emulated: bool) -> list[Step]:
    command = [str(BUILD / "testbin/gpu_kernels_test"), "--gtest_brief=1"]
    card = ["env", "TANDEM_EMULATOR_CARD=l4"] if emulated else []  # It has over 4 GiB.
    steps = [
        Step(f"operations in {kind}", [*card, *command, f"--gtest_filter=*/cuda_{kind}"])
        for kind in ("f32", "bf16")
    ]
    sanitizer = shutil.which("compute-sanitizer")
    reason = "" if sanitizer else "compute-sanitizer is not on the PATH"
    for tool in ("memcheck", "racecheck"):
        # The small sizes that are meant for the emulator, since the tools are as slow.
        checker = ["env", "TANDEM_TEST_SMALL=1", str(sanitizer), "--tool", tool]
        checked = [*checker, "--error-exitcode", "1", *command, "--gtest_filter=*/cuda_bf16"]
        steps.append(Step(tool, checked, "it needs a real GPU" if emulated else reason))
    return steps


def trained_step(emulated: bool) -> Step:
    test = str(ROOT / "tests/oracle/test_cuda_trained.py")
    step = pytest_step("trained weights", "-m", "slow", test)
    if emulated:
        step.skipped = "the emulator takes minutes for it; tests/run -m slow runs it"
    elif not isinstance(try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"), str):
        step.skipped = f"{DEFAULT_MODEL} is not in this machine's Hugging Face cache"
    return step


def stages(emulated: bool, logs: Path) -> list[Stage]:
    def measure(name: str, *arguments: str) -> list[Step]:
        return [Step(name, [*PYTHON, *arguments], runs_tests=False)]

    jobs = 0 if emulated else 4
    equal_bits = str(ROOT / "tests/e2e/test_one_answer.py")
    serving = [file for file in with_cuda("e2e/test_*.py") if file != equal_bits]
    checks = [
        *operation_steps(emulated),
        pytest_step("transformers", "-k", "cuda", *with_cuda("oracle/test_*.py"), jobs=jobs),
        pytest_step("equal bits", "-k", "cuda", equal_bits, jobs=jobs),
        pytest_step("serving", "-k", "cuda", *serving),
        pytest_step(
            "fast kernels", "-k", "fast_and_experimental", str(ROOT / "tests/answers"), jobs=jobs
        ),
        trained_step(emulated),
    ]
    return [
        Stage(25, measure("hardware", "gpu.hardware", str(logs))),
        Stage(80, measure("self-check", "gpu.self_check")),
        Stage(130, measure("kernel speed", "gpu.kernel_benchmark")),
        Stage(240, measure("model speed", "gpu.model_benchmark")),
        # Ranks spin while they wait for each other, so they get the card to themselves.
        Stage(325, [pytest_step("NCCL ranks", str(ROOT / "tests/ranks/test_nccl.py"))]),
        Stage(470, checks),
    ]


def environment(emulated: bool, logs: Path) -> dict[str, str]:
    module = "testlib/libtandem_cuda_emulated.so" if emulated else "lib/libtandem_cuda.so"
    settings = {
        **os.environ,
        "TANDEM_TEST_GPU": "0" if emulated else "1",
        "TANDEM_CUDA_MODULE": str(BUILD / module),
        "TANDEM_GPU_LOGS": str(logs),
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


def report(outcomes: list[Outcome], emulated: bool, logs: Path) -> None:
    for outcome in outcomes:
        if outcome.failed:
            print(f"\n== The end of {outcome.name}'s log\n{outcome.log[-1500:]}")
    text = table(outcomes)
    if emulated:
        text = f"A rehearsal in the emulator. The figures say nothing of a GPU.\n\n{text}"
    (logs / "table.md").write_text(text + "\n")
    archive = shutil.make_archive(str(logs), "gztar", logs)
    print(f"\n{text}\n\nThe table, the logs and the recorded bits are in {archive}")


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description=__doc__)
    parser.add_argument("--emulated", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--only", default="", help="run the steps whose names contain this")
    parser.add_argument("--logs", type=Path, default=BUILD / "gpu-logs")
    options = parser.parse_args()
    logs = options.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    settings = environment(options.emulated, logs)

    outcomes: list[Outcome] = []
    for stage in stages(options.emulated, logs):
        chosen = [step for step in stage.steps if options.only in step.name]
        deadline = start + stage.ends_by
        if options.emulated:
            deadline = time.monotonic() + EMULATED_SECONDS
        run_one = partial(run, deadline=deadline, settings=settings, logs=logs)
        with ThreadPoolExecutor(os.cpu_count() if options.emulated else len(stage.steps)) as pool:
            for outcome in pool.map(run_one, chosen):
                print(f"{outcome.name}: {outcome.verdict}", flush=True)
                outcomes.append(outcome)
    if not outcomes:
        parser.error(f"no step's name contains {options.only}")
    report(outcomes, options.emulated, logs)
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
