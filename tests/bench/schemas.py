"""Measures how many real JSON schemas are accepted, how fast, and whether invalid values pass.

Takes checkouts of guidance-ai/jsonschemabench and json-schema-org/JSON-Schema-Test-Suite. Each
instance is fed to the grammar token by token, as a model would write it, and is then checked as a
whole output. Exits with 1 if an invalid one gets through both.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.measure import BUILD, DEFAULT_MODEL, model_folder

DRIVER = BUILD / "testbin/grammar_driver"
DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft6": "http://json-schema.org/draft-06/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


@dataclass
class Case:
    name: str
    schema: Any
    instances: list[dict[str, Any]]  # Each has `data`, and says whether that is `valid`.


def bench_cases(folder: Path, count: int, seed: int) -> Iterator[Case]:
    """Draws from the benchmark's schemas. Their instances are in its maskbench folder."""
    paths = sorted(folder.glob("data/*/*.json"))
    for path in random.Random(seed).sample(paths, min(count, len(paths))):
        name = f"{path.parent.name}---{path.name}"
        twin = folder / "maskbench/data" / name
        instances = json.loads(twin.read_text()).get("tests", []) if twin.exists() else []
        yield Case(name, json.loads(path.read_text()), instances)


def suite_cases(folder: Path, files: str) -> Iterator[Case]:
    for draft, uri in DRAFTS.items():
        for path in sorted((folder / "tests" / draft).glob(files)):
            for group in json.loads(path.read_text()):
                schema = group["schema"]
                if isinstance(schema, dict):  # The suite names the draft by its folder.
                    schema = {"$schema": uri, **schema}
                yield Case(f"{draft}/{path.name}: {group['description']}", schema, group["tests"])


@dataclass
class Tally:
    schemas: int = 0
    cpu_ms: list[float] = field(default_factory=list)  # For each schema that is accepted.
    valid: int = 0
    valid_generated: int = 0  # The grammar allows it as it is written, and the check passes it.
    invalid: int = 0
    invalid_stopped_at_end: int = 0
    invalid_passed: int = 0
    notes: list[str] = field(default_factory=list)

    def add(self, case: Case, answer: dict[str, Any]) -> None:
        self.schemas += 1
        if "error" in answer:
            self.notes.append(f"refused: {case.name}: {answer['error']}")
            return
        self.cpu_ms.append(answer["compile_cpu_ms"])
        for index, instance in enumerate(case.instances):
            matches, fault = answer["matches"][index], answer["checks"][index]
            if instance["valid"]:
                self.valid += 1
                self.valid_generated += matches and not fault
                if fault:
                    self.notes.append(f"valid, but fails the check: {case.name} #{index}: {fault}")
                continue
            self.invalid += 1
            self.invalid_stopped_at_end += matches and bool(fault)
            if not fault:
                self.invalid_passed += matches
                verdict = "PASSES" if matches else "only the grammar stops it"
                self.notes.append(f"invalid, but {verdict}: {case.name} #{index}")

    def report(self) -> str:
        times = sorted(self.cpu_ms)
        return (
            f"  accepted: {len(times)} of {self.schemas} schemas\n"
            f"  compile, ms of CPU: median {statistics.median(times):.1f}, "
            f"90th percentile {times[len(times) * 9 // 10]:.0f}, most {times[-1]:.0f}\n"
            f"  invalid instances: {self.invalid_passed} of {self.invalid} pass; "
            f"{self.invalid_stopped_at_end} are stopped only by the check at the end\n"
            f"  valid instances: {self.valid_generated} of {self.valid} can be generated as written"
        )


def measure(cases: Iterator[Case], model: Path) -> Tally:
    tally = Tally()
    pipe = subprocess.PIPE
    with subprocess.Popen([DRIVER, model, "0"], stdin=pipe, stdout=pipe, text=True) as driver:
        assert driver.stdin and driver.stdout
        for case in cases:
            texts = [json.dumps(one["data"], ensure_ascii=False) for one in case.instances]
            # A lone surrogate can be written only as an escape.
            texts = [text.encode(errors="backslashreplace").decode() for text in texts]
            request = {"json_schema": case.schema, "texts": texts, "timed": True}
            print(json.dumps(request), file=driver.stdin, flush=True)
            line = driver.stdout.readline()
            if not line:
                sys.exit(f"the driver died on {case.name}")
            tally.add(case, json.loads(line))
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=Path, help="the folder of JSONSchemaBench")
    parser.add_argument("--suite", type=Path, help="the folder of the JSON Schema Test Suite")
    parser.add_argument("--count", type=int, default=1000, help="schemas to draw from --bench")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose vocabulary to use")
    parser.add_argument("--verbose", action="store_true", help="list refusals and disagreements")
    args = parser.parse_args()
    sets = {}
    if args.bench:
        sets["JSONSchemaBench"] = bench_cases(args.bench, args.count, args.seed)
    if args.suite:
        sets["Test Suite, required"] = suite_cases(args.suite, "*.json")
        sets["Test Suite, optional"] = suite_cases(args.suite, "optional/**/*.json")
    if not sets:
        parser.error("give --bench, --suite or both")
    passed = 0
    for title, cases in sets.items():
        tally = measure(cases, model_folder(args.model))
        notes = [note for note in tally.notes if args.verbose or "PASSES" in note]
        print(title, tally.report(), *notes, sep="\n", flush=True)
        passed += tally.invalid_passed
    sys.exit(1 if passed else 0)


if __name__ == "__main__":
    main()
