import subprocess

import pytest
from helpers import write


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, no_outside_settings):
    """A user who has Git settings of their own."""
    settings = """
    [user]
    name = Ada
    email = ada@example.com
    [init]
    defaultBranch = main
    [protocol "file"]
    allow = always
    """
    monkeypatch.setenv("HOME", str(write(tmp_path / "home" / ".gitconfig", settings).parent))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def user():
    """Runs a script as that user, outside any sandbox, and gives its output."""

    def run(directory, script):
        done = subprocess.run(["bash", "-ec", script], cwd=directory, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}: {done.stdout}{done.stderr}"
        return done.stdout

    return run
