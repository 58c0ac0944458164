"""The set-up of Gemini CLI, which the gateway serves with GEMINI_API_KEY."""

from __future__ import annotations

import os
from pathlib import Path

from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.clients import Invocation
from shepherd.runtime.wrapped.setup.home import Home

_FOLDERS = ("commands", "agents", "hooks", "policies", "skills", "extensions")
_VARIABLES = ("GEMINI_MODEL", "GEMINI_CLI_TRUST_WORKSPACE")
_OWN_SETTINGS = {
    "security": {
        "auth": {"selectedType": "gemini-api-key"}
    },  # With any other, it refuses the gateway's address.
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "tools": {"sandbox": False},
}


def arrange(home: Home, invocation: Invocation) -> dict[str, str]:
    """Collects the files, and gives the variables."""
    directory = Path(os.path.abspath(os.environ.get("GEMINI_CLI_HOME") or home.path), ".gemini")
    home.move(directory, ".gemini")
    home.add_settings(directory / "settings.json", documents.read(directory / "settings.json"), _OWN_SETTINGS)
    trusted = directory / "trustedFolders.json"
    home.add_settings(trusted, {}, home.own_projects(documents.read(trusted)))
    home.copy_memory(directory / "GEMINI.md")
    for folder in (*(directory / name for name in _FOLDERS), home.path / ".agents/skills"):
        home.copy_each(folder)
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}
