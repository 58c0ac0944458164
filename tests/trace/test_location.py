"""Where a store lives, and what everyday commands on a project do to it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import (
    cache_of,
    cli,
    dies_after,
    git,
    in_namespaces,
    json_value,
    make_repository,
    on_disk,
    out,
    store_of,
    write,
)

import shepherd as sp
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.layout import is_within
from shepherd.trace.storage.tokens import ATTRIBUTE

SWEEP = """
find . -name '*.py' -exec sed -i s/one/uno/ {} +
find . -name node_modules -prune -exec rm -rf {} +
"""


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "data/shepherd/stores"


@pytest.fixture
def other_filesystem(tmp_path):
    directory = tempfile.mkdtemp(dir="/dev/shm")
    assert os.stat(directory).st_dev != tmp_path.stat().st_dev
    yield Path(directory)
    remove_tree(directory)


def bash(directory, script):
    subprocess.run(["bash", "-ec", script], cwd=directory, check=True)


def branches(directory):
    with sp.Store(directory) as store:
        return list(store.branches())


def start(project, name="work"):
    cli(project, "new", name)
    cli(project, "exec", name, "--", "echo kept > note")


def note(directory):
    return cli(directory, "exec", "work", "--", "cat note").stdout


async def test_nothing_appears_in_the_project(project, stores):
    before = sorted(project.rglob("*")), project.stat().st_mtime_ns
    async with sp.open(project) as root:
        await out(root, "touch new")
    assert (sorted(project.rglob("*")), project.stat().st_mtime_ns) == before
    shown = json_value(project / "src", "store")
    assert Path(shown["store"]).parent == stores and shown["project"] == str(project)
    assert shown["cache"] == f"{shown['store']}/cache" and shown["store"] in cli(project, "store").stdout
    with sp.Store(shown["store"]) as store:
        assert store.graph.layout.project == str(project) and store.location.follows_project


def test_history_survives_git_clean_and_sed(project):
    make_repository(project)
    start(project)
    bash(project, "grep -rl hello . | xargs sed -i s/hello/goodbye/")
    git(project, "clean", "-xffd")
    assert note(project) == "kept\n" and cli(project, "show", "work:README").stdout == "hello\n"
    cli(project, "fsck")


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("place", [None, ".shepherd", "src/state"])
async def test_a_sweep_of_the_project_changes_no_fork(project, place):
    write(project / "node_modules/left/index.js", "left")
    async with sp.open(project, store=place and project / place) as root:
        await out(root, "echo one > new.py")
        bash(project, SWEEP)
        seen = await out(await root.fork(), "head -qn1 src/app.py new.py node_modules/left/index.js")
    assert seen == "one = 1\none\nleft"


def test_the_cache_of_an_old_store_leaves_the_project_and_goes_with_the_store(project, tmp_path):
    start(project)
    note(project)  # A small step gets its layer when it is first needed.
    shutil.move(store_of(project), project / ".shepherd")
    (project / ".shepherd/project").unlink()
    assert list((project / ".shepherd/cache").rglob("note")) and note(project) == "kept\n"
    cache = cache_of(project)
    assert not (project / ".shepherd/cache").exists() and list(cache.rglob("note"))
    assert cache.is_relative_to(tmp_path / "cache") and "--adopt .shepherd" in cli(project, "store").stdout
    remove_tree(str(project / ".shepherd"))
    cli(project, "new", "again")
    assert list(cache.parent.iterdir()) == []


def test_a_home_directory_as_the_project_has_its_cache_outside(tmp_path, stores):
    with sp.Store(tmp_path, create=True) as store:
        location = store.location
        assert not is_within(location.cache, str(tmp_path))
        assert os.stat(os.path.dirname(location.cache)).st_mode & 0o077 == 0
        for path in (
            location.store,
            location.cache,
            stores / "other",
            tmp_path / "cache/shepherd/caches/other",
        ):
            assert sum(is_within(str(path), private) for private in location.private) == 1


@pytest.mark.usefixtures("backend")
async def test_a_sandbox_sees_no_store_of_the_data_home(project, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    cli(other, "new", "secret")
    write(tmp_path / "data/shown", "shown")
    monkeypatch.setenv("SHEPHERD_EXPOSE", str(tmp_path / "data"))
    async with sp.open(project) as root:
        files = f"{tmp_path}/data/shown {store_of(other)}/store.db {store_of(project)}/store.db"
        assert (await root.sh(f"cat {files}")).stdout == "shown"


def test_the_store_follows_a_move(project, tmp_path, other_filesystem):
    start(project)
    for moved in (tmp_path / "renamed", other_filesystem / "far"):
        bash(tmp_path, f"mv {project} {moved}")
        project.mkdir()
        assert "no store" in cli(project, "ls", status=1).stderr
        assert cli(moved / "src", "show", "work:note").stdout == "kept\n"
        assert [(row["project"], row["gone"]) for row in json_value(moved, "store", "--all")] == [
            (str(moved), False)
        ]
        project = moved


def test_a_copy_never_shares_the_store(project, tmp_path):
    start(project)
    bash(tmp_path, "cp -a project copy")
    copy = tmp_path / "copy"
    assert f"copy of {project}" in cli(copy, "ls", status=1).stderr
    cli(copy / "src", "new", "own")
    assert (branches(project), branches(copy)) == (["work"], ["own"])
    project.rename(tmp_path / "moved")
    assert (branches(copy), branches(tmp_path / "moved")) == (["own"], ["work"])


def test_a_moved_project_keeps_its_store_from_a_copy_in_its_old_place(project, tmp_path):
    cli(project, "new", "work")
    bash(tmp_path, "mv project moved; cp -a moved project")
    assert branches(tmp_path / "moved") == ["work"]
    assert "no store" in cli(project, "ls", status=1).stderr


def test_a_project_has_a_store_in_each_data_home(project, tmp_path):
    cli(project, "new", "first")
    cli(project, "new", "second", env={"XDG_DATA_HOME": str(tmp_path / "elsewhere")})
    assert branches(project) == ["first"]


def test_a_token_that_is_not_one_is_replaced(project, stores):
    os.setxattr(project, ATTRIBUTE, b"../../../project")
    cli(project, "new", "work")
    assert store_of(project).parent == stores


def test_a_user_without_a_data_home_gets_a_store_in_the_project(project, tmp_path):
    nowhere = write(tmp_path / "file", "") / "home"
    cli(project, "new", "work", env={"XDG_DATA_HOME": str(nowhere)})
    assert store_of(project) == project / ".shepherd" and os.listxattr(project) == []


READ_ONLY = """
    import os, sys, shepherd as sp
    os.chdir(sys.argv[1])
    os.mkdir("disk/one")
    first = sp.Store("view/one", create=True).path
    assert os.listxattr("disk/one") == [] == os.listdir("disk/one")
    os.rename("disk/one", "disk/two")
    print(sp.Store("view/two", create=True).path == first)
    os.rmdir("disk/two")
    os.mkdir("disk/two")
    print(sp.Store("view/two", create=True).path == first)
"""


@pytest.mark.parametrize("mount", ["true", "mount -t tmpfs tmpfs disk"])
def test_a_directory_that_takes_no_token_is_followed_too(tmp_path, mount):
    setup = f"cd {tmp_path}; mkdir disk view; {mount}; mount --bind disk view; mount -o remount,bind,ro view"
    assert in_namespaces(["--mount"], setup, READ_ONLY, tmp_path) == "True\nFalse\n"


def test_first_opens_at_once_agree_on_one_store(project, stores):
    script = (
        "import sys, shepherd as sp; S = sp.Store; print(flush=True); input(); print(S(create=True).path)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=project, **pipes) for _ in range(6)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    assert {process.communicate()[0] for process in processes} == {f"{store_of(project)}\n".encode()}
    assert len(json_value(project, "store", "--all")) == 1


def test_a_project_made_again_starts_afresh_and_can_adopt_its_history(project):
    start(project)
    old = store_of(project).name
    remove_tree(str(project))
    project.mkdir()
    assert f"shepherd store --adopt {old}" in cli(project, "ls", status=1).stderr
    cli(project, "new", "fresh")
    assert branches(project) == ["fresh"]
    assert "is kept as" in cli(project, "store", "--adopt", old).stderr
    assert note(project) == "kept\n"
    (displaced,) = [row["store"] for row in json_value(project, "store", "--all") if row["gone"]]
    assert branches(displaced) == ["fresh"]


def test_only_a_store_whose_project_is_gone_is_removed_or_adopted(project, tmp_path, stores):
    start(project)
    store = store_of(project)
    (other := tmp_path / "other").mkdir()
    for flag in ("--remove", "--adopt"):
        assert f"{project}, which is still there" in cli(other, "store", flag, store, status=1).stderr
        assert "not a store" in cli(other, "store", flag, project, status=1).stderr
    with sp.Store(project):
        remove_tree(str(project))
        assert f"{project} (gone)" in cli(other, "store", "--all").stdout
        for flag in ("--remove", "--adopt"):
            assert "in use" in cli(other, "store", flag, store.name, status=1).stderr
    assert json_value(other, "store", "--remove", store.name)["project"] == str(project)
    assert [path for path in stores.iterdir() if path.is_dir()] == []


def test_a_store_with_the_layers_of_an_image_is_removed(project, tmp_path, rootfs, stores):
    cli(project, "new", "work", "--image", rootfs)
    cli(project, "exec", "work", "--", "mkdir -p /own/inner; chown -R ann /own || true")
    store = store_of(project)
    remove_tree(str(project))
    cli(tmp_path, "store", "--remove", store)
    assert [path for path in stores.iterdir() if path.is_dir()] == []


def test_an_old_store_moves_out_and_its_apply_can_be_undone(project, stores):
    (project / ".shepherd").mkdir()
    before = on_disk(project)
    start(project)
    cli(project, "apply", "work")
    with sp.Store(project):
        assert "in use" in cli(project, "store", "--adopt", ".shepherd", status=1).stderr
    assert Path(json_value(project, "store", "--adopt", ".shepherd")["store"]).parent == stores
    assert not list(project.glob(".shepherd*")) and note(project) == "kept\n"
    cli(project, "apply", "work", "--undo")
    assert on_disk(project) == before


def test_a_kill_while_a_store_moves_to_another_disk_loses_nothing(
    project, tmp_path, other_filesystem, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(other_filesystem))
    (project / ".shepherd").mkdir()
    start(project)
    for steps in range(100):
        copy = shutil.copytree(project, tmp_path / f"copy{steps}")
        died = dies_after(steps, copy, "store", "--adopt", ".shepherd")
        if (copy / ".shepherd").exists():
            assert branches(copy) == ["work"]
            cli(copy, "store", "--adopt", ".shepherd")
        with sp.Store(copy) as store:
            assert store.commit("work").read("note") == b"kept\n" and is_within(
                store.path, str(other_filesystem)
            )
        if not died:
            break
    assert 5 < steps < 99
