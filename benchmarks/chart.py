"""Draws docs/speed.svg from the tables of the manual, so that each figure is written only there.

python benchmarks/chart.py
"""

import math
import re
import statistics
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS / "speed.svg"
SUITES = {
    "founding": "Named fusions",
    "programs": "NumPy programs",
    "held_out": "Held-out programs",
    "sweep": "Sweep of features and shapes",
}
TABLES = [
    # A title, the page, how its table's heading starts, and the one column to take, if not all.
    ("Training ops", "performance.md", "Family", None),
    ("Optimiser steps", "performance.md", "Optimiser step", None),
    ("Pretrained ONNX models", "performance.md", "Batch x length", None),
    ("Unseen models, ONNX", "torch.md", "Model", "ONNX"),
    ("Unseen models, torch training", "torch.md", "Model", "Training"),
    ("Unseen models, torch inference", "torch.md", "Model", "Inference"),
]
WIDTH, LEFT, RIGHT, TOP, ROW = 760, 230, 30, 64, 28
TICKS = 0.25, 0.5, 1, 2, 4, 8
INK, FAINT, BAR, MARK = "#24292f", "#d0d7de", "#2f6fba", "#c2410c"


def table(page, heading):
    """Returns the rows of cells of a table in the manual, the heading first."""
    found = re.search(rf"^\| {heading}\b.*\n(\|.*\n)+", (DOCS / page).read_text(), re.M)
    head, _, *rows = (line[1:-1].split("|") for line in found[0].splitlines())
    return [[cell.strip() for cell in row] for row in (head, *rows)]


def ratios(cells):
    return [float(each) for each in re.findall(r"([\d.]+)x(?!\w)", " ".join(cells))]


def groups():
    """Yields each group's title, geometric mean and worst case."""
    head, *rows = table("performance.md", "Suite")
    for row in rows:
        mean, worst = ratios(row[head.index(column)] for column in ("All", "Worst"))
        yield SUITES[row[0].split("`")[1]], mean, worst
    for title, page, heading, column in TABLES:
        head, *rows = table(page, heading)
        cases = [
            x for row in rows for x in ratios([row[head.index(column)]] if column else row[1:])
        ]
        yield title, statistics.geometric_mean(cases), min(cases)


def position(ratio):
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    assert 0 <= share <= 1, f"{ratio} is off the axis"
    return round(LEFT + share * (WIDTH - LEFT - RIGHT))


def text(x, y, words, anchor="start", color=INK):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(words)}</text>'


def chart():
    rows = list(groups())
    bottom, level = TOP + ROW * len(rows), position(1)
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 34}" fill="#fff"/>',
        text(16, 24, "Speed against the fastest peer in each case, on two CPU cores"),
        text(16, 44, "Bars: geometric mean", color=BAR),
        text(LEFT, 44, "Dots: worst case", color=MARK),
    ]
    for tick in TICKS:
        x, color = position(tick), INK if tick == 1 else FAINT
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom + 4}" stroke="{color}"/>')
        parts.append(text(x, bottom + 22, f"{tick}x", "middle"))
    for number, (title, mean, worst) in enumerate(rows):
        y, end = TOP + ROW * number + ROW // 2, position(mean)
        parts += [
            text(LEFT - 12, y + 5, title, "end"),
            f'<path d="M{level} {y}H{end}" stroke="{BAR}" stroke-width="16"/>',
            f'<circle cx="{position(worst)}" cy="{y}" r="4" fill="{MARK}" stroke="#fff"/>',
            text(max(end, level) + 8, y + 5, f"{mean:.2f}x"),
        ]
    size = f'width="{WIDTH}" height="{bottom + 34}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart())
