"""The built-in agent, driven through the real SDKs by a scripted server."""

import asyncio
import json
import threading
from dataclasses import dataclass

import pytest
from model_server import Answer
from models.support import bash, commits, question, tool_results, turns, work

import shepherd as sp
from shepherd.runtime.agent import textmode

one_format = pytest.mark.parametrize("provider", ["openai"])


@dataclass
class Verdict:
    passed: bool
    failures: list[str]


@sp.task
async def judge() -> Verdict:
    """Run the tests."""


def shown(server):
    return [text for _, text in tool_results(server.requests[-1])]


async def test_the_editor_and_the_shell_share_the_files(scope, server, project):
    server.script = [
        ("read_file", {"path": "src/app.py", "start_line": 2, "lines": 2}),
        ("edit_file", {"path": "src/app.py", "old": "two = 2", "new": "two = 22"}),
        ("write_file", {"path": "new/check.sh", "content": "grep two src/app.py; exit 3\n"}),
        bash("sh new/check.sh"),
        "Done.",
    ]
    assert await scope.run(work, "Double two.") == "Done."
    assert shown(server) == [
        "2\ttwo = 2\n3\tthree = 3\n[the file has 5 lines]",
        "Edited src/app.py at line 2.",
        "Wrote new/check.sh.",
        "two = 22\n[exit code 3]",
    ]
    assert scope.messages()[1].content == "Work towards the goal.\n\n<goal>\nDouble two.\n</goal>"
    assert "two = 2\n" in (project / "src" / "app.py").read_text()


@one_format
async def test_mistakes_are_shown_to_the_model(scope, server):
    async def guard(intent):
        return sp.Deny("Keep the README.") if getattr(intent, "command", "") == "rm README" else None

    mistakes = [
        ("edit_file", {"path": "src/app.py", "old": " = ", "new": "="}),
        ("edit_file", {"path": "src/app.py", "old": "six", "new": "6"}),
        ("read_file", {"path": "missing"}),
        ("bash", {"cmd": "ls"}),
        ("bash", "[]"),
        ("teleport", {}),
        bash("rm README"),
    ]
    server.script = [mistakes, "Done."]
    start = scope.head
    with scope.intercept(guard):
        await scope.run(work)
    assert [message.is_error for message in scope.messages() if message.role == "tool"] == [True] * 7
    assert "takes command:string" in shown(server)[3]
    assert "There is no tool teleport" in shown(server)[5]
    assert "Keep the README." in shown(server)[6]
    assert scope.head.tree == start.tree


@one_format
async def test_long_output_keeps_both_ends(scope, server):
    server.script = [bash("seq 20000"), "Done."]
    await scope.run(work)
    (text,) = shown(server)
    assert text.startswith("1\n2\n")
    assert text.endswith("\n20000")
    assert "characters cut" in text
    assert len(text) < 21_000


async def test_tools_run_at_once_and_commands_in_order(scope, server):
    together, ran = asyncio.Barrier(2), []

    @sp.tool
    async def meet(name: str) -> str:
        """Wait for the other."""
        await together.wait()
        ran.append(name)
        return name.upper()

    calls = [("meet", {"name": "a"}), bash("echo 1 > n"), ("meet", {"name": "b"}), bash("cat n")]
    server.script = [calls, "Done."]
    await scope.run(work.options(tools=[meet]))
    assert shown(server) == ["A", "[no output]", "B", "1"]
    assert b"Wait for the other." in server.sent[0]

    fork = await scope.fork(commits(scope, "model.intent")[1])
    assert await fork.resume() == "Done."
    assert server.sent[2] == server.sent[1]
    assert sorted(ran) == ["a", "b"]


async def test_an_invalid_result_is_asked_for_again(scope, server):
    server.script = [
        "It went well.",
        ("finish", {"result": {"passed": "perhaps"}}),
        ("finish", {"result": {"passed": False, "failures": ["test_login"]}}),
    ]
    assert await scope.run(judge) == Verdict(False, ["test_login"])
    assert "passed" in shown(server)[0]


@one_format
async def test_retries_of_a_result_come_to_an_end(scope, server):
    server.script = lambda body: "It went well."
    with pytest.raises(sp.InvalidValue, match="no valid result in 4 tries"):
        await scope.run(judge)
    assert len(server.requests) == 4


@one_format
async def test_ask_reads_json_out_of_prose(scope, server):
    @sp.task
    async def primes() -> list[int]:
        return await sp.ask("Which?", list[int])

    server.script = ["Two and three.", "Here:\n```json\n[2, 3]\n```"]
    assert await scope.run(primes) == [2, 3]
    assert "tools" not in server.requests[0]


@one_format
@pytest.mark.parametrize(
    ("option", "low", "message"),
    [("max_turns", 2, "its 2 turns"), ("max_tokens", 200, "220 of its 200 tokens")],
)
async def test_a_limit_stops_the_task_until_it_is_raised(scope, server, option, low, message):
    server.script = [bash("echo >> n"), bash("echo >> n"), bash("wc -l < n"), "Done."]
    with pytest.raises(sp.LimitExceeded, match=message):
        await scope.run(work.options(**{option: low}))
    with pytest.raises(sp.LimitExceeded, match=message):
        await scope.resume()
    assert len(server.requests) == 2
    assert await scope.resume(work.options(**{option: 1000})) == "Done."
    assert shown(server)[-1] == "2"


async def test_time_runs_out_during_a_reply(scope, server):
    released = threading.Event()
    server.script = [Answer("Done.", midway=released.wait)]
    try:
        with pytest.raises(sp.LimitExceeded, match="used up its time"):
            await scope.run(work.options(timeout=0.2))
    finally:
        released.set()
    assert await scope.resume(work.options(timeout=120)) == "Done."


@one_format
async def test_time_runs_out_during_a_command(scope, server):
    server.script = ["Because."]
    await scope.run(question)
    server.script = [bash("sleep 600"), "Done."]
    with pytest.raises(sp.LimitExceeded, match="used up its time"):
        await scope.run(work.options(timeout=1))
    assert (await scope.sh("echo free")).stdout == "free\n"


@one_format
async def test_replies_that_are_always_cut_off_stop_the_task_until_the_limit_is_raised(scope, server):
    server.script = lambda body: (
        Answer("Well,", stop="length") if body["max_completion_tokens"] < 9 else "Done."
    )
    with pytest.raises(sp.LimitExceeded, match="4 replies in a row were cut off"):
        await scope.run(work.options(max_output_tokens=1))
    assert await scope.resume(work.options(max_output_tokens=9)) == "Done."


@one_format
async def test_ask_accepts_a_cut_off_reply_only_under_a_limit_of_the_users(scope, server):
    server.script = [Answer("Well,", stop="length")]
    assert await scope.run(question.options(max_output_tokens=2)) == "Well,"
    with pytest.raises(sp.ShepherdError, match="cut off"):
        await scope.run(question)


@one_format
async def test_a_note_during_the_last_reply_gets_another_turn(scope, server):
    async def add_note(intent):
        if intent.kind == "model.intent" and not intent.after:
            await scope.inject("Also the docs.")

    server.script = ["Done.", "Docs too."]
    with scope.intercept(add_note):
        assert await scope.run(work) == "Docs too."
    assert turns(server.requests[1])[-1]["content"] == "Also the docs."
    assert (await scope.replay()).diverged_at is None
    assert len(server.requests) == 2


async def test_text_mode(scope, server):
    @sp.tool
    async def double(n: int) -> int:
        """Twice n."""
        return 2 * n

    server.script = [
        'Two things.\n```bash\ncat README\n```\n```double\n{"n": 4}\n```',
        Answer("```sh\necho whole\n```\n```sh\nrm READ", stop="length"),
        '```json\n{"passed": true, "failures": []}\n```',
    ]
    assert await scope.run(judge.options(text_mode=True, tools=[double])) == Verdict(True, [])
    assert [message.content for message in scope.messages() if message.role == "user"][1:] == [
        "Output:\nhello\n\nOutput:\n8",
        "Output:\nwhole",
    ]
    assert not any("tools" in body for body in server.requests)
    assert b"Twice n." in server.sent[0]


@pytest.mark.parametrize(
    ("text", "commands"),
    [
        ("```python\nprint(1)\n```\nUse ```bash ls``` inline.", []),
        ("  ```Bash\r\nls\r\n  ```", ["ls"]),
        ("````bash\necho '\n```\n'\n````", ["echo '\n```\n'"]),
        ("```bash\ncat > a.md <<'EOF'\n```\nx\n```\nEOF\n```", ["cat > a.md <<'EOF'\n```\nx\n```\nEOF"]),
        ("```bash\necho $((1 << n))\n```", ["echo $((1 << n))"]),
        ("````markdown\n```bash\nrm README\n```\n````", []),
    ],
)
def test_fenced_commands(text, commands):
    assert [json.loads(call.arguments)["command"] for call in textmode.calls(text, [])] == commands
