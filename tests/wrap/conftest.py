import os
import shutil
from pathlib import Path

import pytest
from terminals import terminal


@pytest.fixture
def project(project):
    """With the agents in it."""
    shutil.copytree(Path(__file__).parent / "agents", project / "programs")
    return project


@pytest.fixture
def home(monkeypatch, tmp_path, no_outside_settings):
    """The real agents are on PATH, and have this empty home in place of that of whoever runs the tests."""
    if not os.environ.get("AGENT_BIN"):
        pytest.skip("needs the agents, in $AGENT_BIN")
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{os.environ['AGENT_BIN']}:{os.environ['PATH']}")
    return tmp_path / "home"


@pytest.fixture
def window(project, server):
    """A terminal in the project. It has the variables of the fixtures before it."""
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with terminal(project) as opened:
        yield opened
