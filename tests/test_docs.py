"""The examples run: each `python` or `bash` block of the docs in a scratch project, and each file in examples/.

A `py` block needs the train extra, and gets a tiny model.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_repository
from model_server import ModelServer
from roots import make_task
from tiny import make_model

TOP = Path(__file__).parent.parent
PAGES = [*sorted(TOP.glob("*.md")), *sorted((TOP / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(
        block[1], block[2], id=f"{page.name}:{page.read_text().count(chr(10), 0, block.start()) + 1}"
    )
    for page in PAGES
    for block in re.finditer(r"^```(python|py|bash)\n(.*?)^```", page.read_text(), re.M | re.S)
]
# As a notebook or `python -m asyncio` would run it.
AWAITING = """
import ast, asyncio, gc, inspect, sys
gc.disable()  # It would double the time that the SDKs take to import.
result = eval(compile(sys.argv.pop(), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals())
if inspect.iscoroutine(result):
    asyncio.run(result)
"""


@pytest.mark.parametrize(("language", "text"), [each for each in BLOCKS if each.values[0] != "py"])
def test_a_block_runs(project, rootfs, owners, language, text):
    make_repository(project)
    (project.parent / "root").symlink_to(rootfs)
    make_task(project.parent / "tasks" / "answer")
    command = [sys.executable, "-c", AWAITING, text] if language == "python" else ["bash", "-ec", text]
    with ModelServer(lambda body: "Done.") as server:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {**os.environ, **server.env, "PATH": path, "SHEPHERD_MODEL": "openai:test"}
        done = subprocess.run(
            command, cwd=project, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("language", "text"), [each for each in BLOCKS if each.values[0] == "py"])
async def test_a_block_that_needs_a_model_runs(project, monkeypatch, language, text):
    """In this process, which has imported torch already."""
    pytest.importorskip("peft")
    make_model(project.parent / "model")
    monkeypatch.chdir(project)
    await eval(compile(text, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("beam_search", ["model: 4.0", "+2\n+2\n"]),
        ("best_of_n", ["model: True", "+42"]),
        ("guard", ["would delete 3 files", "diff --git a/a.tmp b/a.tmp\ndeleted file mode 100644\n\n"]),
        ("last_green", ["model: True", "+a = 1\n+b = 2\n"]),
        ("meta_meta", ["Reviewed and merged.", "+hello"]),
    ],
)
def test_an_example_does_what_it_says(name, expected):
    output = subprocess.check_output(
        [sys.executable, TOP / "examples" / f"{name}.py"], text=True, umask=0o022
    )
    assert all(part in output for part in expected), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
