"""Agents from the registries, unchanged, against a scripted server."""

import json
import sys
from pathlib import Path

import pytest
from helpers import call, cli, commits, json_lines, write
from model_server import turn

import shepherd as sp
from shepherd.meta import optimize

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
MINI = [
    Path(sys.executable).with_name("mini"),
    "-m",
    "openai/test",
    "-t",
    "Do it.",
    "-y",
    "--exit-immediately",
]
SETTINGS = [
    "MSWEA_CONFIGURED=1",
    "MSWEA_COST_TRACKING=ignore_errors",
    "LITELLM_LOCAL_MODEL_COST_MAP=True",
    "OPENAI_AGENTS_DISABLE_TRACING=1",
]


@pytest.mark.parametrize(
    ("package", "command"),
    [
        ("minisweagent", MINI),
        ("agents", [sys.executable, "programs/with_openai_agents.py"]),
        ("pydantic_ai", [sys.executable, "programs/with_pydantic_ai.py"]),
    ],
)
def test_it_is_forked_at_a_middle_call_and_ends_differently(project, server, package, command):
    if not any(Path(sys.prefix).glob(f"lib/*/site-packages/{package}")):
        pytest.skip(f"needs {package}")

    def script(body):
        word = "forked" if "Write forked." in json.dumps(body) else "first"
        commands = ["mktemp; date +%N | tee stamp", "echo x >> tally", f"echo {word} > result"]
        ending = ("bash", {"command": SUBMIT}) if package == "minisweagent" else word
        return ("bash", {"command": commands[turn(body)]}) if turn(body) < 3 else ending

    server.script = script
    cli(project, "wrap", "--name", "b", *(word for each in SETTINGS for word in ("-e", each)), "--", *command)
    middle = [each["step"] for each in json_lines(project, "log", "b") if each["kind"] == "model.intent"][2]
    cli(project, "fork", f"b@{middle}", "c", "--note", "Write forked.")
    assert "diverged" not in cli(project, "resume", "c").stderr
    assert [turn(body) for body in server.requests] == [0, 1, 2, 3, 2, 3]
    key = "input" if package == "agents" else "messages"
    live = server.requests[4]
    assert {**live, key: live[key][:-1]} == server.requests[2] and "Write forked." in json.dumps(
        live[key][-1]
    )
    assert cli(project, "diff", "b", "c", "--name-status").stdout == "M\tresult\n"
    assert cli(project, "show", "c:result").stdout == "forked\n"


@pytest.mark.parametrize("config", ["mini.yaml", "mini_textbased.yaml"])
async def test_the_native_adapter_runs_nothing_again(project, monkeypatch, tmp_path, config):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path / "settings"))
    pytest.importorskip("minisweagent")
    from shepherd.bridges.mini import mini_swe_agent

    def script(request):
        asked.append(request)
        word = "forked" if any("Write forked." in each.content for each in request.messages) else "first"
        command = ["date +%N | tee stamp", "", "rm README", f"echo {word} > result", f"{SUBMIT}; cat result"][
            request.turn
        ]
        if not command:
            return "No command."
        return f"```mswea_bash_command\n{command}\n```" if "text" in config else call("bash", command=command)

    async def guard(intent):
        seen.append(getattr(intent, "command", ""))
        return sp.Deny("No deleting.") if seen[-1] == "rm README" else None

    asked, seen = [], []
    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        with root.intercept(guard):
            assert await root.run(mini_swe_agent, "Do it.", config) == "first\n"
            assert "No deleting." in asked[3].messages[-1].content and await root.read("README")
            fork = await root.fork(root.log()[commits(root, "model.intent")[3].index - 1])
            await fork.inject("Write forked.")
            seen.clear()
            assert await fork.resume() == "forked\n"
        assert list(filter(None, seen)) == ["echo forked > result", f"{SUBMIT}; cat result"]
        assert len(asked) == 7 and asked[5].messages[:-1] == asked[3].messages
        assert (await fork.diff(root)).paths == ["result"]


DSPY = '''
import os
import dspy

class Shout(dspy.Signature):
    """Answer."""
    word: str = dspy.InputField()
    loud: str = dspy.OutputField()

dspy.configure(lm=dspy.LM("openai/test", cache=False), adapter=dspy.JSONAdapter())
print(dspy.Predict(Shout)(word=os.environ["SHEPHERD_TASK"]).loud)
'''


async def test_the_signature_of_a_dspy_program_is_optimised(project, server):
    if not any(Path(sys.prefix).glob("lib/*/site-packages/dspy")):
        pytest.skip("needs dspy")

    def script(body):
        text = json.dumps(body)
        word = next(each for each in splits if f"{each}-word" in text)
        return json.dumps({"loud": word.upper() if "Use capitals." in text else word})

    splits = {name: [{"task": f"{name}-word", "loud": name.upper()}] for name in ("train", "dev", "test")}
    server.script = script
    write(project / "program.py", DSPY)
    async with sp.open(project, env={"LITELLM_LOCAL_MODEL_COST_MAP": "True"}) as root:
        report = await optimize(
            root,
            sp.wrap([sys.executable, "program.py"]),
            **splits,
            files=["program.py"],
            metric=lambda result, row: result.strip() == row["loud"],
            proposer="rewrite",
            model=sp.ScriptedModel(["```\nUse capitals.\n```"]),
        )
    assert (report.baseline_test.mean, report.test.mean) == (0, 1) and "+    'Use capitals.'" in report.diff
