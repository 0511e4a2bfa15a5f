"""The table that ends a run, and how a step adds to it."""

import re
from dataclasses import dataclass

FIGURE = "figure: "  # Starts each line of a log that belongs in the table.
# How pytest and GoogleTest name a test that did not pass.
NOT_PASSED = re.compile(r"^(?:\[ +)?(FAILED|ERROR|SKIPPED)(?: +\])? (.*)", re.M)


@dataclass
class Outcome:
    name: str
    verdict: str
    seconds: float = 0
    log: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def show(name: str, value: str) -> None:
    # pytest may have left a line unfinished.
    print(f"\n{FIGURE}{name} | {value}", flush=True)


def rows_of(outcome: Outcome) -> list[str]:
    figures = re.findall(rf"^{FIGURE}(.*)", outcome.log, re.M)
    tests = [
        f"{what[:200].replace('|', '/')} | {how.lower()}"
        for how, what in NOT_PASSED.findall(outcome.log)
    ]
    return [
        f"| **{outcome.name}** | {outcome.verdict} | {outcome.seconds:.0f} |",
        *(f"| {row} | |" for row in dict.fromkeys([*figures, *tests])),
    ]


def table(outcomes: list[Outcome]) -> str:
    rows = [row for outcome in outcomes for row in rows_of(outcome)]
    return "\n".join(["| Step | Result | Seconds |", "|---|---|---|", *rows])
