"""What each drafter gains or costs, against a server that has none.

Without a DSpark folder it measures just --draft-model, on chat and code. That run is shorter, so
that a larger model takes minutes.
"""

import argparse
import itertools
import json
import os
import shutil
import tempfile
import time
import tomllib
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from bench.measure import DEFAULT_MODEL, Server, alternate, model_folder, served, started

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
LONGEST = 128
OPEN_ENDED_TOKENS = 48
STREAMS = 32
STREAM_TOKENS = 16
TURNS = 3  # Timings drift within seconds, so the two sides of a pair take short turns.


@dataclass
class Workload:
    prompts: dict[str, list[str]]
    rows: list[tuple[str, str]]  # A drafter, and a kind of prompt or the many streams.
    rounds_of: str  # The drafter whose tokens a round are counted.
    rounds_tokens: int
    pairs: int
    turns: int


def all_drafters(pairs: int) -> Workload:
    rows = [("n-gram", kind) for kind in ("editing", "extraction")]
    rows += [(name, "chat") for name in ("n-gram", "Draft model", "DSpark", "DSpark, spoiled")]
    rows += [("DSpark", "code"), ("DSpark", "maths")]
    rows += [(name, f"{STREAMS} streams") for name in ("n-gram", "Draft model", "DSpark")]
    return Workload(PROMPTS, rows, "DSpark", LONGEST, pairs, TURNS)


def draft_model_alone(pairs: int) -> Workload:
    prompts = {kind: PROMPTS[kind][:pairs] for kind in ("chat", "code")}
    rows = [("Draft model", kind) for kind in prompts]
    return Workload(prompts, rows, "Draft model", OPEN_ENDED_TOKENS, pairs, turns=1)


@dataclass
class Answer:
    text: str
    tokens: int
    accepted: int
    decoding_seconds: float  # From the first token on.

    def loops(self) -> bool:
        words = self.text.split()
        runs = Counter(tuple(words[at : at + 5]) for at in range(len(words) - 4))
        return max(runs.values(), default=0) >= 3


def ask(server: Server, prompt: str, max_tokens: int, **fields: Any) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
    data = json.dumps(body | fields).encode()
    with urllib.request.urlopen(f"{server.url}/v1/chat/completions", data) as reply:
        events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    *chunks, last = (json.loads(line.removeprefix(b"data: ")) for _, line in events)
    return Answer(
        "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks),
        last["usage"]["completion_tokens"],
        last["usage"].get("completion_tokens_details", {}).get("accepted_prediction_tokens", 0),
        events[-1][0] - events[0][0],
    )


def ask_all(server: Server, prompts: list[str], max_tokens: int, **fields: Any) -> list[Answer]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(partial(ask, server, max_tokens=max_tokens, **fields), prompts))


def one_stream(server: Server, prompts: Iterator[str], max_tokens: int) -> tuple[float]:
    answer = ask(server, next(prompts), max_tokens)
    return ((answer.tokens - 1) / answer.decoding_seconds,)


def many_streams(server: Server, prompts: list[str]) -> tuple[float]:
    start = time.perf_counter()
    tokens = sum(answer.tokens for answer in ask_all(server, prompts, STREAM_TOKENS))
    return (tokens / (time.perf_counter() - start),)


def report_rounds(server: Server, workload: Workload) -> None:
    print("| Prompts | Temperature | Answers counted | Tokens a round |\n|---|---|---|---|")
    kinds = [kind for kind in ("chat", "code", "maths") if kind in workload.prompts]
    for kind, temperature in itertools.product(kinds, (0, 0.7)):
        fields = {"temperature": temperature, "speculate": True}
        answers = ask_all(server, workload.prompts[kind], workload.rounds_tokens, **fields)
        kept = [answer for answer in answers if not answer.loops()]
        tokens = sum(answer.tokens - 1 for answer in kept)  # The first comes with the prompt.
        rounds = tokens - sum(answer.accepted for answer in kept)
        cells = f"{kind} | {temperature} | {len(kept)} of {len(answers)} | {tokens / rounds:.2f}"
        print(f"| {cells} |", flush=True)


def first_layers(source: Path, folder: Path, layers: int) -> Path:
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": layers}))
    return folder


def spoil(drafter: Path, folder: Path) -> Path:
    """A copy that proposes the wrong tokens, and is as sure of them as before."""
    shutil.copytree(drafter, folder)
    weights = load_file(drafter / "model.safetensors")
    for name in ("lm_head.weight", "markov_head.markov_w2.weight"):
        weights[name] = torch.roll(weights[name], 1, 0)
    save_file(weights, folder / "model.safetensors")
    return folder


def report_speeds(servers: dict[str, Server], plain: Server, workload: Workload, only: str) -> None:
    print("\n| Drafter | Workload | Tokens/s | Plain | Ratio |\n|---|---|---|---|---|")
    for name, kind in workload.rows:
        if only not in f"{name} {kind}":
            continue
        sides = (servers[name], plain)
        if kind in workload.prompts:
            prompts = workload.prompts[kind]
            copies = kind in ("editing", "extraction")
            length = LONGEST if copies else OPEN_ENDED_TOKENS
            answers = [ask_all(server, prompts, length) for server in sides]
            if [answer.text for answer in answers[0]] != [answer.text for answer in answers[1]]:
                raise SystemExit(f"error: {name} changed an answer")
            kept = [p for p, a in zip(prompts, answers[0], strict=True) if not a.loops()]
            runs = [partial(one_stream, side, itertools.cycle(kept), length) for side in sides]
            kind, turns = f"{kind}, {len(kept)} prompts", 1 if copies else workload.turns
        else:
            prompts = (PROMPTS["chat"] + PROMPTS["code"] + PROMPTS["maths"])[:STREAMS]
            runs, turns = [partial(many_streams, side, prompts) for side in sides], 2
            for run in runs:
                run()  # Fills the prefix cache.
        (comparison,) = alternate(runs[0], runs[1], workload.pairs * turns)
        print(f"| {name} | {kind} | {comparison.pooled(turns).summary()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dspark", type=Path, nargs="?", help="a drafter with a head of its own")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-model", help="default: the model's first four layers")
    parser.add_argument("--pairs", type=int, help="default: 15, or 6 without a DSpark folder")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", default="", help="'rounds', or part of the names of rows")
    options = parser.parse_args()
    if options.dspark:
        workload = all_drafters(options.pairs or 15)
    elif options.draft_model:
        workload = draft_model_alone(options.pairs or 6)
    else:
        parser.error("name a DSpark folder, or a --draft-model")

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = model_folder(options.model)
        if options.draft_model:
            small = model_folder(options.draft_model)
        else:
            small = first_layers(model, scratch / "small", 4)
        _, helper = stack.enter_context(started("tandem-worker", "--model", small, "--threads", 1))

        def serve(*worker_flags: object, router_flags: tuple[str, ...] = ()) -> Server:
            server = served(model, options.threads, *worker_flags, router_flags=router_flags)
            return stack.enter_context(server)

        servers = {"Draft model": serve(router_flags=("--draft-workers", helper["listening"]))}
        if options.dspark:
            servers |= {
                "n-gram": serve(router_flags=("--draft", "ngram")),
                "DSpark": serve("--draft", options.dspark),
                "DSpark, spoiled": serve("--draft", spoil(options.dspark, scratch / "spoiled")),
            }
        if options.only in ("", "rounds"):
            report_rounds(servers[workload.rounds_of], workload)
        report_speeds(servers, serve(), workload, options.only)


if __name__ == "__main__":
    main()
