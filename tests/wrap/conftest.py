import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    """With the agents in it."""
    shutil.copytree(Path(__file__).parent / "agents", project / "programs")
    return project
