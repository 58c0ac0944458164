"""What the built-in agent tells a model, by version. A run goes on with the version that it was recorded with.

To change a text, add a version here, and raise `engine.run.VERSION` to it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime.values import REFERENCE, stored
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall

_ABOUT_A_CHANGE = re.compile(r"\b(?:bug|fix|chang|correct|replac|should|pass)", re.IGNORECASE)


@dataclass(frozen=True)
class Prompts:
    system: str = """\
You are a software engineer working on a project in a Linux sandbox. The shell starts at the project's root.
Look at the code before you change it, make focused edits, and check your work by running it.
Nobody can answer questions, so decide for yourself. When the task is done, reply without calling a tool."""
    cut_off: str = (
        "Your reply was cut off at the output limit, and nothing in it was run. Reply again, more briefly."
    )
    undecodable: str = "backslashreplace"
    """How `read_file` shows a byte that is not UTF-8."""
    refuses_references: bool = False
    descriptions: Mapping[str, str] = field(default_factory=dict)
    """The built-in tools' descriptions, where they differ from the first ones, which are in `actions`."""
    reads_instructions: bool = False
    """Whether AGENTS.md is added to the system prompt."""
    knows_file_types: bool = False
    """Whether `read_file` shows images and names UTF-16, and `write_file` minds what the file holds already."""
    runs_text_calls: bool = False
    """Whether a tool call that the server left as text is run."""
    unreadable_call: str = """\
Your tool call cannot be read, so nothing was run. Write it again as valid JSON:
<tool_call>
{"name": "TOOL", "arguments": {"KEY": "VALUE"}}
</tool_call>"""
    how_to_edit: str = (
        "If a fix is needed, say in one sentence why it fails. Then show the whole corrected file in a code block, "
        "and it will be saved. Only for a long file, call edit_file instead."
    )
    how_to_check: str = """\
Now check the change by running the tests or the code:
<tool_call>
{"name": "bash", "arguments": {"command": "..."}}
</tool_call>"""
    how_to_end: str = "The command succeeded. If the task is done, say so without a tool call."
    """These three follow the results of calls that came as text, since a small model soon forgets the form."""
    unchanged: str = " It had exactly this content already, so nothing has changed."
    no_call: str = "Your reply had no tool call, so nothing was changed or run."
    no_images: str = "\n[The model's server refused the image, so it is not shown.]"

    def reminder(self, call: ToolCall, result: Message, before: str) -> str:
        """The form of the reply that is likely to follow this call. `before` followed the call before it."""
        if call.name in ("edit_file", "write_file"):
            is_in_vain = result.is_error or result.content.endswith(self.unchanged)
            return self.how_to_edit if is_in_vain else self.how_to_check
        if call.name not in ("bash", "read_file") or result.is_error:
            return ""
        has_passed = call.name == "bash" and not re.search(r"\[(exit code|timed out) .*\]\Z", result.content)
        return (
            self.how_to_end
            if has_passed and before in (self.how_to_check, self.how_to_end)
            else self.how_to_edit
        )

    def objection(self, reminder: str, reply: str) -> str:
        """What to say to a reply that followed this reminder and had no call. Nothing, if it may be the answer.

        A small model often describes a change, or says that it has made one, in place of making it.
        """
        expected_more = reminder in (self.how_to_edit, self.how_to_check)
        is_about_code = "\n" in reply.strip() or _ABOUT_A_CHANGE.search(reply)
        return f"{self.no_call}\n{reminder}" if expected_more and is_about_code else ""

    def data(self, given: Any, refusal: str) -> Any:
        """A model's JSON as plain data, whatever its keys."""
        if self.refuses_references and REFERENCE in codec.encode(given).decode():
            raise InvalidValue(refusal)
        return stored(given)


_VERSIONS = {2: Prompts()}
_VERSIONS[1] = replace(_VERSIONS[2], undecodable="replace", refuses_references=True)
_VERSIONS[3] = replace(
    _VERSIONS[2],
    system="""\
You are a software engineer working on a project in a Linux sandbox. The shell starts at the project's root.
Read the code and run its tests before you change it, make focused edits, and check your work by running it. \
Nobody can answer questions, so decide for yourself.
Until the task is done, every reply is a tool call, with no explanation. \
Unless you have another way to call tools, a reply looks like this:
<tool_call>
{"name": "bash", "arguments": {"command": "cat main.py; python3 test_main.py"}}
</tool_call>
When the task is done, say briefly what you did.""",
    descriptions={
        "read_file": "Show a text file with line numbers, up to 500 lines from start_line, or show an image. "
        "A relative path starts at the project's root."
    },
    reads_instructions=True,
    knows_file_types=True,
    runs_text_calls=True,
)
_VERSIONS[4] = _VERSIONS[3]


def prompts_of(version: int) -> Prompts:
    if version not in _VERSIONS:
        raise ShepherdError("This agent was recorded by a later release.", hint="Upgrade shepherd-substrate.")
    return _VERSIONS[version]
