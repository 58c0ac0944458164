"""The tools that the agent loop offers a model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from msgspec import structs

from shepherd.engine import failures
from shepherd.engine.code import Definition
from shepherd.engine.run import Step, TaskContext
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.presentation.text import shortened
from shepherd.runtime import effects
from shepherd.runtime.agent.prompts import Prompts, prompts_of
from shepherd.runtime.task import Task
from shepherd.runtime.tool import Tool
from shepherd.runtime.values import Signature, object_schema
from shepherd.trace import codec, events, textfiles
from shepherd.trace.commits import Commit
from shepherd.trace.messages import ImageContent, ToolSpec, media_type_of

_SHOWN_CHARACTERS = 20_000
_SHOWN_LINES = 500
_MAX_IMAGE_BYTES, _MAX_IMAGE_PIXELS = 3_750_000, 8000
"""Anthropic takes an image of up to 5 MB in base64, and of up to this many pixels on a side."""


class Turn:
    """What an action needs: where to perform its effects, and how much time is left for them."""

    def __init__(self, context: TaskContext, seconds: float | None, head: Commit) -> None:
        self.context = context
        self.head = head
        """The commit of the turn's latest outcome."""
        self.seconds = seconds
        self.spent = 0.0
        self.prompts = prompts_of(context.version)

    def count(self, step: Step[Any]) -> Step[Any]:
        self.spent += step.result.info.get("seconds", 0.0)
        self.head = step.result
        return step

    async def perform(self, intent: events.Intent) -> Any:
        left = None if self.seconds is None else self.seconds - self.spent
        return self.count(await effects.perform(self.context, intent, seconds=left)).result.event


class Illustrated(NamedTuple):
    text: str
    images: tuple[ImageContent, ...] = ()


Shown = str | Illustrated


@dataclass(frozen=True)
class Action:
    spec: ToolSpec
    run: Callable[[Turn, dict[str, Any]], Awaitable[Shown]]
    """Takes the model's arguments as JSON, and gives what the model is shown."""
    ordered: bool = False
    """Whether it must keep its order among the other such calls of one reply."""


def shorten(text: str) -> str:
    return shortened(text, _SHOWN_CHARACTERS)


def as_text(data: object) -> str:
    """Recorded JSON as a model is shown it: a key that had to be escaped is as the user wrote it."""
    return (
        data
        if isinstance(data, str)
        else re.sub(r'([{,]")\$(\$+handle":)', r"\1\2", codec.encode(data).decode())
    )


def builtin(
    name: str, description: str, required: str, optional: str = "", *, ordered: bool = True
) -> Callable[[Callable[..., Awaitable[Shown]]], Action]:
    """Make an action of `function(turn, **arguments)`. Parameters are written as `name:type`, with spaces.

    The schema is spelt out, not generated, because it is part of every recorded request.
    """
    kinds = dict(each.split(":") for each in f"{required} {optional}".split())
    needed = [each.partition(":")[0] for each in required.split()]
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in kinds.items()},
        "required": needed,
    }
    python = {"string": str, "integer": int, "boolean": bool, "object": dict}

    def decorate(function: Callable[..., Awaitable[Shown]]) -> Action:
        async def run(turn: Turn, data: dict[str, Any]) -> Shown:
            given = {key: value for key, value in data.items() if value is not None}
            wrong = [
                key for key in given if key not in kinds or not isinstance(given[key], python[kinds[key]])
            ]
            if wrong or not given.keys() >= set(needed):
                raise InvalidValue(
                    f"Wrong arguments. {name} takes {required}"
                    + (optional and f", and optionally {optional}")
                )
            return await function(turn, **given)

        return Action(ToolSpec(name, description, schema), run, ordered)

    return decorate


@builtin(
    "bash",
    "Run a bash command. The working directory and exported variables carry over to the next command. "
    "There is no terminal and no input. timeout is in seconds, 600 by default.",
    "command:string",
    "timeout:integer",
)
async def bash(turn: Turn, command: str, timeout: int = 600) -> str:
    return shown_output(await turn.perform(effects.shell_intent(command, timeout)), timeout)


def shown_output(done: events.ShellOutcome, timeout: int) -> str:
    status = f"[timed out after {timeout} s]" if done.timed_out else f"[exit code {done.exit_code}]"
    parts = [done.stdout.rstrip("\n"), done.stderr.rstrip("\n"), status if done.exit_code else ""]
    return "\n".join(filter(None, parts)) or "[no output]"


@builtin(
    "read_file",
    f"Show a text file with line numbers, up to {_SHOWN_LINES} lines from start_line. "
    "A relative path starts at the project's root.",
    "path:string",
    "start_line:integer lines:integer",
)
async def read_file(turn: Turn, path: str, start_line: int = 1, lines: int = _SHOWN_LINES) -> Shown:
    data = effects.content(turn.context.run.branch, await turn.perform(events.ReadIntent(path)))
    if turn.prompts.knows_file_types:
        if media_type_of(data):
            return shown_image(path, data)
        if encoding := textfiles.wide_encoding(data):
            return f"[{path} is in {encoding}. Read it with iconv, and keep that encoding if you change it.]"
    if textfiles.is_binary(data):
        return f"[{path} is a binary file of {len(data)} bytes]"
    every = data.splitlines()
    first = max(start_line, 1)
    shown: list[str] = []
    room = _SHOWN_CHARACTERS - 100
    for number, line in enumerate(every[first - 1 : first - 1 + max(lines, 1)], first):
        text = f"{number}\t{line.decode(errors=turn.prompts.undecodable)}"
        if (room := room - len(text) - 1) < 0 and shown:
            break
        shown.append(text)
    if not shown or first - 1 + len(shown) < len(every):
        shown.append(f"[the file has {len(every)} lines]")
    return "\n".join(shown)


def shown_image(name: str, data: bytes) -> Illustrated:
    """An image that providers would refuse is described instead."""
    image = ImageContent.of(data)
    sides = (
        (int.from_bytes(data[16:20]), int.from_bytes(data[20:24])) if image.media_type == "image/png" else ()
    )
    if len(data) > _MAX_IMAGE_BYTES or any(side > _MAX_IMAGE_PIXELS for side in sides):
        limits = f"{_MAX_IMAGE_BYTES} bytes or {_MAX_IMAGE_PIXELS} pixels on a side"
        return Illustrated(f"[{name} is an image of over {limits}. Make a smaller copy to look at it.]")
    return Illustrated(f"[{name} is an image of {len(data)} bytes]", (image,))


@builtin(
    "write_file",
    "Create or replace a file. A relative path starts at the project's root.",
    "path:string content:string",
)
async def write_file(turn: Turn, path: str, content: str) -> str:
    data, present = content.encode(errors="replace"), b""
    if turn.prompts.knows_file_types:
        present = present_content(turn.head, path)
        data = textfiles.rewritten(path, present, content)
    await turn.perform(events.WriteIntent(path, data))
    return f"Wrote {path}." + (turn.prompts.unchanged if present and data == present else "")


def present_content(head: Commit, path: str) -> bytes:
    try:
        return head.read(path)
    except ShepherdError as error:
        if failures.interrupts(error):
            raise
        return b""  # The file is new, or the write itself will say what is wrong with the path.


@builtin(
    "edit_file",
    "Replace old with new in a file. old must match exactly, and once unless replace_all is true. "
    "A relative path starts at the project's root.",
    "path:string old:string new:string",
    "replace_all:boolean",
)
async def edit_file(turn: Turn, path: str, old: str, new: str, replace_all: bool = False) -> str:
    done: events.EditOutcome = await turn.perform(events.EditIntent(path, old, new, replace_all))
    return f"Edited {path} at line {done.line}" + (
        f" and {done.replaced - 1} more." if done.replaced > 1 else "."
    )


STANDARD = {action.spec.name: action for action in (bash, read_file, write_file, edit_file)}


def standard(prompts: Prompts) -> list[Action]:
    """The tools that every agent has, as that version describes them."""
    return [
        replace(action, spec=structs.replace(action.spec, description=prompts.descriptions[name]))
        if name in prompts.descriptions
        else action
        for name, action in STANDARD.items()
    ]


def open_parameters(signature: Signature, bound: dict[str, Any]) -> dict[str, Any]:
    """The schema of the arguments that are still to be given."""
    fields = {name: kind for name, kind in signature.parameters.items() if name not in bound}
    return object_schema(fields, [name for name in signature.required if name in fields])


def from_user(tool: Definition) -> Action:
    """A user's tool, or a task to be run as a subtask."""
    assert isinstance(tool, Tool | Task)
    bound = tool.arguments if isinstance(tool, Task) else {}

    async def run(turn: Turn, data: dict[str, Any]) -> str:
        arguments = tool.signature.decode(turn.prompts.data(data, "Arguments cannot hold references."), bound)
        step: Step[Any]
        if isinstance(tool, Task):
            step = await tool.with_arguments(arguments).perform(turn.context)
        else:
            step = await tool.perform(turn.context, arguments, turn.seconds)
        return as_text(getattr(turn.count(step).result.event, "result", None))

    description = inspect.cleandoc(tool.__doc__ or "")
    return Action(
        ToolSpec(tool.name, description, open_parameters(tool.signature, bound)), run, isinstance(tool, Task)
    )
