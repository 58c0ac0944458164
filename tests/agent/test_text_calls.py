"""Tool calls that a server leaves in the reply's text."""

import json

import pytest
from models.support import commits, turns, work

import shepherd as sp
from shepherd.models import textcalls
from shepherd.runtime.agent import actions, codeblocks

one_format = pytest.mark.parametrize("provider", ["openai"])
LS = '{"name": "bash", "arguments": {"command": "ls"}}'
ONE = [("bash", {"command": "ls"})]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"I will look.\n<tool_call>\n{LS}\n</tool_call>", ONE),
        (f"<tool_call>{LS}", ONE),
        (f"<tool_call>{LS}</tool_call>\n<tool_call>{LS}</tool_call>", ONE * 2),
        (f"<tool_call>{LS}</tool_call>\nIt printed nothing.\n<tool_call>{LS}</tool_call>", ONE),
        ("<tool_call>{'name': 'bash', 'arguments': {'command': 'ls'}}</tool_call>", ONE),
        ('<tool_call>{"name": "bash", "arguments": {"command": "a\nb"}}', [("bash", {"command": "a\nb"})]),
        (
            "<tool_call>\n<function=bash>\n<parameter=command>\n12\n</parameter>\n"
            "<parameter=timeout>\n5\n</parameter>\n</function>\n</tool_call>",
            [("bash", {"command": "12", "timeout": 5})],
        ),
        (f"[TOOL_CALLS][{LS}]", ONE),
        ('[TOOL_CALLS]bash[ARGS]{"command": "ls"}', ONE),
        ('<|python_tag|>{"name": "bash", "parameters": {"command": "ls"}}', ONE),
        (LS, ONE),
        (f"First this:\n\n```json\n{LS}\n```\n\nThen this:\n```json\n{LS}\n```", ONE),
        (f"```json\n{LS}\n```\n```json\n{LS}\n```", ONE * 2),
        (
            "{'type': 'function', 'function': {'name': 'bash', 'arguments': {'command': 'echo }'}}}\nIt ran {}.",
            [("bash", {"command": "echo }"})],
        ),
        ('Look:\n{"name": "bash", "arguments": {"command": "ls" "-l"}}', []),
        ('```json\n{"name": "bash", "version": "5.2"}\n```', None),
        ('<tool_call>{"name": "bash", "arguments": {"command": "rm -r /tmp/', []),
        ("<|tool_calls_section_begin|>functions.bash:0", []),
        (f"A call looks like `<tool_call>{LS}</tool_call>`.", None),
        (f"For example:\n```\n<tool_call>{LS}</tool_call>\n```", None),
        (f"<think>Perhaps <tool_call>{LS}</tool_call></think>No need.", None),
        ('{"name": "Ada", "arguments": {}}', None),
        ("Done.", None),
    ],
)
def test_the_forms_of_a_call(text, calls):
    found = textcalls.find(text, [action.spec for action in actions.STANDARD.values()])
    assert (found and [(each.name, json.loads(each.arguments)) for each in found.calls]) == calls


async def test_the_call_runs_and_the_model_gets_its_real_result(scope, server):
    call = '<tool_call>\n{"name": "bash", "arguments": {"command": "cat README | tee copy"}}\n</tool_call>'
    server.script = [f"{call}\nThe file says goodbye.", "Done."]
    assert await scope.run(work) == "Done."
    assert await scope.read("copy") == b"hello\n"
    assert "<tool_response>\\nhello\\n</tool_response>" in json.dumps(turns(server.requests[1])[-1])
    assert b"goodbye" not in server.sent[1]
    assert commits(scope, "model.outcome")[0].info["trimmed"] == "\nThe file says goodbye."
    assert (await scope.replay()).diverged_at is None


@one_format
async def test_calls_that_cannot_be_read_stop_the_run_with_the_cause(scope, server):
    server.script = lambda body: "<tool_call>bash<arg_key>command</arg_key></tool_call>"
    with pytest.raises(sp.ModelError, match=r"left 4 tool calls in a row as text.*--jinja"):
        await scope.run(work)
    assert "cannot be read" in turns(server.requests[-1])[-1]["content"]
    server.script = lambda body: "Done."
    assert await scope.resume() == "Done."


@one_format
async def test_a_model_that_shows_code_in_place_of_a_call_is_told_once(scope, server):
    code = "Here is the fix:\n```python\none = 2\n```"
    read = {"name": "read_file", "arguments": {"path": "src/app.py"}}
    server.script = [f"<tool_call>{json.dumps(read)}</tool_call>", code, code]
    assert await scope.run(work) == code
    assert "nothing was changed" in turns(server.requests[2])[-1]["content"]

    server.script = [
        tuple(read.values()),
        code,
    ]  # Where the server parses the calls, such a reply is the answer.
    assert await scope.run(work) == code


APP = "one = 1\ntwo = 2\nthree = 3\nfour = 4\nfive = 5\n"
SHOW_APP = '<tool_call>{"name": "bash", "arguments": {"command": "cat src/app.py README"}}</tool_call>'


@one_format
async def test_a_whole_file_in_a_code_block_is_saved_once_the_model_has_been_told_so(scope, server):
    fixed = APP.replace("= 3", '= "3"')
    server.script = [SHOW_APP, f"It was:\n```python\n{APP}```\nNow:\n```python\n{fixed}```\nOr `x`.", "Done."]
    assert await scope.run(work) == "Done."
    assert "it will be saved" in turns(server.requests[1])[-1]["content"]
    assert "Wrote src/app.py." in turns(server.requests[2])[-1]["content"]
    assert await scope.read("src/app.py") == fixed.encode()
    assert (await scope.replay()).diverged_at is None

    server.script = [answer := f"src/app.py was:\n```python\n{APP}```"]
    assert await scope.run(work) == answer
    assert await scope.read("src/app.py") == fixed.encode()


@pytest.mark.parametrize("block", ["three = 33\n", "import os\n" * 9, APP])
def test_an_excerpt_other_code_or_the_same_text_is_not_saved(block):
    files = {"src/app.py": APP.encode()}
    assert (
        codeblocks.write_call(f"src/app.py:\n```\n{block}```", "", lambda path: files.get(path, b"")) is None
    )


@one_format
async def test_a_model_is_told_when_its_write_changed_nothing(scope, server):
    server.script = [("write_file", {"path": "src/app.py", "content": APP}), "Done."]
    await scope.run(work)
    assert "nothing has changed" in turns(server.requests[1])[-1]["content"]
