"""Decode speed under each sampling policy and constraint, as a share of greedy decoding's.

It runs the model as it is, and again with its vocabulary widened to 150,000 tokens.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from bench.measure import DEFAULT_MODEL, Server, alternate, model_folder, served

WIDE_VOCABULARY = 150_000
# A shared machine's speed drifts within a second, so the two sides of a pair take short turns.
OUTPUT_TOKENS = 24
TURNS = 4
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "bio": {"type": "string"},
    },
    "required": ["name", "age", "bio"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20}
GREEDY = {"temperature": 0}
POLICIES: dict[str, dict[str, Any]] = {
    "Greedy again, to show the noise": GREEDY,
    "Temperature 1": {},
    "Top-k, top-p and min-p": {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
    "Top-p alone": {"top_p": 0.95},
    "Penalties and bias": {"repeat_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {"9": 1}},
    "Mirostat": {"mirostat": 2},
    "JSON schema": {"json_schema": PEOPLE},
    "Regular expression": {"regex": r"([A-Z][a-z]+( [a-z]+)*[.] )+!"},
    "EBNF": {"grammar": 'root ::= ("- " [A-Za-z ,]+ "\\n"){50}'},
    "Mirostat in a JSON schema": {"mirostat": 2, "json_schema": PEOPLE},
}


def widen(source: Path, folder: Path) -> Path:
    """Copies a model with tied embeddings, adding tokens that each join two of its words."""
    shutil.copytree(source, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    words = [word for word in vocabulary if word.isalpha() and len(word) <= 5]
    rng = random.Random(0)
    while len(vocabulary) < WIDE_VOCABULARY:
        vocabulary.setdefault("".join(rng.choices(words, k=2)), len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    weights = load_file(source / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    torch.manual_seed(0)
    parents = torch.randint(len(table), (2, WIDE_VOCABULARY - len(table)))
    weights["model.embed_tokens.weight"] = torch.cat([table, table[parents].mean(0)])
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": WIDE_VOCABULARY}))
    return folder


def decode(server: Server, fields: dict[str, Any], seeds: Iterator[int]) -> tuple[float]:
    body = {"prompt": "People:\n", "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, **fields}
    data = json.dumps({**body, "seed": next(seeds)}).encode()
    request = urllib.request.Request(f"{server.url}/v1/completions", data)
    request.add_header("Content-Type", "application/json")
    start = time.perf_counter()
    with urllib.request.urlopen(request) as reply:
        tokens = json.load(reply)["usage"]["completion_tokens"]
    return (tokens / (time.perf_counter() - start),)


def decode_beside(server: Server, fields: dict[str, Any], seeds: Iterator[int]) -> tuple[float]:
    """The speed of a greedy request while another, with `fields`, shares its passes."""
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(decode, server, fields, seeds)
        rate = decode(server, GREEDY, itertools.count())
        neighbour.result()
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    options = parser.parse_args()

    rows = [(name, decode, fields) for name, fields in POLICIES.items()]
    rows.append(("Greedy beside a JSON schema", decode_beside, POLICIES["JSON schema"]))
    source = model_folder(options.model)
    print("| Tokens/s | Vocabulary | Policy | Greedy | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (source, widen(source, Path(scratch) / "wide")):
            size = json.loads((folder / "config.json").read_text())["vocab_size"]
            with served(folder, options.threads) as server:
                for name, run, fields in rows:
                    if options.only not in name:
                        continue
                    policy = partial(run, server, fields, itertools.count())
                    greedy = partial(run, server, GREEDY, itertools.count())
                    policy()  # Compiles the grammar, which is then cached.
                    (comparison,) = alternate(policy, greedy, options.pairs * TURNS)
                    print(f"| {name} | {size} | {comparison.pooled(TURNS).summary()} |", flush=True)


if __name__ == "__main__":
    main()
