"""What the built-in agent tells a model, by version. A run goes on with the version that it was recorded with.

To change a text, add a version here, and raise `engine.run.VERSION` to it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime.values import REFERENCE, stored
from shepherd.trace import codec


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

    def data(self, given: Any, refusal: str) -> Any:
        """A model's JSON as plain data, whatever its keys."""
        if self.refuses_references and REFERENCE in codec.encode(given).decode():
            raise InvalidValue(refusal)
        return stored(given)


_VERSIONS = {2: Prompts()}
_VERSIONS[1] = replace(_VERSIONS[2], undecodable="replace", refuses_references=True)


def prompts_of(version: int) -> Prompts:
    if version not in _VERSIONS:
        raise ShepherdError("This agent was recorded by a later release.", hint="Upgrade shepherd-substrate.")
    return _VERSIONS[version]
