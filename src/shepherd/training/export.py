"""A batch's sequences in the forms that other tools take."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from shepherd.extras import needed
from shepherd.meta.treerl import Sequence
from shepherd.trace.layout import PathLike


def to_tinker(sequences: Iterable[Sequence]) -> list[Any]:
    """Datums for the losses `importance_sampling` and `ppo`."""
    tinker = needed("tinker", "tinker")

    def targets(values: list[Any], dtype: str) -> Any:
        return tinker.TensorData(data=values[1:], dtype=dtype, shape=[len(values) - 1])

    return [
        tinker.Datum(
            model_input=tinker.ModelInput.from_ints(each.tokens[:-1]),
            loss_fn_inputs={
                "target_tokens": targets(each.tokens, "int64"),
                "logprobs": targets(each.logprobs, "float32"),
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
