"""The project's own checks, in .ci/, fail when they should."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import write

CI = Path(__file__).parent.parent / ".ci"


def python(directory, *args, **env):
    env = {**os.environ, "PYTHONPATH": str(directory), **env}
    return subprocess.run([sys.executable, *args], cwd=directory, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("text", "cycle"),
    [
        ("import os", None),
        ("import pack.a", "pack.b -> pack.inner.c -> pack.a"),
        ("def later():\n    from pack import a", "pack.b -> pack.inner.c -> pack.a"),
        ("if TYPE_CHECKING:\n    from ..a import A", "pack.b -> pack.inner.c -> pack.a"),
        ("from pack import NAME", "pack.b -> pack.inner.c -> pack -> pack.a"),
    ],
)
def test_an_import_cycle_is_found_wherever_the_import_stands(tmp_path, text, cycle):
    files = {"__init__": "import pack.a", "a": "import pack.b", "b": "import pack.inner.c"}
    for name, content in {**files, "inner/__init__": "", "inner/c": text}.items():
        write(tmp_path / "pack" / f"{name}.py", content)
    done = python(tmp_path, CI / "cycles.py", "pack")
    if cycle:
        assert done.returncode == 1 and f"pack.a:1 -> {cycle}\n" in done.stdout
    else:
        assert done.returncode == 0 and done.stdout.startswith("0 of the 5 modules")


ONE_SKIP = """
    import os, pytest

    @pytest.mark.skipif(not os.environ["READY"], reason="needs a tool")
    def test_tool(): pass

    @pytest.mark.xfail
    def test_known_fault(): assert False
"""
MODULE_SKIP = """
    import os, pytest

    if not os.environ["READY"]:
        pytest.skip("needs an extra", allow_module_level=True)

    def test_extra(): pass
"""


def test_a_skipped_test_has_to_run_in_another_stage_or_be_excused(tmp_path):
    def check(excused, *reports):
        done = python(tmp_path, CI / "skips.py", write(tmp_path / "excused", excused), *reports)
        return done.returncode, done.stdout

    write(tmp_path / "test_one.py", ONE_SKIP)
    write(tmp_path / "test_module.py", MODULE_SKIP)
    for report, ready in [("bare.xml", ""), ("ready.xml", "yes")]:
        python(
            tmp_path, "-m", "pytest", f"--junitxml={report}", READY=ready, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
        )

    status, said = check("", "bare.xml")
    assert status == 1 and "test_known_fault" not in said
    assert all(part in said for part in ("test_one::test_tool ran in no", "needs a tool", "needs an extra"))
    assert check("", "bare.xml", "ready.xml")[0] == 0
    assert check("# Why.\ntest_one::test_tool\n\ntest_module\n", "bare.xml")[0] == 0
    status, said = check("test_module\n", "bare.xml", "ready.xml")
    assert status == 1 and "test_module needs no excuse" in said


def test_an_unknown_stage_is_refused_before_anything_is_installed():
    done = subprocess.run(["bash", CI / "run", "lint", "tset"], capture_output=True, text=True)
    assert done.returncode == 2 and done.stdout == ""
    assert "no stage tset" in done.stderr and "newest" in done.stderr
