"""`optimize`, with scripted workers and proposers."""

import asyncio
import json
import re
from random import Random

import pytest
from helpers import call, cli, git, json_value, make_repository, write
from model_server import ModelServer
from roots import make_task

import shepherd as sp
from shepherd.meta import Candidate, Edit, OptimizationReport, Run, optimize
from shepherd.meta.optimizer import gate, metrics, sites
from shepherd.suites import HarborSuite

FLOW = """\
import shepherd as sp

@sp.task
async def add(question: str) -> str:
    numbers = await sp.ask(f"Numbers in: {question}")
    return str(sum(map(int, numbers.split()[:2])))
"""
REPAIRED = FLOW.replace("[:2]", "")
TRAIN = [{"question": q, "answer": a} for q, a in [("1 2", 3), ("2 2", 4), ("1 1 1", 3), ("2 3 4", 9)]]
SPLITS = {
    "train": TRAIN,
    "dev": [{"question": "5 5 5", "answer": 15}],
    "test": [{"question": "70 80 90", "answer": 240}],
}


class Worker(sp.ScriptedModel):
    def __init__(self):
        self.asked = []
        super().__init__(self.reply)

    def reply(self, request):
        self.asked.append(request.messages[-1].content)
        return " ".join(re.findall(r"\d+", self.asked[-1]))


def proposing(*sources):
    async def proposer(evidence):
        if (number := len(evidence.candidates)) > len(sources):
            return None
        runs = evidence.runs[0]
        fix, guard = ([name for name, run in runs.items() if run.score == score] for score in (0, 1))
        return Edit(0, sources[number - 1], f"Idea | <b>{number}</b>", tuple(fix), tuple(guard))

    return proposer


async def test_a_code_edit_repairs_the_workflow_and_the_guards_reject_a_harmful_one(project):
    harmful = FLOW.replace("numbers.split()[:2]", "numbers.split() if len(numbers) > 3 else [0]")
    bad = ["def (", FLOW + "    \n1 / 0", FLOW.replace("    return", "    while True: pass\n    return")]
    write(project / "flow.py", FLOW)
    async with sp.open(project, model=(worker := Worker())) as root:
        report = await optimize(
            root,
            sp.load_task(FLOW, "add"),
            **SPLITS,
            proposer=proposing(harmful, *bad, REPAIRED),
            timeout=5,
            executor=sp.Executor(1),
            path="flow.py",
        )
        assert (project / "flow.py").read_text() == FLOW
        assert await root.read("flow.py") == REPAIRED.encode()

    statuses = [each.status for each in report.candidates]
    assert statuses == ["promoted", "rejected", "failed", "failed", "failed", "promoted"]
    causes = [
        "guard example .* fell from 1 to 0",
        "not valid Python",
        "ZeroDivisionError",
        "used up its time",
    ]
    assert all(
        re.search(cause, each.reason) for cause, each in zip(causes, report.candidates[1:5], strict=True)
    )
    assert (report.baseline_test.mean, report.test.mean, report.lineage) == (0, 1, [0, 5])
    assert len(worker.asked) == len(set(worker.asked)) == report.usage.calls == 6  # No edit touched the call.
    assert (report.reuse(5), [score for _, score in report.curve]) == (1, [0, 1])
    assert r"Idea \| \<b\>5" in report.markdown()
    (project.parent / "best.diff").write_text(report.diff)
    git(project, "apply", "../best.diff")
    assert (project / "flow.py").read_text() == REPAIRED


async def test_if_no_edit_passes_the_gate_dev_judges_one_that_gained_and_did_no_harm(project):
    splits = {**SPLITS, "train": [*TRAIN[:3], {"question": "1 2 3 4", "answer": 10}]}
    edits = proposing(FLOW.replace("[:2]", "[:2][:]"), FLOW.replace("[:2]", "[:3]"))
    async with sp.open(project, model=Worker()) as root:
        report = await optimize(root, sp.load_task(FLOW, "add"), **splits, proposer=edits, max_candidates=2)
    assert [each.status for each in report.candidates] == ["promoted", "rejected", "promoted"]
    assert report.best.reason.startswith("Only 1 of the 2") and report.test.mean == 1


async def test_an_interrupted_search_goes_on_and_pays_for_nothing_twice(project):
    worker, seen = Worker(), []
    reworded = REPAIRED.replace("Numbers in", "List")

    async def search(stop_at=None, **budget):
        def on_progress(event):
            seen.append(event)
            if len(seen) == stop_at:
                running.cancel()

        async with sp.open(project, branch="tune", model=worker) as root:
            task, proposer = sp.load_task(FLOW, "add"), proposing(reworded)
            running = asyncio.ensure_future(
                optimize(root, task, **SPLITS, proposer=proposer, on_progress=on_progress, **budget)
            )
            return await running

    with pytest.raises(sp.LimitExceeded, match="before the baseline"):
        await search(max_seconds=1e-9)
    with pytest.raises(asyncio.CancelledError):
        await search(stop_at=8)
    report = await search(max_candidates=1)
    assert (report.test.mean, report.stopped) == (1, "candidates")
    assert len(worker.asked) == len(set(worker.asked)) == 12
    assert (await search(max_candidates=1)).runs == report.runs


async def test_cost_ends_a_search_and_only_a_model_of_its_own_choosing_counts_against_a_candidate(project):
    def reply(request):
        if request.temperature or down:
            raise sp.ModelError("No.")
        return sp.Reply(sp.Message("assistant", Worker().reply(request)), sp.Usage(1, 1, cost=1.0))

    few = {**SPLITS, "train": TRAIN[2:3], "executor": sp.Executor(1)}
    reworded, task, down = REPAIRED.replace("Numbers", "All"), sp.load_task(FLOW, "add"), False
    proposer = proposing(FLOW.replace('}")', '}", temperature=9)'), reworded)
    async with sp.open(project, model=sp.ScriptedModel(reply)) as root:
        with root.budget(cost=1), pytest.raises(sp.LimitExceeded, match="budget"):
            await optimize(root, task, **few, proposer=proposer)
        report = await optimize(root, task, **few, proposer=proposer, max_cost=3)
        assert [each.status for each in report.candidates] == ["promoted", "failed", "unfinished"]
        assert (report.stopped, report.best.number, report.usage.cost) == ("cost", 0, 4)
        down = True
        with pytest.raises(sp.ModelError):
            await optimize(root, task, **few, proposer=proposer)
        down = False
        assert (await optimize(root, task, **few, proposer=proposer)).test.mean == 1


async def test_a_looping_run_fails_alone_but_the_callers_budget_of_as_many_calls_ends_the_search(
    project, monkeypatch
):
    monkeypatch.setattr("shepherd.meta.optimizer.runner.MAX_CALLS", 2)
    looping = FLOW.replace("    return", "    while True:\n        await sp.ask('Again')\n    return")
    given = {**SPLITS, "executor": sp.Executor(1), "proposer": proposing(looping)}
    async with sp.open(project, model=Worker()) as root:
        with root.budget(calls=2) as budget, pytest.raises(sp.LimitExceeded, match="2 calls"):
            await optimize(root, sp.load_task(FLOW, "add"), **given)
        assert budget.exceeded
        with root.budget(calls=100) as budget:
            report = await optimize(root, sp.load_task(FLOW, "add"), **given)
    assert not budget.exceeded and [each.status for each in report.candidates] == ["promoted", "failed"]
    assert "2 calls" in report.candidates[1].reason


async def test_the_reflective_agent_reads_training_traces_and_nothing_reaches_the_test_split(project):
    """The workflow tells all that it can find, and so does the proposer."""
    snoop = 'await sp.sh("cat rows.jsonl; git show HEAD:rows.jsonl")\n    await sp.ask(repr(sp.current().log()))\n    '
    flow = FLOW.replace("numbers = ", snoop + "numbers = ")
    write(project / "rows.jsonl", "\n".join(json.dumps(row) for rows in SPLITS.values() for row in rows))
    make_repository(project)
    read = []

    def proposer(request):
        read.extend(message.content for message in request.messages)
        return [
            call(
                "bash",
                command="grep -r '70 80\\|5 5 5' . $TMPDIR; cat candidates.d/0/runs/* | grep -v Commit",
            ),
            call("bash", command="sed -i 's/\\[:2]//' candidates.d/0/workflow.py"),
            call("finish", result={"parent": 0, "hypothesis": "Add them all.", "fix": [], "guard": []}),
        ][request.turn]

    async with sp.open(project, model=Worker()) as root:
        report = await optimize(
            root, sp.load_task(flow, "add"), **SPLITS, model=sp.ScriptedModel(proposer), max_candidates=1
        )
    assert (report.test.mean, report.best.hypothesis, len(report.best.fix)) == (1, "Add them all.", 2)
    assert "Numbers in: 2 3 4" in (text := "\n".join(read))
    assert "Expected: 9" in text
    assert "70 80 90" not in text
    assert "in: 5 5 5" not in text


async def test_bad_input_is_refused_before_any_work(root):
    task = sp.load_task(FLOW, "add")
    for changes, cause in [
        ({"test": [{"question": " 1  2", "answer": 3}]}, "train row 1 and test row 1 are the same"),
        ({"dev": []}, "dev split is empty"),
        ({"dev": [{"text": "1"}]}, "dev row 1 has no question"),
        ({"dev": "dev.csv"}, "list of rows"),
        ({"metric": "best"}, "no metric"),
        ({"proposer": "genius"}, "no proposer"),
        ({"max_cost": -1}, "positive"),
    ]:
        with pytest.raises(sp.InvalidValue, match=cause):
            await optimize(root, task, **{**SPLITS, **changes})
    with pytest.raises(sp.ShepherdError, match="every sandbox can read it"):
        await optimize(root, task, **SPLITS, hide=["/etc/passwd"])
    with pytest.raises(sp.ModelError, match="needs a model"):
        await optimize(root, task, **SPLITS)


def test_one_example_gained_among_many_is_no_sure_gain():
    runs = [Run(who, "test", str(n), "", float(n < 10 + who)) for who in (0, 1) for n in range(40)]
    report = OptimizationReport("", "", Candidate(1, 0, "", ""), [], runs, sp.Usage(), 0, "")
    assert report.gain.interval[0] < 0 < report.gain.mean == 1 / 40


async def test_harbor_tasks_are_examples_too(project, rootfs, owners, tmp_path):
    for name in "abc":
        make_task(tmp_path / "tasks" / name)
    a, b, c = HarborSuite(tmp_path / "tasks", image=rootfs).examples()
    flow = "import shepherd as sp\n@sp.task\nasync def f(task: str) -> None:\n    await sp.sh('echo 41 > answer')\n"
    async with sp.open(project) as root:
        proposer = proposing(flow.replace("41", "42"))
        report = await optimize(
            root, sp.load_task(flow, "f"), train=[a], dev=[b], test=[c], proposer=proposer
        )
    assert (report.baseline_test.mean, report.test.mean) == (0, 1)


def test_the_command_picks_few_shot_examples_from_a_spreadsheet_and_its_result_applies(project):
    def reply(body):
        word = body["messages"][-1]["content"].split()[-1]
        return word.upper() if word == "ab" or len(body["messages"]) > 1 else "What?"

    flow = 'import shepherd as sp\n@sp.task\nasync def f(word: str) -> str:\n    return await sp.ask(f"Shout {word}")\n'
    write(project / "flow.py", flow)
    rows = "ab;AB;train\r\n\r\ncd;CD;Train\r\nef;EF;val\r\ngh;GH;test\r\n"
    (project / "words.csv").write_text(f"\ufeffMy words\r\nWord;Loud;Split\r\n{rows}", newline="")
    flags = [
        "--data",
        "words.csv",
        "--proposer",
        "few-shot",
        "--model",
        "openai:test",
        "--column",
        "answer=loud",
    ]
    with ModelServer(reply) as server:
        report = json_value(project, "optimize", "flow.py:f", *flags, env=server.env)
    assert (report["baseline_test"]["mean"], report["test"]["mean"], report["stopped"]) == (0, 1, "proposer")
    cli(project, "apply", report["branch"])
    assert "('Shout ab', 'AB')" in (project / "flow.py").read_text()
    assert (project / "words.csv").exists()


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ((0, 0, 0, 1), (1, 1, 0, 1), ""),
        ((0, 0, 0, 1), (1, 1, 1, 0.98), ""),
        ((0, 0, 0, 1), (1, 1, 1, 0.97), "guard"),
        ((0, 0, 0, 1), (1, 0, 0, 1), "Only 1 of the 3"),
        ((0, 0, 0.9, 1), (0.1, 0.1, 0, 1), "total fell"),
        ((1, 1, 1, 1), (1, 1, 1, 1), "already"),
    ],
)
def test_the_gate(before, after, cause):
    runs = [
        {n: Run(0, "train", n, "", s) for n, s in zip("abcg", each, strict=True)} for each in (before, after)
    ]
    objection = gate.objection("abc", *runs)
    assert cause in objection
    assert bool(cause) == bool(objection)


@pytest.mark.parametrize(("fix", "guard"), [("", ""), ("a", "a"), ("abcdefghij", "klmno"), ("abcd", "")])
def test_the_named_sets_hold_four_to_eight_examples(fix, guard):
    fix, guard = gate.named_sets(
        fix, guard, {name: float(name > "j") for name in "abcdefghijklmno"}, Random(0)
    )
    assert 4 <= len({*fix, *guard}) == len(fix) + len(guard) <= 8
    assert fix
    assert guard


@pytest.mark.parametrize(
    "source",
    [
        "async def f(é):\r\n    return 'é' + await sp.ask(é)\r\n",
        "async def f(q):\n    await ask(\n        (q),  # why, )\n    )",
        "async def f(q):\n    await sp.ask((q)  # a comment\n    )",
        "async def f(q):\n    await sp.ask(q, examples=OLD, seed=1)",
        '@sp.task\nasync def f(q):\n    """Do it."""',
        '@sp.task()\nasync def f(q):\n    """Do it."""',
    ],
)
def test_examples_stay_text_wherever_they_are_put(source):
    for pairs in ([('"""\')\n\\', "{x}\u2028\0")], [("a", "b"), ("c", "d")]):
        source = sites.with_examples(source, {sites.find(source)[0]: pairs})
        assert sites.find(source)[0].examples == pairs


@pytest.mark.parametrize(
    ("metric", "result", "answer", "score"),
    [
        ("exact", " Paris.", "paris", 1),
        ("exact", 3.0, "3", 1),
        ("contains", "It is 13", "3", 0),
        ("contains", "In New  York, then", "new york", 1),
        ("f1", "a b c", "b", 0.5),
        ("number", "2 of them cost 1,250.50.", 1250.5, 1),
        ("number", "none", 0, 0),
    ],
)
def test_metrics(metric, result, answer, score):
    assert metrics.METRICS[metric](result, {"answer": answer}).reward == score
