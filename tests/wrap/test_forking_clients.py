"""Forking the real Claude Code and Codex. With --full the sessions are long, and $AGENT_PROJECT may name a project."""

import json
import os
import re
import shutil
import threading
from itertools import pairwise

import pytest
from agent_sessions import AGENTS, NO_TELEMETRY, SERVER, Script, registry
from helpers import PYTHON, cli, commits, json_lines, make_repository, out

import shepherd as sp
from shepherd.meta.compressor import Shortcut, compress
from shepherd.models.dialects.base import unmarked
from shepherd.presentation.row_summary import summarise
from shepherd.presentation.rows import rows_of

pytestmark = [
    pytest.mark.usefixtures("home"),
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:Codex's own sandbox"),
    # A subagent's first call may come in the middle of a reply, which the agent then asks for again.
    pytest.mark.filterwarnings("ignore:.*port 47800 is reset"),
    # A call may also come while a background command is still starting.
    pytest.mark.filterwarnings("ignore:(?s).*is back, but it was reading the directory"),
]

CHECK_DATABASES = f"""{PYTHON} -c 'import sqlite3, sys
for path in sys.argv[1:]:
    print(*sqlite3.connect(path).execute("pragma integrity_check").fetchone())' ~/.codex/*.sqlite"""


@pytest.fixture
def packages():
    with registry() as server:
        yield server


@pytest.fixture(params=AGENTS)
def script(request, server, packages, scale):
    server.script = Script(AGENTS[request.param], packages.address, scale(6, 25))
    return server.script


@pytest.fixture
async def root(project, packages, script):
    if source := os.environ.get("AGENT_PROJECT"):
        shutil.copytree(source, project, dirs_exist_ok=True)
    else:
        make_repository(project)
    async with sp.open(project, allow=[packages.address]) as scope:
        await scope.sh(f"export {NO_TELEMETRY}")
        yield scope


def main_requests(server, agent):
    return [body for body in server.requests if agent.has_tools(body) and not agent.is_subagent(body)]


def prompt_of(body, agent):
    """What a provider caches, in order, without the markers that move on with each call."""
    items = [{"content": body[name]} for name in agent.fields] + body[agent.conversation]
    return [json.dumps(as_blocks(unmarked(item))) for item in items]


def as_blocks(item):
    text = item.get("content")
    return {**item, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else item


def finished_commands(scope):
    asked = {each.event.at: json.dumps(each.event.args) for each in commits(scope, "tool.intent")}
    ended = (asked[each.event.at] for each in commits(scope, "tool.outcome"))
    return {name for text in ended for name in re.findall(r"/((?:main|sub)-\d+)", text)}


def is_subagents(outcome):
    return outcome.event.message.content == "Looked." or "/sub-" in str(outcome.event.message.tool_calls)


class Parent:
    """A finished session, which checks its forks."""

    def __init__(self, root, script, server, packages):
        self.script, self.server, self.packages = script, server, packages
        self.prompts = [prompt_of(body, script.agent) for body in main_requests(server, script.agent)]
        replies = [each for each in commits(root, "model.outcome") if not each.event.error]
        self._of_subagent = {each.event.at for each in replies if is_subagents(each)}
        # Codex does not wait for its subagent, whose calls may so come after the last reply, or get none.
        end = max(each.index for each in replies if not is_subagents(each))
        answered = {each.event.at for each in replies}
        self.calls = [
            each for each in commits(root, "model.intent") if each.index < end and each.event.at in answered
        ]

    async def resume(self, fork):
        """Has the fork end the server and finish. Returns whether it found the server by its id."""
        agent, finished, at = self.script.agent, finished_commands(fork), fork.head.event.at
        replies = sum(not is_subagents(each) for each in commits(fork, "model.outcome"))
        del self.server.requests[:], self.packages.ran[:]
        self.script.commands = 0
        assert "Done." in await fork.resume()
        assert not finished & set(self.packages.ran)
        requests = main_requests(self.server, agent)
        first = prompt_of(requests[0], agent)
        if at in self._of_subagent:
            assert first[: len(self.prompts[replies - 1])] == self.prompts[replies - 1]
        else:
            assert first == self.prompts[replies]
        if agent.program == "codex":
            assert set((await out(fork, CHECK_DATABASES)).split()) == {"ok"}
        return agent.stopped in json.dumps(requests[-1])


def check_turns(scope, main_calls):
    rows = [(summarise(row), row) for row in rows_of(scope.log())]
    assert [story.said for story, _ in rows if story.label == "user"] == ["Do it."]
    assert [row.number for _, row in rows if row.number] == [turn.number for turn in scope.turns()]
    above = next(one for (one, _), (_, row) in pairwise(rows) if row.depth)
    assert above.label == "t3" and "Look" in str(above.effects[0])
    assert any(row.depth and "/sub-0; ls" in str(effect) for story, row in rows for effect in story.effects)
    assert str(next(story for story, _ in rows if story.label == "t1").effects[0]).startswith("$ curl")
    turns = scope.turns()  # The subagent's calls are none of them.
    assert len(turns) == main_calls and (turns[-1].message.content, turns[-1].done) == ("Done.", True)
    assert any("package.json" in turn.diff.paths for turn in turns)


async def test_a_subagent_that_works_while_the_model_thinks_takes_no_turn(root, script, server):
    subagent_has_ended = threading.Event()

    def slow(body):
        if not script.agent.is_subagent(body) and "Look around." in json.dumps(body):
            subagent_has_ended.wait(60)
        if (reply := script(body)) == "Looked.":
            subagent_has_ended.set()
        return reply

    server.script = slow
    await root.run(script.task)
    check_turns(root, len(main_requests(server, script.agent)))


async def test_a_fork_at_any_call_carries_on_live_or_from_the_session_file(
    project, root, script, server, packages, scale
):
    assert "Done." in await root.run(script.task)
    assert {"main-0", "main-2", "sub-0"} <= set(packages.ran) and b"tiny" in await root.read("package.json")
    parent = Parent(root, script, server, packages)
    assert script.agent.stopped in "".join(parent.prompts[-1])
    check_turns(root, len(parent.prompts))
    for call in parent.calls:
        fork = await root.fork(call)
        has_server = "main-1" in finished_commands(fork)
        assert await parent.resume(fork) == has_server, call.index
        assert commits(fork, "process.restart")[0].event.restored
        await fork.close()

    await root.close()
    cli(project, "gc", "--cache")
    async with sp.open(project, allow=[packages.address]) as other:
        for call in parent.calls[1 :: scale(3, 1)]:
            fork = await other.fork(call)
            has_started = "main-1" in finished_commands(fork)
            is_stopping = any(script.is_stop(str(each.event)) for each in commits(fork, "tool.intent"))
            with pytest.warns(UserWarning, match="from its own session file") as said:
                await parent.resume(fork)
            (note,) = (str(each.message) for each in said)
            assert commits(fork, "process.restart")[0].event.notes == (note,)
            if not is_stopping:  # Once the server is told to end, a call may come before it has or after.
                assert (SERVER in note) == has_started
            prompts = [prompt_of(body, script.agent) for body in main_requests(server, script.agent)]
            if len(prompts) > 1:  # The agent that came back has images again.
                await (await fork.fork(commits(fork, "model.intent")[-1])).resume()
                assert prompt_of(server.requests[-1], script.agent) == prompts[-1]


async def test_forks_of_forks(root, script, server, packages, scale):
    depth, scope = scale(3, 20), root
    script.commands = 4
    await root.run(script.task)
    for _ in range(depth):
        ending = next(each for each in commits(scope, "tool.intent") if script.is_stop(str(each.event)))
        before = [
            each for each in commits(scope, "model.intent") if each.event.at == ending.event.at[:-1] + "0"
        ]
        scope = await scope.fork(before[0])
        finished = finished_commands(scope)
        script.commands += 1
        packages.ran.clear()
        assert "Done." in await scope.resume()
        assert [name for name in packages.ran if name.startswith("main")] == [f"main-{script.commands - 1}"]
        assert not finished & set(packages.ran)
        assert script.agent.stopped in json.dumps(main_requests(server, script.agent)[-1])
    assert (await scope.read("NOTES")).split() == [b"%d" % n for n in range(2, depth + 4)]
    if script.agent.program == "codex":
        assert set((await out(scope, CHECK_DATABASES)).split()) == {"ok"}


async def test_a_note_on_the_first_call_and_bisect_and_compress(root, script, server):
    agent = script.agent

    def detour(body):
        text = json.dumps(body[agent.conversation])
        commands = ["touch made"] if "Go straight." in text else ["ls -a", "rm README", "touch made"]
        return next((agent.shell(each) for each in commands if each not in text), "Done.")

    @sp.task
    async def advisor(run: str, failed: list[str]) -> Shortcut:
        assert "rm README" in run
        return Shortcut(2, "Go straight.")

    server.script = detour
    await root.run(script.task)
    broken = await root.bisect("test -e README")
    assert broken == commits(root, "tool.outcome")[1]
    report = await compress(root, "test -e made", advisor=advisor)
    assert (report.calls_before, report.calls_after) == (4, 3)

    fork = await root.fork(commits(root, "model.intent")[0])
    await fork.inject("Go straight.")
    await fork.resume()
    assert (await fork.diff(root.log()[0])).own_paths() == ["made"]
    first, second = (prompt_of(body, agent) for body in server.requests[-2:])
    assert second[: len(first)] == first
    roles = [json.loads(each).get("role") for each in second]
    assert ("system", "user") not in pairwise(roles)


async def test_a_finished_agent_takes_a_follow_up(root, script, server):
    agent = script.agent

    def obey(body):
        text = json.dumps(body[agent.conversation])
        commands = ["touch one", "touch two"] if "And another." in text else ["touch one"]
        return next((agent.shell(each) for each in commands if each not in text), f"Made {len(commands)}.")

    server.script = obey
    assert "Made 1." in await root.run(script.task)
    await root.inject("And another.")
    assert "Made 2." in await root.resume()
    assert [turn.diff.own_paths() for turn in root.turns()] == [["one"], [], ["two"], []]


@pytest.mark.parametrize("name", AGENTS)
def test_piped_input_and_an_agent_that_saves_no_session(project, server, name):
    agent, unsaved = AGENTS[name], {"claude": "--no-session-persistence", "codex": "--ephemeral"}[name]
    make_repository(project)
    server.script = [agent.shell("echo x >> tally"), agent.shell("echo y >> tally"), "Done."]
    for branch, flags, way in (("b", [], "its own session file"), ("c", [unsaved], "could not resume")):
        server.requests.clear()
        words = (
            "wrap",
            "-e",
            NO_TELEMETRY,
            "--name",
            branch,
            "--processes",
            "restart",
            "--",
            *agent.command,
            *flags,
        )
        cli(project, *words, input="The log.\n")
        assert "The log." in json.dumps(server.requests[0])
        calls = [each for each in json_lines(project, "log", branch) if each["kind"] == "model.intent"]
        cli(project, "fork", f"{branch}@{calls[1]['step']}", f"{branch}2")
        assert way in cli(project, "resume", f"{branch}2").stderr
        _, recorded, _, again, _ = server.requests
        assert prompt_of(again, agent) == prompt_of(recorded, agent)
        assert cli(project, "show", f"{branch}2:tally").stdout == "x\ny\n"
