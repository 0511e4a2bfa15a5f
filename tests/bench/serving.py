"""What serving costs beside the engine: the split, a long prompt among streams, and the start."""

import argparse
import os
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from bench.cluster import start_router, token_times
from bench.measure import BUILD, DEFAULT_MODEL, alternate, json_of, model_folder, run_bench, started
from harness.relay import Relay

STEPS = 32
LONG_PROMPT = 4000
STREAMS = 8


def direct(model: Path) -> tuple[float]:
    flags = (f"--model={model}", "--cases=1x16", f"--steps={STEPS}", "--device=cpu")
    (case,) = json_of(BUILD / "testbin/engine_speed", *flags)["cases"]
    return (1 / statistics.mean(case["step_seconds"]),)


def routed(router: dict[str, str]) -> tuple[float]:
    return (1000 / run_bench(router["listening"], 1, 16, STEPS + 1)["between_tokens_ms"]["mean"],)


def report_split(model: Path, pairs: int) -> None:
    print(
        "| Delay each way | Through gRPC, tokens/s | The engine alone | Ratio |\n|---|---|---|---|"
    )
    with ExitStack() as stack:
        _, worker = stack.enter_context(started("tandem-worker", "--model", model))
        delayed = Relay(worker["listening"], delay=0.001)
        for name, address in [("None", worker["listening"]), ("1 ms", delayed.address)]:
            _, router = start_router(stack, model, [address])
            (rates,) = alternate(partial(routed, router), partial(direct, model), pairs)
            print(f"| {name} | {rates.summary()} |", flush=True)


def beside_streams(router: dict[str, str]) -> tuple[float, float]:
    """A long prompt's time, and the streams' p99 gap meanwhile as a multiple of their usual one."""
    done = threading.Event()

    def stream() -> list[float]:
        times = []
        for now in token_times(router, 64, 4000):
            times.append(now)
            if done.is_set():
                break
        return times

    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(stream) for _ in range(STREAMS)]
        time.sleep(5)
        start = time.perf_counter()
        end = next(token_times(router, LONG_PROMPT, 1))
        done.set()
        gaps = [
            pair for one in streams for pair in zip(one.result(), one.result()[1:], strict=False)
        ]
    usual = statistics.median(b - a for a, b in gaps if start - 2 < a and b < start)
    during = [b - a for a, b in gaps if b > start and a < end]
    return end - start, statistics.quantiles(during, n=100)[-1] / usual


def report_long_prompt(model: Path, pairs: int) -> None:
    print("\n| Prompt alone, s | Among streams | Ratio | Their p99 gap, over the usual |")
    print("|---|---|---|---|")
    with ExitStack() as stack:
        _, worker = stack.enter_context(started("tandem-worker", "--model", model))
        _, router = start_router(stack, model, [worker["listening"]])
        for _ in range(max(1, pairs // 5)):
            start = time.perf_counter()
            alone = next(token_times(router, LONG_PROMPT, 1)) - start
            among, gap = beside_streams(router)
            print(f"| {alone:.1f} | {among:.1f} | {among / alone:.2f} | {gap:.2f} |", flush=True)


def report_start(model: Path, pairs: int) -> None:
    for flags in ([], ["--quantize", "int8"]):
        command = [str(BUILD / "bin/tandem"), "generate", "--model", str(model), *flags, "Hello"]
        times = []
        for _ in range(pairs):
            start = time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
            ) as it:
                if it.stdout is None or not it.stdout.read(1):
                    raise SystemExit("error: tandem generate gave no answer")
                times.append(time.perf_counter() - start)
                it.terminate()
        print(
            f"\nStart to first token {flags}: {statistics.median(times):.2f} s,",
            f"at most {max(times):.2f}",
            flush=True,
        )


def report_tokenizer(model: Path, pairs: int) -> None:
    """Ours is timed through a pipe, in hexadecimal, which can only count against it."""
    files = sorted([*BUILD.parent.glob("docs/*.md"), *BUILD.parent.glob("router/*/*.cc")])
    texts = [file.read_text() for file in files]
    size = sum(len(text.encode()) for text in texts) / 1000
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    library = Tokenizer.from_file(str(model / "tokenizer.json"))
    lines = [f"text {text.encode().hex()}\n" for text in texts]

    def drive(requests: list[str]) -> float:
        start = time.perf_counter()
        command = [BUILD / "testbin/tokenizer_driver", model]
        subprocess.run(command, input="".join(requests), text=True, capture_output=True, check=True)
        return time.perf_counter() - start

    def theirs() -> tuple[float]:
        start = time.perf_counter()
        library.encode_batch_fast(texts)
        return (size / (time.perf_counter() - start),)

    (rates,) = alternate(lambda: (10 * size / (drive(10 * lines) - drive([])),), theirs, pairs)
    print(f"\n| Tokenizing, kB/s | tokenizers | Ratio |\n|---|---|---|\n| {rates.summary()} |")


def main() -> None:
    parts = {
        "split": report_split,
        "long-prompt": report_long_prompt,
        "start": report_start,
        "tokenizer": report_tokenizer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name, report in parts.items():
        if options.only in (None, name):
            report(model_folder(options.model), options.pairs)


if __name__ == "__main__":
    main()
