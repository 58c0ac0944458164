"""The four data suites, each with its baseline workflow, on rows written for these tests."""

import base64
import json
import os
import pickle
import zlib

import pytest
from helpers import cli

import shepherd as sp
from shepherd.suites import HoVerSuite, IFBenchSuite, LiveCodeBenchSuite, MathSuite, SuiteError


def rows(path, *items):
    path.write_text("\n".join(map(json.dumps, items)))
    return path


@sp.task
async def say(instruction: str, reply: str) -> str:
    return reply


async def baseline(root, suite, reply):
    """Its score, and how many model calls it made."""
    (example,), scope = suite.examples(), await root.fork(model=sp.ScriptedModel(lambda _: reply))
    await scope.run(example.task(suite.workflow()))
    return await example.verify(scope), scope.usage.calls


async def scored(root, example, reply):
    await (scope := await root.fork()).run(example.task(say.bind(reply=reply)))
    return await example.verify(scope)


async def test_math(root, tmp_path):
    pytest.importorskip("math_verify")
    suite = MathSuite(rows(tmp_path / "m.jsonl", {"problem": "Halve one.", "answer": r"\frac{1}{2}"}))
    score, calls = await baseline(root, suite, r"So \boxed{0.5}.")
    assert (score.reward, calls) == (1, 5)
    assert (await scored(root, suite.examples()[0], r"\boxed{2}")).reward == 0


@pytest.mark.filterwarnings("ignore")
async def test_ifbench(root, tmp_path):
    pytest.importorskip("ifbench")
    row = {
        "prompt": "Use two numbers.",
        "instruction_id_list": ["count:numbers"],
        "kwargs": [{"N": 2, "word": None}],
    }
    suite = IFBenchSuite(rows(tmp_path / "i.jsonl", row))
    score, calls = await baseline(root, suite, "Here are 2:\n**3** and 4")
    assert (score.reward, calls) == (1, 5)
    assert "Not followed" in (await scored(root, suite.examples()[0], "3")).output
    with pytest.raises(SuiteError, match=r"line 1 .* no constraint odd"):
        IFBenchSuite(rows(tmp_path / "i.jsonl", {**row, "instruction_id_list": ["odd"]})).examples()


async def test_hover(root, tmp_path):
    pytest.importorskip("bm25s")
    documents = {
        "The Mill": "A novel by Ada Quill.",
        "Ada Quill": "Born at Lowtown.",
        "Gravel": "Small stones.",
    }
    corpus = rows(
        tmp_path / "c.jsonl", *({"title": title, "text": text} for title, text in documents.items())
    )
    claim = {
        "claim": "The Mill is a novel from a villager.",
        "supporting_facts": [["Mill", 0], ["Ada Quill", 0]],
    }
    suite = HoVerSuite(rows(tmp_path / "h.json", [claim]), corpus)
    assert (await baseline(root, suite, "Lowtown"))[0].reward == 1
    missed, _ = await baseline(root, suite, "the")
    assert (missed.reward, missed.parts, missed.output) == (0, {"recall": 0.5}, "Not found: Ada Quill")


def contest(path, public, private, **more):
    packed = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
    row = {
        "question_content": "Double it.",
        "public_test_cases": json.dumps(public),
        "private_test_cases": packed,
    }
    return LiveCodeBenchSuite(rows(path / "l.jsonl", {**row, **more}))


async def test_livecodebench(root, tmp_path, monkeypatch):
    private = json.dumps([{"input": "5", "output": "10"}])
    suite = contest(tmp_path, [{"input": "2\n", "output": "4\n"}], private)
    score, calls = await baseline(
        root, suite, "```python\nwrong\n```\n```python\nprint(float(input()) * 2, '')\n```"
    )
    assert (score.reward, calls) == (1, 3)
    example = suite.examples()[0]
    assert "Test 2 of 2, on '5', gave '25" in (await scored(root, example, "print(int(input()) ** 2)")).output
    assert "ZeroDivisionError" in (await scored(root, example, "1 / 0")).output

    pairs, metadata = [{"input": "[1]\n3", "output": "[1, 6]"}], json.dumps({"func_name": "f"})
    example = contest(tmp_path, pairs, "[]", metadata=metadata, starter_code="class Solution:").examples()[0]
    solution = (
        "class Solution:\n    def f(self, a: List[int], b):\n        print(end='x')\n        return a[0], b*2"
    )
    assert "class Solution:" in example.instruction
    assert (await scored(root, example, solution)).reward == 1
    monkeypatch.setattr("shepherd.suites.data.livecodebench.SECONDS", 0.2)
    assert "took over" in (await scored(root, example, "while True: pass")).output


def test_a_pickle_among_the_tests_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(SuiteError, match=r"line 1 .* pickle that asks for"):
        contest(tmp_path, [], Trap()).examples()
    assert not (tmp_path / "made").exists()


def test_a_baseline_does_not_replace_the_users_file(project, tmp_path):
    tests = {"public_test_cases": '[{"input": "1", "output": "2"}]', "private_test_cases": "[]"}
    data = rows(tmp_path / "l.jsonl", *({"question_content": text, **tests} for text in "abc"))
    (project / "livecodebench_flow.py").write_text("mine")
    assert "would replace" in cli(project, "optimize", "livecodebench", "--data", data, status=1).stderr
