import os

from helpers import SHEPHERD, cli, on_disk
from mcp import Client, StdioServerParameters


async def test_a_real_client_forks_and_merges(project):
    before = on_disk(project)
    server = StdioServerParameters(
        command=SHEPHERD[0], args=[*SHEPHERD[1:], "mcp"], cwd=project, env=dict(os.environ)
    )
    async with Client(server) as client:

        async def use(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            return result.content[0].text if result.is_error else result.structured_content

        offered = {tool.name for tool in (await client.list_tools()).tools}
        assert offered >= {"list", "read", "diff", "exec", "fork", "revert", "merge", "discard"}
        await use("fork", name="main")
        for name in ("one", "two"):
            await use("fork", ref="main", name=name)
            done = await use("exec", branch=name, command=f"echo {name} | tee README; touch $'{name}\\xff'")
            assert (done["exit_code"], done["stdout"]) == (0, f"{name}\n")
        assert "+one" in (await use("diff", ref="one"))["patch"]
        assert "README" in (await use("merge", ref="one", into="main"))["paths"]
        assert "README" in await use("merge", ref="two", into="main")
        assert (await use("read", ref="main", path="README"))["text"] == "one\n"
        assert (await use("read", ref="main", path="."))["entries"] == ["README", "one?", "src/"]
        cli(project, "exec", "main", "--", "true")  # The server holds no branch between calls.
        previous = (await use("revert", branch="main", to="main@0"))["previous"]
        assert (await use("read", ref="main", path="README"))["text"] == "hello\n"
        assert (await use("log", ref=previous, last=1))["steps"][0]["kind"] == "shell.outcome"
        await use("discard", branch="two")
        assert [each["name"] for each in (await use("list"))["branches"]] == ["main", "one"]
        assert "Did you mean main?" in await use("exec", branch="mian", command="true")
        assert "exists already" in await use("fork", name="main")
        assert "no unfinished task" in await use("resume", branch="main")
    assert on_disk(project) == before
