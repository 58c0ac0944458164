"""Training on trees of rollouts, here or by handing them to another trainer. Needs the `train` extra."""

from shepherd.training.export import to_parquet, to_tinker
from shepherd.training.loop import train
from shepherd.training.settings import Settings

__all__ = ["Settings", "to_parquet", "to_tinker", "train"]
