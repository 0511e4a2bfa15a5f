"""Draws the table that the peer benchmark printed, as it stands in docs/performance.md."""

import argparse
import re
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
WIDTH, LEFT, ROW = 680, 190, 20


@dataclass(frozen=True)
class Bar:
    group: str
    name: str
    low: float
    ratio: float
    high: float


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(title: str, bars: list[Bar]) -> str:
    unit = (WIDTH - LEFT - 60) / max(1, *(bar.high for bar in bars))
    parts, y = [text(10, 22, title, 'font-size="15" font-weight="bold"')], 30
    for group, members in groupby(bars, key=lambda bar: bar.group):
        y += ROW + 6
        parts.append(text(10, y, group, 'font-weight="bold"'))
        for bar in members:
            y += ROW
            low, high = LEFT + bar.low * unit, LEFT + bar.high * unit
            parts += [
                text(20, y, bar.name),
                f'<path d="M{LEFT} {y - 4}h{bar.ratio * unit:.0f}" stroke="#6aa5d8"'
                ' stroke-width="14"/>',
                f'<path d="M{low:.0f} {y - 4}H{high:.0f}" stroke="black" stroke-width="2"/>',
                text(high + 6, y, f"{bar.ratio:.2f}"),
            ]
    parts += [
        f'<path d="M{LEFT + unit:.0f} 40V{y + 10}" stroke="#c33" stroke-dasharray="4"/>',
        text(LEFT + unit, y + 24, "The peer; lines are 95% intervals", 'text-anchor="middle"'),
    ]
    header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 34}"'
        ' font-family="sans-serif" font-size="12">'
    )
    return "\n".join(
        [header, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )


def chart() -> str:
    table = (DOCS / "performance.md").read_text().split("\n## ")[1]
    bars, group = [], ""
    for line in table.splitlines():
        if title := re.match(r"\| \*\*(.*)\*\*", line):
            group = title[1]
        elif row := re.match(r"\| (.*?) \|.* ([\d.]+) \(([\d.]+) to ([\d.]+)\)", line):
            bars.append(Bar(group, row[1], float(row[3]), float(row[2]), float(row[4])))
    return draw("Tandem's speed over the fastest peer's", bars)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    (DOCS / "images/peers.svg").write_text(chart())
