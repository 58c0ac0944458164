"""Sending each step's figures to TensorBoard, or to Weights & Biases."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shepherd.extras import needed
from shepherd.meta.validation import key_of
from shepherd.training.directory import Figures


def _numbers(figures: Figures) -> dict[str, float]:
    return {
        name: value for name, value in figures.items() if name != "step" and isinstance(value, int | float)
    }


@contextmanager
def dashboard(
    name: str | None, directory: Path, config: dict[str, Any], step: int
) -> Iterator[Callable[[Figures], None]]:
    """`step` is the first that is to come. A run that is carried on keeps its curves."""
    if name == "wandb":
        wandb = needed("wandb", how="Install it with: pip install wandb")
        id = key_of((str(directory.resolve()), config))[:16]
        with wandb.init(id=id, name=directory.name, dir=directory, config=config, resume="allow") as run:
            yield lambda figures: run.log(_numbers(figures), step=figures["step"])
    elif name == "tensorboard" or (name is None and find_spec("tensorboardX")):
        library = needed("tensorboardX", "train")
        writer = library.SummaryWriter(
            str(directory / "tensorboard"), purge_step=step, filename_suffix=f".{step}"
        )

        def write(figures: Figures) -> None:
            for tag, value in _numbers(figures).items():
                writer.add_scalar(tag, value, figures["step"])
            writer.flush()

        with closing(writer):
            yield write
    else:
        yield lambda figures: None
