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
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from bench.measure import DEFAULT_MODEL, Server, alternate, model_folder, served

WIDE_VOCABULARY = 150_000
OUTPUT_TOKENS = 96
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
POLICIES: dict[str, dict[str, Any]] = {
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


def decode(server: Server, fields: dict[str, Any], seeds: "itertools.count[int]") -> tuple[float]:
    body = {"prompt": "People:\n", "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, **fields}
    data = json.dumps({**body, "seed": next(seeds)}).encode()
    request = urllib.request.Request(f"{server.url}/v1/completions", data)
    request.add_header("Content-Type", "application/json")
    start = time.perf_counter()
    with urllib.request.urlopen(request) as reply:
        tokens = json.load(reply)["usage"]["completion_tokens"]
    return (tokens / (time.perf_counter() - start),)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    options = parser.parse_args()

    source = model_folder(options.model)
    print("| Tokens/s | Vocabulary | Policy | Greedy | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (source, widen(source, Path(scratch) / "wide")):
            size = json.loads((folder / "config.json").read_text())["vocab_size"]
            with served(folder, options.threads) as server:
                greedy = partial(decode, server, {"temperature": 0}, itertools.count())
                for name, fields in POLICIES.items():
                    if options.only not in name:
                        continue
                    policy = partial(decode, server, fields, itertools.count())
                    policy()  # Compiles the grammar, which is then cached.
                    (comparison,) = alternate(policy, greedy, options.pairs)
                    print(f"| {name} | {size} | {comparison.summary()} |", flush=True)


if __name__ == "__main__":
    main()
