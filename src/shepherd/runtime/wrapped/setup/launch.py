"""How an agent is started: its command, its variables and the files that it finds."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from shepherd.errors import InvalidValue
from shepherd.runtime.wrapped.setup import claude, codex, documents, gemini
from shepherd.runtime.wrapped.setup.clients import Invocation, invocation_in
from shepherd.runtime.wrapped.setup.home import File, Home, host_layout
from shepherd.runtime.wrapped.setup.lending import native_program
from shepherd.runtime.wrapped.setup.placing import BranchHome
from shepherd.runtime.wrapped.setup.secrets import holds_secret
from shepherd.sandbox import hostview
from shepherd.trace.commits import State
from shepherd.trace.images import settings_of
from shepherd.workspace.branch import LiveBranch

_ARRANGE = {"claude": claude.arrange, "codex": codex.arrange, "gemini": gemini.arrange}
_PROJECT_SETTINGS = {
    "claude": (".claude/settings.json", ".claude/settings.local.json", ".mcp.json"),
    "codex": (".codex/config.toml",),
    "gemini": (".gemini/settings.json",),
}


@dataclass(frozen=True)
class Launch:
    script: str
    state: State
    env: dict[str, str] = field(default_factory=dict)
    """Variables for the agent alone, which take precedence over the gateway's."""


def exposed(branch: LiveBranch, words: list[str]) -> tuple[str, ...]:
    """The host's directories that the command needs to see."""
    graph = branch.store.graph
    if settings_of(graph.trees, branch.head.root) is None:
        return hostview.environments(graph.layout, words)
    program = native_program(words)
    return (str(program.installation),) if program else ()


async def prepare(
    branch: LiveBranch, script: str, words: list[str], state: State, *, renew: bool = False
) -> Launch:
    """Give a known agent the user's set-up. `words` are those of the bash `script`.

    A home that has the set-up already is left alone. With `renew`, it gets what the user has changed since.
    """
    invocation = invocation_in(script)
    if invocation is None:
        return Launch(script, state)
    target = BranchHome(branch.store.graph, state, invocation.client)
    if renew or target.record is None:
        settings = branch.session.settings
        home = Home(
            host_layout(branch), target.layout, {*(settings["secrets"] or ()), *(settings["env"] or ())}
        )
        files, env = await asyncio.to_thread(_collect, home, invocation)
        for warning in target.update(files, env, home.warnings):
            branch.session.observer.warn(warning)
    return _launch(script, words, invocation, target)


def as_recorded(branch: LiveBranch, script: str, words: list[str], state: State, first_call: State) -> Launch:
    """Start an agent again on `state`, with the set-up that it had at its first call, and so the same prompt."""
    invocation = invocation_in(script)
    if invocation is None:
        return Launch(script, state)
    target = BranchHome(branch.store.graph, state, invocation.client)
    target.copy_from(BranchHome(branch.store.graph, first_call, invocation.client))
    return _launch(script, words, invocation, target)


def _launch(script: str, words: list[str], invocation: Invocation, home: BranchHome) -> Launch:
    state = home.state
    if home.record is None:  # The run was recorded by a release that gave agents no set-up.
        return Launch(script, state)
    if invocation.client == "codex":
        script = codex.script_for(script, words, invocation, home.project_settings(".codex/config.toml"))
    if home.is_in_image and (program := native_program(words)):
        script = program.as_fallback() + script
    env = {name: value for name, value in home.record.env.items() if name not in state.shell.env}
    return Launch(script, state, env)


def _collect(home: Home, invocation: Invocation) -> tuple[dict[str, File], dict[str, str]]:
    env = _ARRANGE[invocation.client](home, invocation)
    for name in _PROJECT_SETTINGS[invocation.client]:
        with suppress(InvalidValue):  # The agent will say what is wrong with the file.
            if holds_secret(documents.read(home.project / name)):
                home.warnings.append(
                    f"{name} may hold a secret, and the sandbox has it like any file of the project. "
                    "Move the secret to the settings in your home."
                )
    return home.files(), home.scrubber.variables | env
