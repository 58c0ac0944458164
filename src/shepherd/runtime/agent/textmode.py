"""Text mode, for models that cannot call tools: calls are fenced blocks, and results are user messages."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, ToolSpec

SYSTEM = """\
You work on a project through a bash shell. To run a command, reply with it in a fenced block:

```bash
ls
```

You are then shown its output. When the task is done, reply with your answer and no fenced command."""

_SHELLS = ("bash", "sh", "shell")
_OPENING = re.compile(r"^[ \t]*(`{3,})[ \t]*(\w*)[^\n`]*$")
_HEREDOC = re.compile(r"(?<!<)<<-?[ \t]*['\"\\]?([A-Za-z_]\w*)")


def describe(tools: Sequence[ToolSpec]) -> str:
    if not tools:
        return ""
    lines = [f"- {tool.name}: {tool.description} {codec.encode(tool.parameters).decode()}" for tool in tools]
    return (
        "\n\nTo use one of these tools, reply with a fenced block labelled with its name that holds its "
        "arguments as JSON.\n" + "\n".join(lines)
    )


def calls(text: str, tools: Sequence[str]) -> list[ToolCall]:
    """The closed blocks that are labelled as a shell or a tool. A fence inside a here-document is text."""
    found = []
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if not (opening := _OPENING.match(line)):
            continue
        fence, label = opening.groups()
        body: list[str] = []
        heredoc = None
        for inner in lines:
            if heredoc is None and inner.strip() == fence:
                if label.lower() in _SHELLS:
                    found.append(ToolCall("bash", codec.encode({"command": "\n".join(body)}).decode()))
                elif label in tools:
                    found.append(ToolCall(label, "\n".join(body)))
                break
            body.append(inner)
            if heredoc is not None:
                heredoc = None if inner.strip() == heredoc else heredoc
            elif (begun := _HEREDOC.search(inner)) and re.search(rf"^\s*{begun[1]}\s*$", text, re.MULTILINE):
                heredoc = begun[1]
    return found


def results(messages: Sequence[Message]) -> Message:
    text = "\n\n".join(f"Output:\n{message.content}" for message in messages)
    return Message("user", text, images=tuple(image for message in messages for image in message.images))
