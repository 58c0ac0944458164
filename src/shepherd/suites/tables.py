"""Reading rows from JSONL, JSON and CSV files, as people save them."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from shepherd.suites.example import SuiteError
from shepherd.trace.layout import PathLike

Cells = Iterator[tuple[str, Mapping[str, Any]]]
"""For each row, where it stands in its file, and its cells by their headings."""
_HEADER_WITHIN = 50
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")


class Record(dict[str, Any]):
    """A row of a data file. `origin` names the file and the row, for error messages."""

    origin = ""


def _normalized(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def _read_text(path: Path) -> str:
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
    """The JSON values that follow one another in a text, so that JSON and JSONL are read alike."""
    decoder, non_space = json.JSONDecoder(), re.compile(r"\S")
    end, line = 0, 1
    while found := non_space.search(text, end):
        start = found.start()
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
    """The rows may be in an object's lists. With several, as in {"train": [], "test": []}, each is a split."""
    for place, value in _json_values(path, text):
        lists = {"": value} if isinstance(value, list) else {}
        if isinstance(value, dict) and not set(map(_normalized, value)) & set(wanted):
            lists = {key: each for key, each in value.items() if isinstance(each, list)}
        rows = [
            (f"{key} item {n}".lstrip(), key, row) for key in lists for n, row in enumerate(lists[key], 1)
        ]
        for where, key, row in rows if rows or value == [] else [(place, "", value)]:
            if not isinstance(row, dict):
                raise SuiteError(f"{path}, {where} is {json.dumps(row):.40}. Each row has to be an object.")
            yield where, {**row, "split": key} if rows and len(lists) > 1 else row


def _trim_unquoted(text: str, delimiter: str) -> str:
    """Remove the padding around cells. `csv` cannot, since it does not tell which cells were in quotation marks."""
    separator = re.escape(delimiter)
    cell = rf'(?:[^\S\n{separator}]*+(?P<quoted>"(?:[^"]++|"")*+"))?(?P<rest>[^\n{separator}]*)'

    return re.sub(
        cell, lambda m: m["quoted"] + m["rest"].rstrip() if m["quoted"] else m["rest"].strip(), text
    )


def _numbered_rows(path: Path, text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, numbered as a spreadsheet would number them."""
    number, reader = 0, csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    try:
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip():
                yield number, cells
    except csv.Error as error:
        cause = f"{path}, row {number + 1} has a misplaced quotation mark ({error})."
        raise SuiteError(cause, hint="Correct it.") from None


def _table(path: Path, text: str, wanted: Collection[str]) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and the rows from the header on: the first row that names the most wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    ranks = {
        (number, delimiter): (len(set(wanted) & set(map(_normalized, cells))), -number, len(cells))
        for delimiter in ",;\t|"
        for number, cells in islice(_numbered_rows(path, text, delimiter), _HEADER_WITHIN)
    }
    header, delimiter = max(ranks, key=ranks.__getitem__, default=(0, ","))
    text = _trim_unquoted(text, delimiter)
    try:
        rows = list(_numbered_rows(path, text, delimiter, strict=True))
    except SuiteError:
        if delimiter != "\t":
            raise
        rows = list(
            _numbered_rows(path, text, delimiter, quoting=csv.QUOTE_NONE)
        )  # Plain TSV quotes nothing.
    return delimiter, [row for row in rows if row[0] >= header]


def _csv_rows(path: Path, text: str, wanted: Collection[str]) -> Cells:
    delimiter, rows = _table(path, text, wanted)
    first, header = (rows[0][0], list(map(str.strip, rows[0][1]))) if rows else (0, [])
    if twice := [name for name in wanted if list(map(_normalized, header)).count(name) > 1]:
        raise SuiteError(f"{path}, row {first} has two columns called {twice[0]}.", hint="Rename one.")
    for number, cells in rows[1:]:
        where = f"{path}, row {number}"
        if list(map(str.strip, cells)) == header:  # Files that were joined with `cat` have such rows.
            advice = f"If it is data, change the letter case of a heading in row {first}."
            warnings.warn(f"{where} repeats the header, so it is left out. {advice}", stacklevel=1)
            continue
        if "".join(cells[len(header) :]).strip():
            advice = f"Put quotation marks around text that holds {delimiter!r}."
            raise SuiteError(f"{where} has more cells than the header's {len(header)}.", hint=advice)
        row = {heading: cell for heading, cell in zip_longest(header, cells, fillvalue="") if heading}
        for heading, cell in row.items():
            if delimiter == ";" and _normalized(heading) in wanted and _DECIMAL_COMMA.fullmatch(cell.strip()):
                raise SuiteError(f"{where} has the number {cell}.", hint="Write it as in 1234.5.")
        yield f"row {number}", row


def _parsed_cell(row: Record, name: str) -> Any:
    """The JSON value in a cell. Spreadsheets write true and false in capitals."""
    text = row[name].strip()
    try:
        return json.loads(text.lower() if text.isalpha() else text)
    except ValueError:
        raise SuiteError(
            f"{row.origin} has {row[name]!r:.40} for {name}.", hint="Write that as JSON."
        ) from None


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
    path = Path(os.fsdecode(file))
    text = _read_text(path)
    columns = columns or {}
    names = {_normalized(columns.get(name, name)): name for name in (*columns, *optional, *required)}
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(
        ("{", "[{", "[\n")
    )
    reader = _json_rows if is_json else _csv_rows
    rows = []
    for place, cells in reader(path, text, names):
        row = Record({_normalized(heading): value for heading, value in cells.items()})
        row.update({name: row.pop(heading) for heading, name in names.items() if heading in row})
        row.origin = f"{path}, {place}"
        for name in (*required, *optional):
            if name in required and name not in row:
                raise SuiteError(
                    f"{row.origin} has no column {name}. It has: {', '.join(cells):.300}.",
                    hint=f"Rename one, or give --column {name}=HEADING.",
                )
            value = row.get(name)
            is_text_to_parse = name in structured and isinstance(value, str)
            if value in (None, "") or (is_text_to_parse and row[name].isspace()):
                if name in required:
                    raise SuiteError(f"{row.origin} has nothing for {name}. Fill it in, or remove that row.")
                row.pop(name, None)
            elif is_text_to_parse:
                row[name] = _parsed_cell(row, name)
        rows.append(row)
    if not rows:
        raise SuiteError(
            f"{path} has no rows.", hint=f"Give a JSONL, JSON or CSV file with {', '.join(required)}."
        )
    return rows
