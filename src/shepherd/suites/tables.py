"""Reading rows from JSONL, JSON and CSV files, as people save them."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shepherd.suites.example import SuiteError
from shepherd.trace.layout import PathLike

Cells = Iterator[tuple[str, Mapping[str, Any]]]
_HEADER_WITHIN = 50


class Record(dict[str, Any]):
    """A row, which knows where it is from."""

    origin = ""


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SuiteError(
            f"{path}, line {line} is not UTF-8 text.", hint="Save the file as CSV or JSON in UTF-8."
        ) from None
    except OSError as error:
        raise SuiteError(
            f"Cannot read {path}: {error.strerror}.", hint="Give a JSONL, JSON or CSV file."
        ) from None


def _json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """One value after another, so that JSON and JSONL are one format."""
    decoder, space, end, line = json.JSONDecoder(), re.compile(r"\s*"), 0, 1
    while (gap := space.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise SuiteError(
                f"{path}, line {error.lineno} is not valid JSON: {error.msg}.", hint="Correct it."
            ) from None
        yield f"line {line}", value
        line += text.count("\n", start, end)


def _json_rows(path: Path, text: str, wanted: Collection[str]) -> Cells:
    for place, value in _json_values(path, text):
        rows = [(place, value)]
        if isinstance(value, list):
            rows = [(f"item {number}", each) for number, each in enumerate(value, 1)]
        elif isinstance(value, dict) and not set(map(_plain, value)) & set(wanted):
            lists = {key: each for key, each in value.items() if isinstance(each, list)}
            rows = [
                (
                    f"{key} item {number}",
                    {**each, "split": key} if len(lists) > 1 and isinstance(each, dict) else each,
                )
                for key, listed in lists.items()
                for number, each in enumerate(listed, 1)
            ] or rows
        for where, row in rows:
            if not isinstance(row, dict):
                raise SuiteError(f"{path}, {where} is {json.dumps(row):.40}. Each row has to be an object.")
            yield where, row


def _split(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
        for number, cells in enumerate(reader, 1):
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells
    except csv.Error as error:
        raise SuiteError(
            f"{path}, row {number + 1} has a misplaced quotation mark ({error}).", hint="Correct it."
        ) from None


def _csv_rows(path: Path, text: str, wanted: Collection[str]) -> Cells:
    """The header is the row that names most of the wanted columns. What stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    choices = [
        (len(set(wanted) & set(map(_plain, cells))), -number, len(cells), delimiter)
        for delimiter in ",;\t|"
        for _, (number, cells) in zip(
            range(_HEADER_WITHIN), _split(path, text, delimiter, strict=False), strict=False
        )
    ]
    _, first, _, delimiter = max(choices, key=lambda choice: choice[:3], default=(0, 0, 0, ","))
    header: list[str] = []
    for number, cells in _split(path, text, delimiter, strict=True):
        if number == -first:
            header, named = cells, [_plain(cell) for cell in cells if cell]
            if twice := [name for name in wanted if named.count(name) > 1]:
                raise SuiteError(
                    f"{path}, row {number} has two columns called {twice[0]}.", hint="Rename one."
                )
        elif header and cells != header:
            if any(cells[len(header) :]):
                raise SuiteError(
                    f"{path}, row {number} has more cells than the header's {len(header)}.",
                    hint=f"Put quotation marks around text that holds {delimiter!r}.",
                )
            row = {
                name: cell for name, cell in zip(header, [*cells, *[""] * len(header)], strict=False) if name
            }
            for name, cell in row.items():
                if delimiter == ";" and _plain(name) in wanted and re.fullmatch(r"-?[\d.]+,\d+", cell):
                    raise SuiteError(
                        f"{path}, row {number} has the number {cell}.", hint="Write it as in 1234.5."
                    )
            yield f"row {number}", row


def read_rows(
    file: PathLike,
    required: Sequence[str],
    *,
    optional: Sequence[str] = (),
    structured: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
) -> list[Record]:
    """Headings match in any letter case. `columns` gives a name's heading, if that is another.

    Text in a `structured` column is read as JSON. Columns that were not asked for are kept under lower-case names.
    """
    text, rows = _text(path := Path(os.fsdecode(file))), []
    names = {
        _plain((columns or {}).get(name, name)): name for name in (*(columns or ()), *optional, *required)
    }
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(
        ("{", "[{", "[\n")
    )
    for place, cells in (_json_rows if is_json else _csv_rows)(path, text, names):
        row = Record({_plain(heading): value for heading, value in cells.items()})
        row.update({name: row.pop(heading) for heading, name in names.items() if heading in row})
        row.origin = f"{path}, {place}"
        for name in (*required, *optional):
            if name in required and name not in row:
                raise SuiteError(
                    f"{row.origin} has no column {name}. It has: {', '.join(cells):.300}.",
                    hint=f"Rename one, or give --column {name}=HEADING.",
                )
            if row.get(name) in (None, ""):
                if name in required:
                    raise SuiteError(f"{row.origin} has nothing for {name}. Fill it in, or remove that row.")
                row.pop(name, None)
            elif name in structured and isinstance(row[name], str):
                try:
                    row[name] = json.loads(row[name].lower() if row[name].isalpha() else row[name])
                except ValueError:
                    raise SuiteError(
                        f"{row.origin} has {row[name]!r:.40} for {name}.", hint="Write that as JSON."
                    ) from None
        rows.append(row)
    if not rows:
        raise SuiteError(
            f"{path} has no rows.", hint=f"Give a JSONL, JSON or CSV file with {', '.join(required)}."
        )
    return rows
