"""Tasks and helpers for the model tests. As a script, it resumes a branch: PROJECT BRANCH FATAL."""

import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

from model_server import Raw

import shepherd as sp
from shepherd.models.registry import Models

HELLO = (sp.Message("user", "Hi."),)


@sp.task
async def work(goal: str = "Tidy up.") -> str:
    """Work towards the goal."""


@sp.task
async def question(text: str = "Why?") -> str:
    return await sp.ask(text)


def bash(command):
    return ("bash", {"command": command})


def in_turn(server, *items):
    """A script that goes by the number of requests so far, and repeats its last item."""
    server.requests.clear()
    server.script = lambda body: items[min(len(server.requests), len(items)) - 1]


async def complete(model, messages=HELLO, **fields):
    models = Models()
    try:
        return await models.get(model).complete(sp.Request(tuple(messages), **fields))
    finally:
        await models.close()


def stream(*events):
    text = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\r\n\r\n" for each in events)
    return Raw(200, text, {"content-type": "text/event-stream"})


def commits(scope, kind):
    return [commit for commit in scope.log() if commit.event.kind == kind]


def turns(body):
    return body.get("messages") or body["input"]


def tool_results(body):
    """The id and text of each tool result in a request, in any of the formats."""
    found = []
    for item in turns(body):
        if item.get("role") == "tool":
            found.append((item["tool_call_id"], item["content"]))
        elif item.get("type") == "function_call_output":
            found.append((item["call_id"], item["output"]))
        elif item.get("role") == "user" and isinstance(item["content"], list):
            found += [(b["tool_use_id"], b["content"]) for b in item["content"] if b["type"] == "tool_result"]
    return found


_MARKER = re.compile(rb', ?"(cache_control|prompt_cache_breakpoint)": ?\{[^{}]*\}')


def prompt_bytes(sent):
    """The bytes of a request's tools, system text and turns, less cache markers and the last bracket."""
    text = _MARKER.sub(b"", sent).decode()
    decoder, fields, at = json.JSONDecoder(), {}, 0
    while text[at] != "}":
        name, at = decoder.raw_decode(text, text.index('"', at))
        start = at + len(re.match(r": ?", text[at:])[0])
        _, at = decoder.raw_decode(text, start)
        fields[name] = text[start:at]
    return "".join(fields.get(name, "") for name in ("tools", "system", "messages", "input"))[:-1].encode()


async def resume_elsewhere(project, branch, fatal=""):
    """Resume in a new process, and give its exit code. It is killed when it asks for the command `fatal`."""
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONHASHSEED": "random"}
    command = [sys.executable, "-m", "models.support", str(project), branch, fatal]
    return await (await asyncio.create_subprocess_exec(*command, env=env)).wait()


async def _resume(project, branch, fatal):
    async def die(intent):
        if intent.kind == "shell.intent" and intent.command == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    async with sp.open(project, branch=branch) as scope:
        with scope.intercept(die):
            await scope.resume()


if __name__ == "__main__":
    asyncio.run(_resume(*sys.argv[1:]))
