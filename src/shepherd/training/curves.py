"""A plot of training runs, against the tokens that they generated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from shepherd.extras import needed
from shepherd.training.directory import Figures

_PANELS = {"reward": "Mean reward of the roots", "held_out": "Held-out reward"}


def plot(runs: Mapping[str, Sequence[Sequence[Figures]]], file: Path) -> None:
    """Each label has a colour, and a line for each of its runs."""
    figure = needed("matplotlib.figure", "train").Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
        for colour, (label, histories) in enumerate(runs.items()):
            for number, history in enumerate(histories):
                points = [(each["tokens"] / 1000, each[key]) for each in history if each.get(key) is not None]
                style = {
                    "color": f"C{colour}",
                    "marker": ".",
                    "linewidth": 1,
                    "label": "" if number else label,
                }
                axes.plot([x for x, _ in points], [y for _, y in points], **style)
        axes.set(title=title, xlabel="Generated tokens, in thousands")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)
