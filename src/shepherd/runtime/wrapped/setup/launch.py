"""How an agent is started: its command, its variables and the files that it finds."""

from __future__ import annotations

from dataclasses import dataclass, field

from shepherd.sandbox import hostview
from shepherd.trace.commits import State
from shepherd.workspace.branch import LiveBranch


@dataclass(frozen=True)
class Launch:
    script: str
    state: State
    env: dict[str, str] = field(default_factory=dict)
    """Variables for the agent alone, which take precedence over the gateway's."""


def exposed(branch: LiveBranch, words: list[str]) -> tuple[str, ...]:
    """The host's directories that the command needs to see."""
    return hostview.environments(branch.store.graph.layout, words)


async def prepare(branch: LiveBranch, script: str, words: list[str], state: State) -> Launch:
    """`words` are those of the bash `script`."""
    return Launch(script, state)
