"""Data files, as people save them."""

import csv
import io
from random import Random

import pytest
from helpers import cli, write

from shepherd.suites import SuiteError, divide, read_rows

ROWS = [{"question": 'Où, "là"?\nYes; no', "answer": "1"}, {"question": "b", "answer": "2"}]
CLEAN = 'question,answer\n"Où, ""là""?\nYes; no",1\nb,2\n'
LINES = '{"question": "Où, \\"là\\"?\\nYes; no", "answer": "1"}\n{"question": "b", "answer": "2"}\n'


def read(tmp_path, name, data, **more):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_rows(tmp_path / name, ["question", "answer"], **more)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", 'sep=;\nMy data, 2026;\n;\n Question ;ANSWER;\n"Où, ""là""?\nYes; no";1;\n\n;;\nb; 2\n'),
        ("a.txt", CLEAN.replace(",a", "\ta").replace(",1", "\t1").replace(",2", "\t2").encode("utf-16")),
        ("a.jsonl", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n").replace("answer", "Answer")),
        ("a.json", f"[{LINES.replace('}', '},', 1)}]"),
        ("a", f'{{"version": 1, "data": [{LINES.replace("}", "},", 1)}]}}'),
    ],
)
def test_each_form_reads_as_the_clean_one(tmp_path, name, data):
    assert read(tmp_path, name, data) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "question,answer\na,1\nb, c,2\n", "row 3 has more cells"),
        ("a.csv", "question,answer\na,1\n\nb\n", "row 4 has nothing for answer"),
        ("a.csv", 'question,answer\n"a,1\nb,2\n', "row 2 has a misplaced quotation mark"),
        ("a.csv", 'question,answer\n"a" "b",1\n', "row 2 has a misplaced quotation mark"),
        ("a.csv", "question;answer\na;1,5\n", "row 2 has the number 1,5"),
        ("a.csv", "question,Answer,answer\na,1,2\n", "two columns called answer"),
        ("a.csv", "question,label\na,1\n", "row 2 has no column answer. It has: question, label"),
        ("a.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", LINES + "\n{oops}\n", "line 4 is not valid JSON"),
        ("a.jsonl", LINES + '\n{"question": "c"}', "line 4 has no column answer"),
        ("a.json", "[1]", "item 1 is 1"),
    ],
)
def test_what_cannot_be_read_is_named_by_its_row(tmp_path, name, data, cause):
    with pytest.raises(SuiteError, match=cause):
        read(tmp_path, name, data)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_quoted_cell_keeps_its_spaces_and_a_bare_one_is_trimmed(tmp_path, delimiter):
    data = '" question " ~answer\n"    return x\n"~ 1 \n  " ""a"" ~ b "  ~2\n 5" nail ~" "\n'
    assert read(tmp_path, "a.csv", data.replace("~", delimiter)) == [
        {"question": "    return x\n", "answer": "1"},
        {"question": f' "a" {delimiter} b ', "answer": "2"},
        {"question": '5" nail', "answer": " "},
    ]


def test_whatever_a_csv_writer_quotes_comes_back_exactly(tmp_path):
    random = Random(0)
    for delimiter in ",;\t|":
        texts = ["".join(random.choices(' \t\n",;|a\u00a0', k=random.randint(1, 8))) for _ in range(500)]
        rows = [{"question": text, "answer": "x"} for text in texts]
        writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(rows)
        assert read(tmp_path, "a.csv", file.getvalue()) == rows


def test_a_row_that_repeats_the_header_is_left_out_aloud_and_can_be_kept(tmp_path):
    with pytest.warns(UserWarning, match="row 4 repeats the header.*letter case of a heading in row 1"):
        assert read(tmp_path, "a.csv", CLEAN + CLEAN) == ROWS + ROWS
    assert read(tmp_path, "a.csv", "Question,answer\nquestion,answer\n") == [
        {"question": "question", "answer": "answer"}
    ]


def test_the_command_passes_that_warning_on(project):
    write(project / "flow.py", "import shepherd as sp\n@sp.task\nasync def solve(question: str): return 1\n")
    write(project / "a.csv", "question,answer\na,1\nquestion,answer\nb,2\nc,3\n")
    said = cli(project, "optimize", "flow.py:solve", "--data", "a.csv", "--proposer", "none", status=1).stderr
    assert said.startswith("warning: a.csv, row 3 repeats the header")


def test_columns_can_be_renamed_and_hold_json(tmp_path):
    rows = read(
        tmp_path,
        "a.csv",
        'Q Text,answer\n"[1, 2]",x\n',
        columns={"question": "q_text"},
        structured=["question"],
    )
    assert rows == [{"question": [1, 2], "answer": "x"}]


def test_splits_depend_on_the_seed_alone_or_on_a_column():
    rows = [{"n": n} for n in range(20)]
    splits = divide(rows)
    assert [len(each) for each in splits.values()] == [8, 6, 6]
    assert splits == divide([*reversed(rows), *rows]) != divide(rows, seed=1)
    marked = [{"n": n, "split": mark} for n, mark in enumerate(["Train", "validation", "test", "test"])]
    assert [len(each) for each in divide(marked).values()] == [1, 1, 2]
    with pytest.raises(SuiteError, match="Write train, dev or test"):
        divide([*marked, {"split": "other"}])
