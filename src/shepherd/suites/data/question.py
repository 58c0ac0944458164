"""What the data sets have in common: an example is a row, and the agent's result is what is scored."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, ClassVar

from shepherd.meta.cases import ending, name_for
from shepherd.runtime.isolated.task import load_task
from shepherd.runtime.scope import Scope
from shepherd.runtime.task import Task
from shepherd.suites.example import Example, Score, SuiteError
from shepherd.suites.tables import Record, read_rows
from shepherd.trace.layout import PathLike


@dataclass(frozen=True, kw_only=True)
class Question(Example):
    data: dict[str, Any]
    origin: str = field(default="", repr=False)

    @asynccontextmanager
    async def prepared(self, scope: Scope) -> AsyncIterator[tuple[Example, Scope]]:
        yield self, scope

    async def check(self, scratch: Scope) -> Score:
        end = ending(scratch.head)
        return (
            Score(0, output="There was no result.") if end is None else await self.score(end.result, scratch)
        )

    @abstractmethod
    async def score(self, result: Any, scratch: Scope) -> Score: ...


class DataSuite:
    """The rows of a JSONL, JSON or CSV file. `columns` gives the heading of a field, if that is not its name."""

    name: ClassVar[str]
    _question: ClassVar[type[Question]]
    _required: ClassVar[Sequence[str]]
    """The columns that every row needs. The first is the instruction."""
    _optional: ClassVar[Sequence[str]] = ()
    _structured: ClassVar[Sequence[str]] = ()

    def __init__(self, file: PathLike, *, columns: Mapping[str, str] | None = None) -> None:
        self.file = file
        self._columns = columns

    def workflow(self) -> Task:
        """The suite's baseline workflow."""
        source = resources.files("shepherd.suites.data.workflows").joinpath(f"{self.name}_flow.py")
        return load_task(source.read_text(), "solve")

    def _fields(self, row: Record) -> dict[str, Any]:
        """Further fields of a row's question. Raises ValueError, LookupError or TypeError for a malformed row."""
        return {}

    def examples(self) -> list[Example]:
        found: list[Example] = []
        for row in read_rows(
            self.file,
            self._required,
            optional=self._optional,
            structured=self._structured,
            columns=self._columns,
        ):
            try:
                fields = {"instruction": str(row[self._required[0]]), "data": dict(row), **self._fields(row)}
            except (ValueError, LookupError, TypeError) as error:
                raise SuiteError(
                    f"{row.origin} is not in {self.name}'s format: {error}.", hint="Correct it."
                ) from None
            found.append(
                self._question(name=name_for({"": fields["instruction"]}), origin=row.origin, **fields)
            )
        return found
