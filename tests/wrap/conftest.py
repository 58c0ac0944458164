import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    """With the agents in it."""
    shutil.copytree(Path(__file__).parent / "agents", project / "programs")
    return project


@pytest.fixture
def installed_agents(monkeypatch, tmp_path, no_outside_settings):
    """The agents are on PATH, and find none of the settings of whoever runs the tests."""
    programs = Path(os.environ["AGENT_BIN"])
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("SHEPHERD_EXPOSE", str(programs.parent))
