"""An error names its real cause: a limit of the user's, or a store that has gone."""

import asyncio
import os
import resource
import sqlite3
import subprocess
from contextlib import closing

import pytest
from helpers import SHEPHERD, cli, out

import shepherd as sp
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage import database

WRONG_CAUSES = (
    "Linux 5",
    "disk space",
    "user namespaces",
    "bash is missing",
    "lack of memory",
    "SHEPHERD_DEBUG",
)
COMMAND = "cd src; export A=1; head -c 300K /dev/urandom > noise && cat <(echo ran)"


def limited(project, limit, value, *args):
    return subprocess.run(
        [*SHEPHERD, *args],
        cwd=project,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},  # A limit on sizes could cut a .pyc short.
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(limit, (value, value)),
        timeout=50,
    )


def check_works_or_names(option, done):
    said = done.stdout + done.stderr
    assert done.returncode == 0 or f"`ulimit {option}`" in said, said
    assert not [cause for cause in (*WRONG_CAUSES, "Traceback") if cause in said], said


@pytest.mark.parametrize("files", [128, 48])
def test_commands_work_with_few_descriptors(project, backend, files):
    assert limited(project, resource.RLIMIT_NOFILE, files, "new", "b").returncode == 0
    assert limited(project, resource.RLIMIT_NOFILE, files, "exec", "b", "--", COMMAND).stdout == "ran\n"
    assert cli(project, "exec", "b", "--", "echo $A; ls").stdout == "1\napp.py\nnoise\n"


def test_too_few_descriptors_are_named(project, backend, scale):
    cli(project, "new", "b")
    for files in scale((8, 10, 14, 17, 20, 24), range(8, 32)):
        done = limited(project, resource.RLIMIT_NOFILE, files, "exec", "b", "--", f"touch {files}")
        check_works_or_names("-n", done)
    cli(project, "fsck")


def test_a_limit_on_the_size_of_files_is_named(project, backend, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # Its own file would pass the limit too.
    cli(project, "new", "b")
    (project / "large").write_bytes(os.urandom(1 << 20))
    for size in (0, 1 << 10, 100 << 10, 310 << 10):
        done = limited(project, resource.RLIMIT_FSIZE, size, "new", "c")
        assert done.returncode == 1
        check_works_or_names("-f", done)
    check_works_or_names("-f", limited(project, resource.RLIMIT_FSIZE, 310 << 10, "exec", "b", "--", COMMAND))
    cli(project, "fsck")


@pytest.mark.skipif(os.geteuid() == 0, reason="root has no limit on processes")
def test_a_limit_on_processes_is_named(project, backend):
    cli(project, "new", "b")
    for args in (["new", "c"], ["exec", "b", "--", "true"]):
        done = limited(project, resource.RLIMIT_NPROC, 1, *args)
        assert done.returncode == 1
        check_works_or_names("-u", done)


def take_away(project, how):
    if how == "removed":
        remove_tree(str(project))
    else:
        project.rename(project.with_name("moved"))


@pytest.mark.parametrize("how", ["renamed", "removed"])
async def test_commands_go_on_without_the_project_if_the_store_is_elsewhere(project, tmp_path, backend, how):
    async with sp.open(project, store=tmp_path / "store") as root:
        await out(root, "echo 1 > one")
        take_away(project, how)
        await out(root, "echo 2 > two")
        for fork in [await root.fork() for _ in range(3)]:
            assert await out(fork, "cat README one two; echo 3 > three") == "hello\n1\n2\n"
        await root.merge(fork)
        assert await root.read("three") == b"3\n"
    assert not project.exists()


@pytest.mark.parametrize("background", ["", "sleep 100 &"])
@pytest.mark.parametrize("how", ["renamed", "removed"])
@pytest.mark.filterwarnings("ignore:.*its image is no longer in the cache")
async def test_a_store_that_went_with_its_project_is_named(project, backend, how, background):
    async with sp.open(project, store=project / ".shepherd", branch="b") as root:
        await out(root, f"echo 1 > one; {background}")
        fork = await root.fork()
        take_away(project, how)
        for scope in (root, fork, root):
            with pytest.raises(sp.StorageError, match=f"{project} was moved or removed"):
                await scope.sh("echo 2 > two")
    assert not project.exists()
    if how == "renamed":
        async with sp.open(
            moved := project.with_name("moved"), store=moved / ".shepherd", branch="b"
        ) as root:
            assert await out(root, "ls") == "README\none\nsrc\n"


async def test_a_store_that_goes_during_a_command_is_named_and_can_be_put_back(project, tmp_path, backend):
    async with sp.open(project, store=(store := tmp_path / "store")) as root:
        await out(root, "echo 1 > one")
        asyncio.get_running_loop().call_later(0.1, store.rename, tmp_path / "aside")
        with pytest.raises(sp.StorageError, match=f"{store} was moved or removed"):
            await root.sh("sleep 0.5; echo 2 > two")
        assert not store.exists()
        (tmp_path / "aside").rename(store)
        assert await out(root, "ls") == "README\none\nsrc\n"


def test_a_locked_store_is_named(project, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_SECONDS", 0.01)
    store = sp.Store(project, store=tmp_path / "store", create=True)
    with store, closing(sqlite3.connect(store.graph.database.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(sp.StorageError, match="keeps it locked"), store.graph.database.transaction():
            pass


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read everything")
def test_a_store_without_permissions_is_named(project, tmp_path):
    sp.Store(project, store=tmp_path / "store", create=True).close()
    (tmp_path / "store" / "store.db").chmod(0)
    with pytest.raises(sp.StorageError, match=r"Check its permissions\.$"):
        sp.Store(project, store=tmp_path / "store")
