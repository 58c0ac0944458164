"""A run that one version of Python recorded resumes and replays on another. The tasks are in versions.py.

OTHER_PYTHON names an interpreter of another version that has Shepherd's dependencies.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shepherd as sp

OTHER_PYTHON = os.environ.get("OTHER_PYTHON")
MAIN = "import asyncio, sys, versions; asyncio.run(versions.main(*sys.argv[1:]))"

pytestmark = pytest.mark.skipif(not OTHER_PYTHON, reason="needs OTHER_PYTHON")


def run_on(python, *args):
    path = f"{Path(sp.__file__).parent.parent}:{Path(__file__).parent.parent}"
    done = subprocess.run(
        [python, "-c", MAIN, *args], env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("recorder", ["this", "other"])
@pytest.mark.parametrize(
    ("task", "result"),
    [
        ("wait_for", [1, 2, ["a", 1, "ask a"], [1, "b"], 3]),
        ("gather", [["a", 1, "ask a"], [1, "b"], "c", 1]),
        ("as_completed", ["first", "second", "third", 1]),
        ("task_group", ["b", ["a", 1, "ask a"], 1]),
        ("timeouts", ["wait_for ran out", "timeout ran out", 1, "in time"]),
    ],
)
def test_a_run_goes_on_from_every_commit_on_the_other_version(project, recorder, task, result):
    first, second = (sys.executable, OTHER_PYTHON) if recorder == "this" else (OTHER_PYTHON, sys.executable)
    recorded, later = run_on(first, "record", project, task), run_on(second, "resume", project, task)
    assert recorded.pop("python") != later["python"], "OTHER_PYTHON has the same version as this one"
    assert recorded["result"] == result and later["resumed"]
    for index, resumed in later["resumed"].items():
        # A call that ran again would be twice among those performed, and a command twice in its file.
        assert resumed == recorded, f"from commit {index}"
    assert later["replayed"] == [result, True, []]
