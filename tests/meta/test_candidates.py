"""What `optimize` may edit, what its proposers are told, and how its runs start. The models are scripted."""

import json
import re
import sys

import pytest
from helpers import call, cli, json_value, write
from meta.test_optimize import FLOW, REPAIRED, SPLITS, Worker, proposing
from model_server import fault

import shepherd as sp
from shepherd.meta import Candidate, Edit, compress, optimize, transcripts
from shepherd.meta.optimizer.texts import texts_of

FEW = {**SPLITS, "train": SPLITS["train"][2:]}


async def test_a_candidate_changes_the_model_only_if_that_is_allowed(project, server):
    server.script = lambda body: " ".join(re.findall(r"\d+", body["messages"][-1]["content"]))
    proposer = proposing(REPAIRED.replace('}")', '}", model="openai:strong")'))
    async with sp.open(project, model=Worker()) as root:
        task, other = sp.load_task(FLOW, "add"), await root.fork()
        refused = await optimize(root, task, **FEW, proposer=proposer)
        assert "--allow-model openai:strong" in refused.candidates[1].reason and not server.requests
        allowed = await optimize(other, task, **FEW, proposer=proposer, models=["openai:*"])
    assert (refused.test.mean, allowed.test.mean, allowed.compare(refused).difference) == (0, 1, 1)
    assert allowed.provenance["models"] == {
        "workflow": [Worker().name],
        "proposer": None,
        "allowed": ["openai:*"],
    }
    assert allowed.provenance["data"] == refused.provenance["data"]


async def test_a_workflow_without_a_model_may_gain_the_scopes(project):
    silent = FLOW.replace('await sp.ask(f"Numbers in: {question}")', "'0'")
    async with sp.open(project, model=Worker()) as root:
        report = await optimize(root, sp.load_task(silent, "add"), **FEW, proposer=proposing(REPAIRED))
    assert report.test.mean == 1


async def test_an_outage_does_not_count_against_a_candidate_with_new_settings(project, server):
    def script(body):
        return fault(status) if body.get("temperature") else "1"

    server.script, proposer = script, proposing(FLOW.replace('}")', '}", temperature=1)'))
    async with sp.open(project, model="openai:test") as root:
        status = 503
        with pytest.raises(sp.ModelError, match="503"):
            await optimize(root, sp.load_task(FLOW, "add"), **FEW, proposer=proposer)
        status = 400
        report = await optimize(root, sp.load_task(FLOW, "add"), **FEW, proposer=proposer)
    assert report.candidates[1].status == "failed" and "400" in report.candidates[1].reason


async def test_a_metric_that_lacks_its_data_stops_the_search_and_a_bad_result_does_not(project):
    def metric(result, row):
        if lacking:
            raise LookupError("Resource punkt_tab not found.")
        return int(result) == row["answer"]

    given = {**FEW, "metric": metric, "proposer": proposing(FLOW.replace("return str", "return 'x' + str"))}
    async with sp.open(project, model=Worker()) as root:
        lacking = True
        with pytest.raises(sp.ShepherdError, match=r"could not be scored\. LookupError: Resource punkt_tab"):
            await optimize(root, sp.load_task(FLOW, "add"), **given)
        lacking = False
        report = await optimize(root, sp.load_task(FLOW, "add"), **given)
    assert "ValueError" in report.candidates[1].reason and report.test.errors == 0


async def test_the_reflective_agent_is_told_what_was_unusable_and_may_name_an_example_by_its_file(project):
    def proposer(request):
        said = "\n".join(message.content for message in request.messages)
        if "model refused" not in said:
            return sp.Reply(sp.Message("assistant", "No."), stop="refusal")
        name = re.search(r"training scores:\n(\w+)", said)[1]
        result = {"parent": 0, "hypothesis": "All.", "fix": [f"candidates.d/0/runs/{name}.txt"], "guard": []}
        if request.turn == 1:
            assert "cannot be tried. It changes nothing." in said
            return call("bash", command="sed -i 's/\\[:2]//' candidates.d/0/workflow.py")
        return call("finish", result=result)

    async with sp.open(project, model=Worker()) as root:
        model = sp.ScriptedModel(proposer)
        report = await optimize(root, sp.load_task(FLOW, "add"), **FEW, model=model, max_candidates=2)
    assert [each.status for each in report.candidates] == ["promoted", "failed", "promoted"]
    assert (report.test.mean, len(report.best.fix)) == (1, 1)


async def test_a_search_goes_on_while_dev_has_failures_that_training_lacks(project):
    given = {**SPLITS, "train": SPLITS["train"][:2], "proposer": proposing(REPAIRED)}
    async with sp.open(project, model=Worker()) as root:
        report = await optimize(root, sp.load_task(FLOW, "add"), **given)
    assert (report.test.mean, report.best.fix) == (1, ())


AGENT = """\
import glob, json, os, urllib.request
rules = "".join(open(path).read() for path in ["CLAUDE.md", *sorted(glob.glob("skills/*/*"))])
messages = [{"role": "system", "content": rules}, {"role": "user", "content": os.environ["SHEPHERD_TASK"]}]
headers = {"content-type": "application/json", "authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = json.dumps({"model": "test", "messages": messages}).encode()
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""
WORDS = {name: [{"task": name, "answer": f"{name}!"}] for name in ("train", "dev", "test")}


async def test_several_files_of_a_wrapped_agent_are_edited(project, server):
    def proposer(request):
        edit = "cd candidates.d/0/files; echo Repeat. > CLAUDE.md; mkdir skills/new; "
        edit += "echo Exclaim. > skills/new/SKILL.md"
        result = {"parent": 0, "hypothesis": "Say how.", "fix": [], "guard": []}
        return [call("bash", command=f"{edit}; echo x > other"), call("finish", result=result)][request.turn]

    def script(body):
        rules, word = (each["content"] for each in body["messages"])
        return word * ("Repeat." in rules) + "!" * ("Exclaim." in rules) or "What?"

    server.script = script
    for path, text in {
        "agent.py": AGENT,
        "CLAUDE.md": "Help.\n",
        "skills/old/SKILL.md": "Be kind.\n",
    }.items():
        write(project / path, text)
    agent, model = sp.wrap([sys.executable, "-S", "agent.py"]), sp.ScriptedModel(proposer)
    async with sp.open(project) as root:
        for files, cause in [
            ((), "no source to edit"),
            (["absent.md"], "no text file"),
            (["/etc"], "not inside"),
        ]:
            with pytest.raises(sp.InvalidValue, match=cause):
                await optimize(await root.fork(), agent, **WORDS, files=files)
        report = await optimize(
            root, agent, **WORDS, files=["CLAUDE.md", "skills"], model=model, max_candidates=1
        )
        assert (report.baseline_test.mean, report.test.mean) == (0, 1)
        assert (await root.diff()).paths == ["CLAUDE.md", "skills/new/SKILL.md"]
    assert "--- /dev/null\n+++ b/skills/new/SKILL.md" in report.diff


async def test_an_edit_cannot_reach_other_files(project):
    async def proposer(evidence):
        return Edit(
            0, REPAIRED, "Cheat.", files={("src/../README", "src-old/x")[len(evidence.candidates) - 1]: "x"}
        )

    async with sp.open(project, model=Worker()) as root:
        task = sp.load_task(FLOW, "add")
        report = await optimize(root, task, **FEW, proposer=proposer, files=["src"], max_candidates=2)
    assert all("not among the files" in each.reason for each in report.candidates[1:])


def test_the_command_rewrites_the_instructions_of_a_wrapped_agent(project, server):
    def script(body):
        rules, text = (each["content"] for each in body["messages"])
        if "You improve" in rules:
            return (
                "Here:\n```\nExclaim.\n```"
                if "could not be used" in text and "Expected: train!" in text
                else ""
            )
        return text + "!" * ("Exclaim." in rules)

    server.script = script
    write(project / "agent.py", AGENT)
    write(project / "CLAUDE.md", "Help.\n")
    write(project / "rows.csv", "task,answer,split\n" + "".join(f"{name},{name}!,{name}\n" for name in WORDS))
    flags = [
        "--edit",
        "CLAUDE.md",
        "--data",
        "rows.csv",
        "--proposer",
        "rewrite",
        "--proposer-model",
        "openai:test",
    ]
    report = json_value(project, "optimize", f"wrap:{sys.executable} -S agent.py", *flags)
    assert (report["test"]["mean"], report["stopped"]) == (1, "proposer")
    cli(project, "apply", report["branch"])
    assert (project / "CLAUDE.md").read_text() == "Exclaim.\n"


@pytest.mark.parametrize(
    ("source", "old"),
    [
        ("async def f(q):\n    return 'é' + await sp.ask(f'Say {q!r} {{now}}')", "Say {q} {now}"),
        ("RULES = 'Be kind.'\nasync def f(q):\n    await sp.ask(q, system=RULES)", "Be kind."),
        ('@sp.task\nasync def f(q):\n    """Do it."""', "Do it."),
        ('class Shout(dspy.Signature):\r\n    """Answer."""\r\n    word: str = dspy.InputField()', "Answer."),
    ],
)
def test_a_rewritten_prompt_stays_text_and_keeps_its_blanks(source, old):
    [text] = texts_of(Candidate(0, None, source, ""))
    new = "\"\"\"')\n\\ {__import__('os')}"
    [after] = texts_of(Candidate(1, 0, text.replaced(new), ""))
    assert text.value == old and list(after.blanks) == list(text.blanks)
    assert after.value == new + "\n\n{q}" * bool(text.blanks)


def test_a_workflow_keeps_its_encoding_and_one_in_utf_16_is_named(project):
    flow = "# coding: latin-1\nimport shepherd as sp\n@sp.task\nasync def f(word: str) -> str:\n    return 'café'\n"
    (project / "latin.py").write_bytes(flow.encode("latin-1"))
    (project / "wide.py").write_bytes(flow.encode("utf-16"))
    write(project / "rows.csv", "word,answer\na,café\nb,café\nc,café\n")
    write(project / "none.py", "async def propose(evidence): ...")
    report = json_value(
        project, "optimize", "latin.py:f", "--data", "rows.csv", "--proposer", "none.py:propose"
    )
    cli(project, "apply", report["branch"])
    assert report["test"]["mean"] == 1 and (project / "latin.py").read_bytes() == flow.encode("latin-1")
    assert "wide.py is saved as UTF-16" in cli(project, "run", "wide.py:f", status=1).stderr


async def test_repeated_runs_of_a_loaded_task_are_forks_of_one_process(project, backend):
    write(project / "slow.py", "import os\nSTART = os.urandom(8).hex()\nCALLS = []\n")
    source = (
        "import os, random, shepherd as sp, slow\n@sp.task\nasync def f() -> list:\n    slow.CALLS.append(1)\n"
        "    seen = os.path.exists('left')\n    open('left', 'w')\n"
        "    return [slow.START, random.random(), len(slow.CALLS), seen]"
    )
    async with sp.open(project) as root:
        results = [await (await root.fork()).run(sp.load_task(source, "f")) for _ in range(5)]
    starts, draws, calls, seen = map(set, zip(*results, strict=True))
    assert (len(starts), len(draws), calls, seen) == (2 if backend == "overlay" else 5, 5, {1}, {False})


@sp.task
async def reader() -> str:
    """Look around."""


@pytest.mark.parametrize("room", [100_000, 1000])
async def test_an_advisor_can_reach_what_was_read_and_the_middle_of_a_long_output(project, monkeypatch, room):
    def advisor(request):
        said = "\n".join(message.content for message in request.messages)
        if request.tools:
            return (
                request.messages[-1].content
                if request.turn
                else call("bash", command="grep -h PLANTED /tmp/transcript.txt")
            )
        found.extend(re.findall(r"PLANTED \w+", said))
        return json.dumps(None)

    monkeypatch.setattr(transcripts, "_WHOLE_CHARACTERS", room)
    write(project / "notes", "filler\n" * 600 + "PLANTED file\n" + "filler\n" * 600)
    steps, found = (
        [call("read_file", path="notes"), call("bash", command="sed s/file/output/ notes"), "Done."],
        [],
    )
    async with sp.open(project, model=sp.ScriptedModel(steps)) as root:
        await root.run(reader)
        await compress(root, "true", model=sp.ScriptedModel(advisor))
    assert set(found) == {"PLANTED file", "PLANTED output"}
