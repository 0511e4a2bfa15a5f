"""How long an update of all weights takes, beside a start of a worker and a router.

Each is timed up to the first token from the new weights. The files are in the page cache.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path

from bench.measure import DEFAULT_MODEL, alternate, model_folder, served

FIRST_TOKEN: dict[str, object] = {"prompt": [1], "max_tokens": 1}


def post(url: str, body: dict[str, object]) -> None:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        reply.read()


def make_new(folder: Path) -> None:
    """Makes Tandem take the weights for files that it has not hashed, as a trainer's are."""
    for file in folder.glob("*.safetensors"):
        file.touch()
    time.sleep(0.1)


def time_start(folder: Path, threads: int, new: bool) -> list[float]:
    if new:
        make_new(folder)
    began = time.perf_counter()
    with served(folder, threads) as server:
        post(f"{server.url}/v1/completions", FIRST_TOKEN)
        return [1000 * (time.perf_counter() - began)]


def time_update(url: str, folder: Path, new: bool) -> list[float]:
    if new:
        make_new(folder)
    began = time.perf_counter()
    post(f"{url}/update_weights_from_disk", {"model_path": str(folder)})
    post(f"{url}/v1/completions", FIRST_TOKEN)
    return [1000 * (time.perf_counter() - began)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pairs", type=int, default=9)
    options = parser.parse_args()
    model, threads = model_folder(options.model), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HOME"] = scratch  # Where the files' hashes are kept.
        folder = shutil.copytree(model, Path(scratch, "weights"))
        flags = ("--updates-dir", scratch)
        print("| Milliseconds | Update | Start | Ratio |\n|---|---|---|---|")
        with served(folder, threads, *flags, router_flags=flags) as server:
            post(f"{server.url}/v1/completions", FIRST_TOKEN)
            for name, new in (("New files", True), ("Files that were hashed before", False)):
                (times,) = alternate(
                    partial(time_update, server.url, folder, new),
                    partial(time_start, folder, threads, new),
                    options.pairs,
                )
                print(f"| {name} | {times.summary()} |", flush=True)


if __name__ == "__main__":
    main()
