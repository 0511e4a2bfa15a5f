"""How much faster `tandem verify` checks an answer than `tandem batch` gives it, on one stream."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.measure import BUILD, DEFAULT_MODEL, Comparison, model_folder, output_of, served

OUTPUT_TOKENS = 256
SETTINGS: dict[str, dict[str, Any]] = {
    "Temperature 1": {},
    "Mirostat": {"mirostat": 2},
    "A regular expression": {"regex": "([A-Z][a-z ,]{9,80}[.] )+\\x01{900}"},
}


def seconds_for(*words: object) -> float:
    start = time.perf_counter()
    output_of(BUILD / "bin/tandem", *words)
    return time.perf_counter() - start


def compare(recorder: str, checker: str, settings: dict[str, Any], pairs: int) -> Comparison:
    """Two servers, so that no part of an answer is in the cache of the one that checks it."""
    rates = Comparison([], [])
    with tempfile.TemporaryDirectory() as folder:
        for pair in range(pairs):
            requests, records = Path(folder, "in.jsonl"), Path(folder, f"{pair}.jsonl")
            body = {"prompt": f"Story {pair}: once upon a time", "ignore_eos": True, **settings}
            body["max_tokens"] = OUTPUT_TOKENS
            requests.write_text(
                json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body})
            )
            generating = seconds_for("batch", requests, "--output", records, "--server", recorder)
            verifying = seconds_for("verify", records, "--server", checker)
            rates.baseline.append(OUTPUT_TOKENS / generating)
            rates.subject.append(OUTPUT_TOKENS / verifying)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pairs", type=int, default=15)
    options = parser.parse_args()
    model, threads = model_folder(options.model), len(os.sched_getaffinity(0))
    print("| Tokens/s | Verifying | Generating | Ratio |\n|---|---|---|---|")
    with served(model, threads) as recorder, served(model, threads) as checker:
        for name, settings in SETTINGS.items():
            rates = compare(recorder.address, checker.address, settings, options.pairs)
            print(f"| {name} | {rates.summary()} |", flush=True)


if __name__ == "__main__":
    main()
