"""Bringing a branch's changes into the real directory."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import cli, git, make_repository, on_disk, out, write

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


async def test_apply_can_be_undone_and_done_again(project, root):
    before = on_disk(project)
    await out(root, "echo new > README; rm -r src; echo x > src; mkdir -p a/b; ln -s ../README a/link")
    await root.apply()
    after = on_disk(project)
    assert set(after) == {"README", "src", "a/link"} and (project / "a" / "b").is_dir()
    await root.apply(undo=True)
    assert on_disk(project) == before and not (project / "a").exists()
    await root.apply()
    assert on_disk(project) == after


async def test_the_users_own_work_meanwhile_is_kept(project):
    make_repository(project)
    async with sp.open(project) as root:
        await out(root, "sed -i s/one/eins/ src/app.py; git commit -qam Agent")
        write(project / "committed", "1")
        git(project, "add", "committed")
        git(project, "commit", "-qm", "User")
        write(project / "staged", "2")
        git(project, "add", "staged")
        app = project / "src" / "app.py"
        app.write_text(app.read_text().replace("five", "cinq"))
        report = await root.apply()
    assert (report.paths, report.left_out) == (["src/app.py"], [".git"])
    assert app.read_text().split()[::12] == ["eins", "cinq"]
    assert git(project, "log", "--format=%s").stdout == "User\nStart\n"
    assert git(project, "status", "--porcelain").stdout == " M src/app.py\nA  staged\n"


async def test_a_conflict_with_the_directory_writes_nothing(project, root):
    await out(root, "echo agent > README; touch other")
    write(project / "README", "user\n")
    before = on_disk(project)
    with pytest.raises(sp.MergeConflict) as conflict:
        await root.apply()
    assert conflict.value.paths == ["README"] and on_disk(project) == before
    await root.apply(on_conflict="theirs")
    await root.apply(undo=True)
    assert on_disk(project) == before


async def test_a_second_apply_takes_only_what_is_new(project, root):
    await out(root, "echo first > README")
    await root.apply()
    await out(root, "echo second > README")
    await root.apply()
    assert (project / "README").read_text() == "second\n"


async def test_ignored_paths_are_left_out_unless_asked_for(project, root):
    await out(root, "echo build/ > .gitignore; mkdir build; touch build/out")
    assert (await root.apply()).left_out == ["build"]
    assert not (project / "build").exists()
    await root.apply(ignored=True)
    assert (project / "build" / "out").exists()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
async def test_only_the_edited_file_is_touched_so_make_rebuilds_only_it(project):
    write(
        project / "Makefile",
        "all: $(patsubst %.sh,%.out,$(wildcard *.sh))\n%.out: %.sh\n\t@echo $<; cp $< $@\n",
    )
    for n in range(100):
        write(project / f"{n}.sh", "true\n").chmod(0o755)
        os.utime(project / f"{n}.sh", (1000, 1000))
    subprocess.run(["make"], cwd=project, check=True, capture_output=True)
    async with sp.open(project) as root:
        await out(root, "echo false > 7.sh")
        assert await out(await root.fork(), "make") == "7.sh\n"
        await root.apply()
    assert os.access(project / "7.sh", os.X_OK)
    assert sum((project / f"{n}.sh").stat().st_mtime == 1000 for n in range(100)) == 99
    assert subprocess.check_output(["make", "--no-print-directory"], cwd=project) == b"7.sh\n"


DIE_MIDWAY = """
import os, sys
from shepherd.cli.main import main

def die(event, arguments):
    if event == "os.rename" and os.fsdecode(arguments[1]).endswith("f5"):
        os.kill(os.getpid(), 9)

sys.addaudithook(die)
main(["apply", "work"])
"""


@pytest.mark.parametrize("undo", [False, True])
def test_an_apply_that_was_killed_halfway_is_finished_or_taken_back(project, undo):
    before = on_disk(project)
    cli(project, "new", "work")
    cli(project, "exec", "work", "--", "for n in $(seq 9); do echo $n > f$n; done; echo new > README")
    assert subprocess.run([sys.executable, "-c", DIE_MIDWAY], cwd=project).returncode == -9
    assert 0 < len(list(project.glob("f?"))) < 9
    assert "cut short" in cli(project, "new", "other", status=1).stderr
    cli(project, "apply", "work", *["--undo"] * undo)
    expected = before.keys() | ({f"f{n}" for n in range(1, 10)} if not undo else set())
    assert on_disk(project).keys() == expected
    assert (project / "README").read_text() == ("hello\n" if undo else "new\n")
