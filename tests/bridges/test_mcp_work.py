"""Over MCP: work that outlasts a call, cancellation, large results, and the end of the server."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest
from helpers import SHEPHERD, cli, database, json_lines, wait_until, write
from mcp import Client, StdioServerParameters

LONG = "echo begun | tee begun; sleep 600"
TASKS = """
import asyncio, signal, sys, shepherd as sp

@sp.task
async def boss() -> str:
    print("Printed by a task.")
    await sp.sh("true")
    if "STOP=1" in sys.argv:
        signal.raise_signal(signal.SIGTERM)
        await asyncio.Future()
    forks = [await sp.current().fork(name=f"w{n}") for n in range(3)]
    await asyncio.gather(*(each.sh("sleep ${NAP:-0}") for each in forks))
    return "All done."
"""


class Tools:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert len(result.content[0].text.encode()) < 31_000
        return result.content[0].text if result.is_error else result.structured_content

    async def pages(self, tool, **arguments):
        pages = [await self(tool, **arguments)]
        while "next_offset" in pages[-1]:
            pages.append(await self(tool, **arguments, offset=pages[-1]["next_offset"]))
        return pages

    async def until(self, condition, tool, **arguments):
        while not condition(result := await self(tool, **arguments)):
            await asyncio.sleep(0.02)
        return result


@asynccontextmanager
async def connected(project, *flags):
    parameters = StdioServerParameters(
        command=SHEPHERD[0], args=[*SHEPHERD[1:], "mcp", *flags], cwd=project, env=dict(os.environ)
    )
    async with Client(parameters) as client:
        yield Tools(client)


@pytest.fixture
def unfinished(project):
    """The branch `boss`, whose task has yet to make its three forks."""
    write(project / "tasks.py", TASKS)
    cli(project, "run", "tasks.py:boss", "--name", "boss", "--secret", "STOP=1", status=130)


async def cancelled(call):
    call.cancel()
    await asyncio.gather(call, return_exceptions=True)


async def test_a_command_outlasts_its_call_and_keeps_its_work_when_cancelled(project):
    async with connected(project) as use:
        await use("fork", name="b")
        assert "started no work on b" in await use("wait", branch="b")
        assert "from 0 up" in await use("exec", branch="b", command="true", wait_seconds=-1)
        assert (await use("exec", branch="b", command="sleep 0.2; echo late", wait_seconds=0))["running"]
        assert (await use("wait", branch="b"))["stdout"] == "late\n"

        await use("exec", branch="b", command=LONG, wait_seconds=0)
        await use.until(lambda result: result["output"] == "begun\n", "wait", branch="b", seconds=0)
        assert "Call wait or cancel" in await use("exec", branch="b", command="true")
        assert "Call wait or cancel" in await use("discard", branch="b")
        done = await use("cancel", branch="b")
        assert (done["stdout"], done["timed_out"]) == ("begun\n", True)
        assert (await use("exec", branch="b", command="cat begun; rm begun"))["stdout"] == "begun\n"

        progress = asyncio.Event()

        async def heard(*_):
            progress.set()

        arguments = {"branch": "b", "command": LONG}
        call = asyncio.create_task(use.client.call_tool("exec", arguments, progress_callback=heard))
        await progress.wait()
        await use.until(lambda result: result["output"] == "begun\n", "wait", branch="b", seconds=0)
        await cancelled(call)  # As a client does at its timeout.
        assert (await use("wait", branch="b"))["stdout"] == "begun\n"
        assert cli(project, "exec", "b", "--", "cat", "begun").stdout == "begun\n"
        await use("exec", branch="b", command=f"rm begun; {LONG}", wait_seconds=0)
        await use.until(lambda result: result["output"] == "begun\n", "wait", branch="b", seconds=0)
    assert json_lines(project, "log", "b")[-1]["kind"] == "shell.outcome"


async def test_a_cancelled_meta_agent_frees_its_forks_and_can_be_resumed(project, unfinished):
    async with connected(project, "--secret", "NAP=600") as use:
        call = asyncio.create_task(use("resume", branch="boss"))
        for name in ("w0", "w1", "w2"):
            await use.until(lambda result: "shell.intent" in str(result), "log", ref=name, last=1)
        assert (await use("resume", branch="boss", wait_seconds=0))["running"]
        assert "A meta-agent is working" in await use("exec", branch="w2", command="true")
        await cancelled(call)
        assert (await use("exec", branch="w2", command="true"))["exit_code"] == 0
        cli(project, "exec", "w1", "--", "true")
        assert (await use("wait", branch="boss"))["cancelled"]
    async with connected(project) as use:
        assert (await use("resume", branch="boss", wait_seconds=0))["running"]
        assert "All done." in (await use("wait", branch="boss"))["result"]


async def test_large_results_come_in_pages_that_add_up(project):
    text = 'é€😀\t"\x01\n' * 9000
    (project / "text").write_text(text)
    async with connected(project) as use:
        await use("fork", name="main")
        await use("fork", ref="main", name="b")
        assert "".join(each["text"] for each in await use.pages("read", ref="b", path="text")) == text

        command = "mkdir d; zeros=$(printf %060d 0); for n in {1000..1599}; do echo $n > d/$n-$zeros; done"
        await use("exec", branch="b", command=command)
        names = [f"{number}-{'0' * 60}" for number in range(1000, 1600)]
        listed = await use.pages("read", ref="b", path="d")
        assert len(listed) > 1 and [name for each in listed for name in each["entries"]] == names
        pages = await use.pages("diff", ref="b")
        assert [path for each in pages for path in each["paths"]] == [f"d/{name}" for name in names]
        assert (
            "".join(each["patch"] for each in pages)
            == cli(project, "export", "b", "--format", "patch").stdout
        )
        one = await use("diff", ref="b", path=f"./d/{names[7]}")
        assert one["paths"] == [f"d/{names[7]}"] and one["patch"].endswith("+1007\n")
        merged = await use("merge", ref="b", into="main")
        assert len(merged["paths"]) + merged["paths_left_out"] == len(names)

        done = await use("exec", branch="b", command="cat text; cat text >&2")
        assert "characters cut" in done["stdout"] and done["stderr"].endswith(text[-100:])
        step = await use.pages("read", ref=f"b@{done['step']}")
        assert json.loads("".join(each["event"] for each in step))["stdout"] == text


async def test_a_long_conversation_is_paged_and_a_missing_key_is_explained(project, server, monkeypatch):
    server.script = [
        ("bash", {"command": f"seq {n}0000 {n}2500 #{'x' * 40_000 * (n == 2)}"}) for n in (1, 2, 3)
    ]
    server.script.append("Done.")
    cli(project, "run", "Count.", "--name", "b", "--model", "openai:test")
    for name in server.env:
        monkeypatch.delenv(name)
    async with connected(project) as use:
        pages = await use.pages("read", ref="b@-1")
        messages = [message for each in pages for message in each["messages"]]
        assert len(pages) > 2 and [each["role"] for each in messages].count("tool") == 3
        assert messages[-1]["content"] == "Done."
        await use("fork", ref="b@1", name="again")
        assert "client's settings for this server" in await use("resume", branch="again")
        hints = {tool.name: tool.annotations for tool in (await use.client.list_tools()).tools}
        assert (hints["fork"].destructive_hint, hints["fork"].open_world_hint) == (False, False)
        assert hints["discard"].destructive_hint and hints["wait"].read_only_hint


@pytest.mark.parametrize("ending", ["input", "signal"])
def test_the_server_ends_cleanly_with_nothing_but_its_protocol_on_its_output(project, unfinished, ending):
    client = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    messages = [
        {"id": 1, "method": "initialize", "params": client},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "resume", "arguments": {"branch": "boss"}}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*SHEPHERD, "mcp", "--secret", "NAP=600"], cwd=project, text=True, **pipes
    ) as process:
        process.stdin.writelines(json.dumps({"jsonrpc": "2.0", **each}) + "\n" for each in messages)
        process.stdin.flush()
        with database(project) as store:
            wait_until(lambda: store.execute("SELECT 1 FROM branches WHERE name = 'w2'").fetchall())
        if ending == "input":
            process.stdin.close()
        else:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == (0 if ending == "input" else 130)
        assert all(json.loads(line)["jsonrpc"] for line in process.stdout)
        errors = process.stderr.read()
    assert "Printed by a task." in errors and "Traceback" not in errors
    assert "All done." in cli(project, "resume", "boss").stdout
