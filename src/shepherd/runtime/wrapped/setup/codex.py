"""The set-up of Codex."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.clients import Invocation
from shepherd.runtime.wrapped.setup.codex_login import CodexAccount
from shepherd.runtime.wrapped.setup.documents import Document, table
from shepherd.runtime.wrapped.setup.home import Home
from shepherd.runtime.wrapped.setup.login import STAND_IN
from shepherd.runtime.wrapped.setup.secrets import is_secret_variable

_FOLDERS = ("rules", "prompts", "agents", "hooks", "scripts", "themes", "memories", "skills")
_VARIABLES = re.compile(r"RUST_LOG|CODEX_TUI_DISABLE_\w+|CODEX_APPLY_PATCH_\w+")
_HOST_SETTINGS = re.compile(
    r"model_providers|\w+_base_url|forced_\w+|\w+_credentials_store|otel|sqlite_home|log_dir|projects"
)
"""Settings that the gateway acts on, or that name the host's services, places and other projects."""
_PROVIDER_SETTINGS = re.compile(r"name|wire_api|requires_openai_auth|\w+_(max_retries|timeout_ms)")
_GATEWAY = "http://127.0.0.1:47800/v1"
"""Its address where the loopback is private. `_POINT_AT_GATEWAY` puts any other in its place."""
_POINT_AT_GATEWAY = (
    r"""[[ $(<~/.codex/config.toml) == *"\"$OPENAI_BASE_URL\""* ]] || """
    r"""sed -i -E -e "s|^((openai_)?base_url = ).*|\1\"$OPENAI_BASE_URL\"|" ~/.codex/config.toml; """
)
_NO_SANDBOX = "danger-full-access"
_WORKSPACE_WRITE = re.compile(r"""^(-s|--sandbox=|sandbox_mode=)?["']?workspace-write["']?$""")
"""The word of a command that asks for Codex's usual sandbox."""


def arrange(home: Home, invocation: Invocation) -> dict[str, str]:
    """Collects the files, and gives the variables."""
    account = CodexAccount(invocation)
    directory = account.directory
    home.move(directory, ".codex", "CODEX_HOME")
    stored = [account.credentials, table(account.config, "model_providers")]
    home.scrubber.remember(
        text for key, text in documents.strings(stored) if key != "env_key" and is_secret_variable(key, text)
    )
    # The stand-in is always a key. With a ChatGPT login, Codex would not start until it had reached chatgpt.com.
    home.add_stand_in(".codex/auth.json", {"auth_mode": "apikey", "OPENAI_API_KEY": STAND_IN})
    _add_config(home, directory)
    home.copy_settings(directory / "hooks.json")
    for name in ("AGENTS.md", "AGENTS.override.md"):
        home.copy(directory / name)
    for path in sorted(directory.glob("agents/*.toml")):
        home.add_settings(path, _settings(documents.read(path), {}))
    for folder in (*(directory / name for name in _FOLDERS), home.path / ".agents/skills"):
        home.copy_each(folder)
    home.copy(home.path / ".agents/plugins/marketplace.json")
    for marketplace in sorted(directory.glob("plugins/cache/*")):
        home.copy_each(marketplace)
    if warning := _sandbox_warning(account, invocation, home.project):
        home.warnings.append(warning)
    return {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}


def script_for(script: str, words: list[str], invocation: Invocation, project: Document) -> str:
    """The script, led to the gateway. A flag, or the `project`'s settings, may ask for a sandbox that cannot run."""
    if script == shlex.join(words) and tuple(words[1:]) == invocation.arguments:
        options = [_WORKSPACE_WRITE.sub(rf"\1{_NO_SANDBOX}", word) for word in invocation.options]
        if (
            _mode_of(project) == "workspace-write"
        ):  # Any flag of the user's comes later, and so counts for more.
            options = ["-c", f"sandbox_mode={_NO_SANDBOX}", *options]
        script = shlex.join([words[0], *options, *invocation.arguments[len(invocation.options) :]])
    return _POINT_AT_GATEWAY + script


def _add_config(home: Home, directory: Path) -> None:
    """Every provider leads to the gateway, which knows the real one."""
    main = documents.read(directory / "config.toml")
    profiles = {path: documents.read(path) for path in sorted(directory.glob("*.config.toml"))}
    # Codex compacts on the server only for a provider of this name. Its built-in one would try WebSockets first.
    providers: Document = {"shepherd": {"name": "OpenAI", "requires_openai_auth": True}}
    for config in (main, *profiles.values()):
        for name in table(config, "model_providers").keys() - {"amazon-bedrock"}:
            given = table(config, "model_providers", name)
            kept = {key: value for key, value in given.items() if _PROVIDER_SETTINGS.fullmatch(key)}
            providers[name] = table(providers, name) | kept
    for path, config in profiles.items():
        home.add_settings(path, _settings(config, providers))
    own = {
        "openai_base_url": _GATEWAY,
        "model_providers": {name: providers[name] | {"base_url": _GATEWAY} for name in sorted(providers)},
        "projects": home.own_projects(table(main, "projects")),
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        # Apps need the real login, and a snapshot of the shell would write --secret variables into the home.
        "features": {"apps": False, "remote_plugin": False, "shell_snapshot": False},
    }
    defaults: Document = {"model_provider": "shepherd", "sandbox_mode": _NO_SANDBOX}
    if not any(config.get("plugins") for config in (main, *profiles.values())):
        defaults |= {"features": {"plugins": False}}  # It would try to download their catalogue.
    home.add_settings(directory / "config.toml", documents.merged(defaults, _settings(main, providers)), own)


def _settings(config: Document, providers: Document) -> Document:
    config = {key: value for key, value in config.items() if not _HOST_SETTINGS.fullmatch(key)}
    if "model_provider" in config and str(config["model_provider"]) not in providers:
        config["model_provider"] = "shepherd"
    if mode := _mode_of(config):
        config.pop("default_permissions", None)
        config["sandbox_mode"] = mode if mode == "read-only" else _NO_SANDBOX
    return config


def _mode_of(config: Document) -> str:
    """The sandbox that settings ask for, if any."""
    return str(config.get("sandbox_mode") or config.get("default_permissions", "")).removeprefix(":")


def _sandbox_warning(account: CodexAccount, invocation: Invocation, project: Path) -> str:
    modes = [
        _mode_of(account.config),
        _mode_of(documents.read(project / ".codex/config.toml")),
        *invocation.values("-s", "--sandbox"),
    ]
    mode = next(filter(None, reversed(modes)), "")
    if mode == _NO_SANDBOX or invocation.has("--dangerously-bypass-approvals-and-sandbox", "--yolo"):
        return ""
    if mode == "read-only" or invocation.has("--approve-for-me"):
        return (
            "You have asked for Codex's own sandbox, which cannot run inside Shepherd's, so commands will fail in it. "
            f"Pass `--sandbox {_NO_SANDBOX}` to rely on Shepherd's alone."
        )
    return (
        "Codex's own sandbox cannot run inside Shepherd's, so it is off, and Codex will not ask before a command "
        "writes in the branch or uses its network. Your approval policy and rules still apply."
    )
