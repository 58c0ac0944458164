"""An answer scores the same however its file was saved, and however equal text is encoded."""

import pytest

from shepherd.meta.optimizer.metrics import METRICS
from shepherd.suites import read_rows


@pytest.mark.parametrize(
    ("metric", "result", "answer", "reward"),
    [
        ("exact", "12", "12.0", 1),
        ("exact", "0.50", 0.5, 1),
        ("exact", "10", "1", 0),
        ("exact", "1.10.0", "1.1.0", 0),
        ("exact", "cafe\u0301", "Caf\u00e9", 1),
        ("exact", "Lima", ["Lima", "Lima city"], 1),
        ("exact", "Lima", '["Lima","Lima city"]', 1),
        ("exact", "Oslo", ["Lima", "Lima city"], 0),
        ("exact", ["a", "b"], '["a","b"]', 1),
        ("exact", ["a"], [["a"], "b"], 0),
        ("contains", "首都是北京。", "北京", 1),
        ("contains", "答案是4个", 4, 1),
        ("contains", "It is 4.5", 4, 0),
        ("contains", "It is 0.4 or -4 or 4,000", 4, 0),
        ("contains", "It is 4.0, I think.", 4, 1),
        ("contains", "From 3-4. Yes", 4, 1),
        ("contains", "Parisian", "Paris", 0),
        ("f1", "北京市", "北京", 0.8),
        ("number", "It is \u22125", -5, 1),
        ("number", "It is \u22125", 5, 0),
        ("number", "答案是42", [41, 42], 1),
    ],
)
def test_a_metric(metric, result, answer, reward):
    assert METRICS[metric](result, {"answer": answer}).reward == pytest.approx(reward)


def test_a_quotation_mark_in_plain_tsv_is_text(tmp_path):
    (file := tmp_path / "rows.tsv").write_text(
        'question\tanswer\n"Emma" is by whom?\tAusten\n\nAnd Ulysses?\tJoyce\n'
    )
    assert read_rows(file, ["question", "answer"]) == [
        {"question": '"Emma" is by whom?', "answer": "Austen"},
        {"question": "And Ulysses?", "answer": "Joyce"},
    ]
