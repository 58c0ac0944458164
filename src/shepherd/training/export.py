"""A batch's sequences in the forms that other tools take."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any

from shepherd.extras import needed
from shepherd.meta.treerl import Sequence
from shepherd.trace.layout import PathLike


def to_tinker(sequences: Iterable[Sequence], policy: Any = None) -> list[Any]:
    """Datums for the losses `importance_sampling` and `ppo`.

    Those weigh a token by its probability over the recorded one. For a suggested reply that ratio has to be 1, so its
    logprobs are asked of `policy`, a sampling client with the weights that are to be trained.
    """
    tinker = needed("tinker", "tinker")

    def logprobs(sequence: Sequence) -> list[float]:
        if not any(sequence.off_policy):
            return sequence.logprobs
        if policy is None:
            warnings.warn(
                "Suggested replies will get almost no weight. Give to_tinker the policy.", stacklevel=3
            )
            return sequence.logprobs
        own = policy.compute_logprobs(tinker.ModelInput.from_ints(sequence.tokens)).result()
        columns = zip(own, sequence.logprobs, sequence.off_policy, strict=True)
        return [now if is_suggested else then for now, then, is_suggested in columns]

    def targets(values: list[Any], dtype: str) -> Any:
        return tinker.TensorData(data=values[1:], dtype=dtype, shape=[len(values) - 1])

    return [
        tinker.Datum(
            model_input=tinker.ModelInput.from_ints(each.tokens[:-1]),
            loss_fn_inputs={
                "target_tokens": targets(each.tokens, "int64"),
                "logprobs": targets(logprobs(each), "float32"),
                "advantages": targets(each.advantages, "float32"),
            },
        )
        for each in sequences
    ]


def to_parquet(sequences: Iterable[Sequence], file: PathLike) -> None:
    """A row for each sequence, and a column for each of its fields."""
    arrow = needed("pyarrow", "train")
    scalars = {"task": "string", "root": "int32", "branch": "int32", "commit": "string", "reward": "float64"}
    lists = {
        "tokens": "int32",
        "mask": "int8",
        "logprobs": "float32",
        "advantages": "float32",
        "off_policy": "int8",
    }
    schema = arrow.schema(
        [*scalars.items(), *((name, arrow.list_(arrow.type_for_alias(kind))) for name, kind in lists.items())]
    )
    table = arrow.Table.from_pylist([vars(each) for each in sequences], schema)
    needed("pyarrow.parquet", "train").write_table(table, os.fsdecode(file))
