"""Draws docs/forks.png from the table in docs/benchmarks.md. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def milliseconds(pattern: str) -> float:
    found = re.search(pattern + r"([\d,.]+) ms", (DOCS / "benchmarks.md").read_text())
    assert found, pattern
    return float(found[1].replace(",", ""))


bars = {
    "Fork: Shepherd": milliseconds(r"\| Fork at the head \| "),
    "Fork: Docker": milliseconds(r"\| Fork at the head \|.*Docker: "),
    "Revert: Shepherd": milliseconds(r"\| Revert \| "),
    "Revert: Docker": milliseconds(r"\| Revert \|.*Docker: "),
}
figure = Figure(figsize=(8, 2.1), layout="constrained")
axes = figure.subplots()
colours = ["#0b66c9" if name.endswith("Shepherd") else "#a9b0bb" for name in bars]
axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%g ms", padding=4)
axes.invert_yaxis()
axes.margins(x=0.12)
axes.set_xlabel("Median milliseconds until the first command has answered")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "forks.png", dpi=110)
