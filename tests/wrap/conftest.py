import shutil
from pathlib import Path

import pytest
from model_server import ModelServer


@pytest.fixture
def project(project):
    """With the agents in it."""
    shutil.copytree(Path(__file__).parent / "agents", project / "programs")
    return project


@pytest.fixture
def server(monkeypatch, no_outside_settings):
    with ModelServer([]) as running:
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        yield running
