"""Starting Claude Code and Codex again from the files in which they save a session."""

from __future__ import annotations

import json
import os
import re
import shlex
from itertools import takewhile

from shepherd.models.dialects.base import text_of
from shepherd.runtime.wrapped.exchange import Exchange
from shepherd.runtime.wrapped.gateway import MALFORMED, Call
from shepherd.runtime.wrapped.setup.clients import Invocation, client_of, invocation_in
from shepherd.runtime.wrapped.subagents import codex_turn, is_from_subagent
from shepherd.sandbox.protocol import NotResumed
from shepherd.trace.turns import ASIDE_PROMPTS

PROMPT = "This session was restored from its file, so its background tasks have stopped. Carry on."
"""An agent makes no call without a prompt. The model gets this one only if the agent was at rest."""

_TASK = '"$SHEPHERD_TASK"'
_SIMPLE_COMMAND = re.compile(r"""(?:'[^']*'|"(?:[^"$`\\]|\\.)*"|\\.|[^'"$`\\|&;<>()*?~#\n])*""", re.DOTALL)


def _claude_session(request: Call | Exchange) -> str | None:
    end = "".join(
        each.content for each in request.dialect.messages(request.items[-2:]) if each.role == "user"
    )
    if is_from_subagent(request) or any(text in end for text in ASIDE_PROMPTS):
        return None
    return str(json.loads(request.parameters["metadata"]["user_id"])["session_id"])


def _claude_command(arguments: list[str], session: str) -> list[str]:
    if any(word.startswith("--input-format") for word in arguments):
        raise NotResumed("it reads its prompts from its input")
    kept: list[str] = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        is_session_id = before in ("-r", "--resume", "--session-id") and not word.startswith("-")
        flags = ("--", "-c", "--continue", "-r", "--resume", "--session-id", "--fork-session")
        if not is_session_id and word.partition("=")[0] not in flags:
            kept.append(word)
    return [*kept, "--resume", session, "--", PROMPT]


def _codex_session(request: Call | Exchange) -> str | None:
    turn = codex_turn(request)
    is_main = turn["request_kind"] == "turn" and turn["thread_source"] == "user"
    return str(turn["thread_id"]) if is_main else None


def _codex_command(arguments: list[str], session: str) -> list[str]:
    options = list(takewhile(lambda word: word not in ("resume", "fork"), arguments))
    return [*(word for word in options if word not in ("-", "--")), "resume", session, PROMPT]


_ADAPTERS = {"claude": (_claude_session, _claude_command), "codex": (_codex_session, _codex_command)}


class SessionFile:
    def __init__(self, script: str, invocation: Invocation) -> None:
        self._script, self._invocation = script, invocation
        self._session, self._command = _ADAPTERS[invocation.client]

    def session_of(self, request: Call | Exchange) -> str | None:
        """The session's id, unless the request is a subagent's, or one on the side."""
        try:
            return self._session(request) if request.dialect.tools(request.items) else None
        except MALFORMED:
            return None

    def command(self, first: Exchange, session: str) -> list[str]:
        """The script's words, with the session to resume in place of the prompt of its `first` request."""
        if not _SIMPLE_COMMAND.fullmatch(self._script):
            raise NotResumed("its command is a shell script")
        words, arguments = shlex.split(self._script), list(self._invocation.arguments)
        program = ["env"] * ("=" in words[0]) + words[: len(words) - len(arguments)]
        blocks = (block for item in first.items for block in first.dialect.blocks(item))
        texts = {text_of(block.get("content", block)).strip() for block in blocks}
        return program + self._command(_without_prompt(arguments, texts), session)

    def is_own(self, command_line: str) -> bool:
        """Whether a process is the agent itself, or a helper program that comes with it."""
        program = command_line.partition(" ")[0]
        return os.path.basename(program).startswith(self._invocation.client) or bool(client_of([program]))


def _without_prompt(arguments: list[str], texts: set[str]) -> list[str]:
    """The prompt is the last argument that the model was sent. Piped input follows it on a line of its own."""
    for index, word in reversed(list(enumerate(arguments))):
        if word.strip() and any(f"{text}\n".startswith(f"{word.strip()}\n") for text in texts):
            return arguments[:index] + arguments[index + 1 :]
    return arguments


def session_file_of(script: str) -> SessionFile | None:
    """That of the agent which a bash script starts, if it is one of the two."""
    script = script.replace(_TASK, "").strip()
    invocation = invocation_in(script)
    return SessionFile(script, invocation) if invocation and invocation.client in _ADAPTERS else None
