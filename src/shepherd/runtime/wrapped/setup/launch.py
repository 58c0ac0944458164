"""How an agent is started: its command, its variables and the files that it finds."""

from __future__ import annotations

import stat
from dataclasses import dataclass, field
from io import BytesIO

from msgspec.structs import replace

from shepherd.runtime.wrapped.setup.clients import client_of
from shepherd.sandbox import hostview
from shepherd.trace.commits import State
from shepherd.trace.storage.trees import Entry
from shepherd.workspace.branch import LiveBranch

_CODEX_FILES = {
    "auth.json": '{"auth_mode": "apikey", "OPENAI_API_KEY": "shepherd-gateway"}',
    "config.toml": """model_provider = "shepherd"
sandbox_mode = "danger-full-access"

[model_providers.shepherd]
name = "OpenAI"
base_url = "http://127.0.0.1:47800/v1"
requires_openai_auth = true
""",
}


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
    if client_of(words) != "codex":
        return Launch(script, state)
    graph = branch.store.graph
    top = graph.trees.root(state.snapshot)
    layout = graph.layout.of(graph.trees, top)
    for name, text in _CODEX_FILES.items():
        parts = layout.locate(f"{layout.home}/.codex/{name}")
        if parts and graph.trees.find(top, parts) is None:
            ref, size = graph.trees.objects.put_file(BytesIO(text.encode()).read)
            top = graph.trees.put(top, parts, Entry(stat.S_IFREG | 0o600, 0, size, ref), None)
    return Launch(script, replace(state, snapshot=top.ref, tree=top.tree))
