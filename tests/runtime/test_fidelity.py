"""Text, bytes and bodies mean what they say, whatever they happen to look like."""

import json
import subprocess
import sys

import pytest
from helpers import call

import shepherd as sp

PHP = '$handle = fopen("a", "r");'


async def test_text_and_keys_that_look_like_references_are_plain_data(root):
    @sp.task
    async def echo(data: dict[str, str]) -> dict[str, str]:
        await sp.sh("true")
        return data

    for data in ({"$handle": "x"}, {"$handle": "scope", "scope": "a"}, {"$$handle": "x", "code": PHP}):
        assert await root.run(echo, data) == data
        assert await (await root.fork(root.log()[-2])).resume() == data


async def test_a_model_can_say_handle(project):
    got = []

    @sp.tool(tier="pure")
    async def lint(code: str, names: dict[str, str]) -> None:
        """Check code."""
        got.append((code, names))

    @sp.task(tools=[lint])
    async def review() -> list[str]:
        """Review."""

    @sp.task
    async def lines() -> list[str]:
        return await sp.ask("Which?", returns=list[str])

    script = [call("lint", code=PHP, names={"$handle": "scope"}), call("finish", result=[PHP])]
    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        assert await root.run(review) == [PHP] and got == [(PHP, {"$handle": "scope"})]
        fork = await root.fork(model=sp.ScriptedModel([json.dumps([PHP])]))
        assert await fork.run(lines) == [PHP]


BODIES = '''
import shepherd as sp

@sp.task
async def alone() -> str:
    """Do it."""

@sp.task
async def passes() -> str:
    """Do it."""
    pass

@sp.task
async def dots() -> str:
    """Do it."""
    ...

@sp.task
async def baseline() -> None:
    """Do nothing."""
    return None

@sp.task
async def bare() -> None:
    """Do nothing."""
    return

import json
print(json.dumps({task.name: task.is_agent and task.__doc__ for task in (alone, passes, dots, baseline, bare)}))
'''


@pytest.mark.parametrize("flags", [[], ["-OO"]])
def test_only_a_function_without_a_body_is_an_agent(tmp_path, flags):
    (tmp_path / "bodies.py").write_text(BODIES)
    printed = subprocess.check_output([sys.executable, "-B", *flags, tmp_path / "bodies.py"])
    agents = dict.fromkeys(["alone", "passes", "dots"], "Do it.")
    assert json.loads(printed) == {**agents, "baseline": False, "bare": False}


async def test_output_keeps_its_exact_bytes(root, project):
    done = await root.sh(r"printf 'caf\xe9'; printf '\xff\0' >&2")
    assert (done.stdout, done.stderr) == ("caf\ufffd", "\ufffd\0")
    with sp.Store(project) as store:
        stored = store.commit(root.name).event
    assert (stored.stdout_bytes, stored.stderr_bytes) == (b"caf\xe9", b"\xff\0")
    assert (await root.sh("printf 'café \ufffd'")).stdout_bytes == "café \ufffd".encode()


async def test_the_agent_can_edit_a_line_that_is_not_utf8_as_it_was_shown(project):
    (project / "menu").write_bytes(b"caf\xe9 2\n")

    @sp.task
    async def reprice() -> str:
        """Raise the price."""

    script = [
        call("read_file", path="menu"),
        call("edit_file", path="menu", old=r"caf\xe9 2", new=r"caf\xe9 3"),
        "Done.",
    ]
    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        await root.run(reprice)
        assert r"caf\xe9 2" in root.messages()[3].content and await root.read("menu") == b"caf\xe9 3\n"
