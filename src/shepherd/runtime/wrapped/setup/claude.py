"""The set-up of Claude Code."""

from __future__ import annotations

import os
import re
from pathlib import Path

from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.claude_login import ROUTING, ClaudeAccount, without_login
from shepherd.runtime.wrapped.setup.clients import Invocation
from shepherd.runtime.wrapped.setup.documents import Document, table
from shepherd.runtime.wrapped.setup.home import Home, absolute, main_work_tree
from shepherd.runtime.wrapped.setup.login import STAND_IN
from shepherd.runtime.wrapped.setup.secrets import is_credential_file, is_secret_variable

_FOLDERS = ("commands", "agents", "hooks", "scripts", "output-styles", "themes", "workflows", "skills")
_MEMORY = ("CLAUDE.md", "CLAUDE.local.md", ".claude/CLAUDE.md")
_VARIABLES = re.compile(
    r"(ANTHROPIC|CLAUDE|MCP)_\w+|DISABLE_\w*(CACHING|THINKING|COMPACT|COMMAND|WARNINGS)\w*|ENABLE_\w*TOOL\w*"
    r"|BASH_(DEFAULT|MAX)_\w+|MAX_(THINKING|MCP_OUTPUT)_TOKENS|API_TIMEOUT_MS|USE_BUILTIN_RIPGREP"
)
_OF_THE_HOST = re.compile(
    r"_(DIR|TMPDIR|FILE|CERT|SOCKET|PORT|PID|FD|DESCRIPTOR|URL|ENTRYPOINT|EXECPATH)$|SESSION|HOST"
)
"""Variables that name the host's files, or that a Claude Code around Shepherd has set for its own session."""
_OWN_VARIABLES = {
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # No settings file, not even the project's, leads round the gateway.
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    "IS_SANDBOX": "1",  # Without it, root may not skip permissions.
}
_NOT_A_CHOICE = re.compile(
    r"(?i:cache)|^last(?!Onboarding|ReleaseNotes)|^(userID|machineID|anonymousId|installMethod)$"
)
_STATE_TABLES = re.compile(
    r"mcpServers|tipsHistory|seenNotifications|allowedTools|(en|dis)abledMcp\w*Servers"
)


def arrange(home: Home, invocation: Invocation) -> dict[str, str]:
    """Collects the files, and gives the variables."""
    account = ClaudeAccount(invocation, home.host)
    directory = account.directory
    home.move(directory, ".claude", "CLAUDE_CONFIG_DIR")
    home.move(account.state_file, ".claude.json")
    stored = [
        account.credentials,
        {"key": account.state.get("primaryApiKey")},
        table(account.settings, "env"),
    ]
    home.scrubber.remember(text for key, text in documents.strings(stored) if is_secret_variable(key, text))
    home.add_settings(account.state_file, *_state(home, account))
    flagged = [absolute(each, home.project) for each in invocation.values("--settings", "--mcp-config")]
    for path in (directory / "settings.json", *flagged):
        if (
            os.path.isfile(path)
            and not path.is_relative_to(home.host.work_tree)
            and not is_credential_file(path)
        ):
            home.add_settings(path, _settings(documents.read(path)))
    home.copy(directory / "keybindings.json")
    _add_memory(home, account)
    for name in _FOLDERS:
        home.copy_each(directory / name)
    _add_plugins(home, directory / "plugins")
    _warn(home, account)
    return _variables(account)


def _settings(settings: Document) -> Document:
    """The gateway acts on the login and the provider. Claude Code's own sandbox cannot run inside ours."""
    settings = without_login(settings)
    if table(settings, "sandbox").get("enabled"):
        settings["sandbox"] = {"enabled": False}
    return settings


def _choices(state: Document) -> Document:
    """What the user has chosen or been shown, without the history, the caches and the account that lie beside it."""
    return {
        key: value
        for key, value in state.items()
        if _STATE_TABLES.fullmatch(key)
        or not (isinstance(value, dict | list) or _NOT_A_CHOICE.search(key) or _is_secret(key, value))
    }


def _is_secret(key: str, value: object) -> bool:
    return isinstance(value, str) and is_secret_variable(key, value)


def _state(home: Home, account: ClaudeAccount) -> tuple[Document, Document]:
    """The user's part of `.claude.json`, and Shepherd's."""
    projects = home.own_projects(table(account.state, "projects"))
    own: Document = {"customApiKeyResponses": {"approved": [STAND_IN[-20:]], "rejected": []}}
    if account.has_agreed("hasTrustDialogAccepted"):
        own["projects"] = {home.host.project: {"hasTrustDialogAccepted": True}}
    return _choices(account.state) | {
        "projects": {path: _choices(table(projects, path)) for path in projects}
    }, own


def _add_memory(home: Home, account: ClaudeAccount) -> None:
    home.copy_memory(account.directory / "CLAUDE.md")
    home.copy_each(account.directory / "rules")
    for path in sorted(account.directory.glob("rules/**/*.md")):
        home.copy_imports(path)
    for above in home.project.parents:
        if above.is_relative_to(home.path) and not above.is_relative_to(home.host.work_tree):
            for name in _MEMORY if above != home.path else _MEMORY[:2]:
                home.copy_memory(above / name)
    if account.has_agreed("hasClaudeMdExternalIncludesApproved"):
        for name in _MEMORY:
            home.copy_imports(home.project / name)
    for root in {main_work_tree(Path(home.host.work_tree)), home.host.work_tree}:
        home.copy(account.directory / "projects" / re.sub(r"[^A-Za-z0-9]", "-", root) / "memory")


def _add_plugins(home: Home, directory: Path) -> None:
    for name, key in (
        ("installed_plugins.json", "installPath"),
        ("known_marketplaces.json", "installLocation"),
    ):
        home.copy_settings(directory / name)
        for each, path in documents.strings(documents.read(directory / name)):
            if each == key:
                home.copy(Path(path))


def _warn(home: Home, account: ClaudeAccount) -> None:
    for name in account.ignored:
        home.warnings.append(
            f"The provider or login in {name} is not used. Put it in ~/.claude/settings.json, "
            "or in the settings of a project that you have trusted in `claude` outside Shepherd."
        )
    if any(table(documents.read(path), "sandbox").get("enabled") for path in account.project_files):
        home.warnings.append(
            "The project turns on Claude Code's own sandbox, which cannot run inside Shepherd's. "
            """If commands fail, pass --settings '{"sandbox": {"enabled": false}}'."""
        )
    elif table(documents.read(account.directory / "settings.json"), "sandbox").get("enabled"):
        home.warnings.append(
            "Claude Code's own sandbox cannot run inside Shepherd's, so it is off. Your permission rules still apply."
        )


def _variables(account: ClaudeAccount) -> dict[str, str]:
    env = {
        name: value
        for name, value in account.env.items()
        if _VARIABLES.fullmatch(name)
        and not (ROUTING.fullmatch(name) or _OF_THE_HOST.search(name) or is_secret_variable(name, value))
    }
    if not account.subscription:
        return env | _OWN_VARIABLES | {"ANTHROPIC_API_KEY": STAND_IN}
    plan = {
        "CLAUDE_CODE_SUBSCRIPTION_TYPE": "subscriptionType",
        "CLAUDE_CODE_RATE_LIMIT_TIER": "rateLimitTier",
    }
    env |= {
        name: str(account.subscription[key]) for name, key in plan.items() if account.subscription.get(key)
    }
    return env | _OWN_VARIABLES | {"ANTHROPIC_API_KEY": "", "CLAUDE_CODE_OAUTH_TOKEN": STAND_IN}
