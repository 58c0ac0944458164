"""The store: refs, several processes, damage and formats."""

import json
import lzma
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cache_of, cli, database, git, json_value, make_repository, on_disk, out, store_of, write
from model_server import ModelServer

import shepherd as sp
from shepherd.trace.directory.checkout import remove_tree


async def test_a_store_is_read_without_a_sandbox(project):
    async with sp.open(project, branch="work") as root:
        await root.sh("echo new > README")
        root.annotate(score=0.5)
        log = root.log()
    with sp.Store(project) as store:
        assert store.log("work") == log
        assert [c.parents for c in log] == [(), (log[0].id,), (log[1].id,)]
        assert store.commit("work@0").read("README") == b"hello\n"
        assert store.commit(log[1].id[:8]) == store.commit("work@-2") == log[1]
        assert store.annotations("work") == {"score": 0.5}
        assert store.diff("work").paths == ["README"]
        for ref, message in (("wrok", "Did you mean work"), ("work@9", "0 to 2"), ("ffffffff", "no branch")):
            with pytest.raises(sp.UnknownRef, match=message):
                store.commit(ref)


async def test_equal_work_has_equal_ids_wherever_the_project_is(tmp_path):
    heads = []
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        async with sp.open(tmp_path / name) as root:
            await root.sh("mkdir d; cd d; echo x > f; unset OLDPWD")
            heads.append(root.head.id)
    assert heads[0] == heads[1]


async def test_the_store_is_private_and_invisible_to_git(project):
    make_repository(project)
    async with sp.open(project) as root:
        await root.sh("true")
    assert git(project, "status", "--porcelain").stdout == ""
    assert store_of(project).stat().st_mode & 0o077 == 0


async def test_a_branch_has_one_writer(project, root):
    with pytest.raises(sp.BranchBusy):
        async with sp.open(project, branch=root.name):
            pass
    await root.close()
    async with sp.open(project, branch=root.name) as again:
        assert again.head == root.head


WRITER = """
import asyncio, sys, shepherd as sp
async def main():
    async with sp.open(sys.argv[1], branch=sys.argv[2]) as scope:
        for n in range(int(sys.argv[3])):
            await scope.sh(f"echo {n} >> {sys.argv[2]}")
            print(scope.head.id, flush=True)
asyncio.run(main())
"""


def writer(project, name, steps):
    return subprocess.Popen([sys.executable, "-c", WRITER, project, name, str(steps)], stdout=subprocess.PIPE)


def test_processes_create_and_share_one_store(project):
    for process in [writer(project, f"w{n}", 15) for n in range(4)]:
        process.communicate()
        assert process.returncode == 0
    with sp.Store(project) as store:
        assert {name: head.read(name).count(b"\n") for name, head in store.branches().items()} == {
            f"w{n}": 15 for n in range(4)
        }


async def test_what_was_acknowledged_survives_kill(project):
    with writer(project, "w", 10_000) as process:
        acknowledged = [process.stdout.readline().decode().strip() for _ in range(20)]
        process.send_signal(signal.SIGKILL)
    async with sp.open(project, branch="w") as scope:
        assert set(acknowledged) <= {commit.id for commit in scope.log()}
        assert int(await out(scope, "wc -l < w")) >= 20


async def test_a_newer_format_is_refused_untouched(project):
    async with sp.open(project):
        pass
    with database(project) as db:
        db.execute("PRAGMA user_version = 999")
    with pytest.raises(sp.ShepherdError, match=r"999.*[Uu]pgrade"):
        sp.Store(project)
    with database(project) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (999,)


async def test_a_missing_object_fails_by_name_and_changes_no_file(project):
    async with sp.open(project, branch="work") as root:
        await out(root, "echo first > a; echo precious > z")
        lost = root.head._graph.layout.file(root.head._graph.trees, root.head.root, "z").ref
    with database(project) as db:
        assert db.execute("DELETE FROM objects WHERE id = ?", (lost,)).rowcount == 1
    remove_tree(str(cache_of(project)))
    before = on_disk(project)
    async with sp.open(project, branch="work") as root:
        for attempt in (root.read("z"), root.apply(), root.sh("cat z")):
            with pytest.raises(sp.StoreCorrupt, match=lost.hex()[:12]):
                await attempt
        assert await out(await root.fork("work@0"), "cat README") == "hello\n"
    assert on_disk(project) == before


async def test_twice_the_turns_take_twice_the_storage(tmp_path):
    @sp.task
    async def work() -> str:
        """Work."""

    async def stored(turns):
        def script(request):
            noise = str(hash((request.turn, 1)) ** 40)
            return sp.ScriptedModel.call("bash", command=f"echo {noise}") if request.turn < turns else "done"

        (project := tmp_path / str(turns)).mkdir()
        async with sp.open(project, model=sp.ScriptedModel(script)) as root:
            await root.run(work)
        with database(project) as db:
            return db.execute("SELECT sum(length(data)) FROM objects").fetchone()[0]

    assert 1.7 < await stored(80) / await stored(40) < 2.2


async def test_a_patch_applies_with_git(project, root):
    await out(
        root,
        "sed -i s/two/zwei/ src/app.py; rm README; printf x > 'new file'; ln -s src link; chmod +x src/*",
    )
    make_repository(project)
    (project.parent / "patch").write_text(str(await root.diff()))
    git(project, "apply", "../patch")
    patched = on_disk(project)
    git(project, "reset", "--hard")
    git(project, "clean", "-fd")
    await root.apply()
    assert on_disk(project) == patched and "new file" in patched


def test_a_store_and_a_bundle_of_format_1_open_whole(project, tmp_path):
    old = Path(__file__).parent / "format1"
    write(project / ".shepherd/locks", "")
    (project / ".shepherd/store.db").write_bytes(lzma.decompress((old / "store.db.xz").read_bytes()))
    (other := tmp_path / "other").mkdir()
    cli(other, "import", old / "main.bundle")
    for directory in (project, other):
        assert cli(directory, "exec", "main", "--", "cat README b").stdout == "hi\ntwo\n"
        cli(directory, "gc", "--grace", "0")
        assert json_value(directory, "fsck") == {"commits": 5, "problems": [], "damaged_branches": []}


def test_a_store_of_format_2_opens_whole_and_its_agents_go_on(project):
    """`expected.json` has each branch's commit ids, and the request that followed each fork point at the time."""
    old = Path(__file__).parent / "format2"
    expected = json.loads((old / "expected.json").read_text())
    write(project / ".shepherd/locks", "")
    (project / ".shepherd/store.db").write_bytes(lzma.decompress((old / "store.db.xz").read_bytes()))
    with sp.Store(project) as store:
        assert {name: [commit.id for commit in store.log(name)] for name in store.branches()} == expected[
            "logs"
        ]
        assert store.commit("main").read("a") == b"1\n" and store.annotations("main") == {"score": 1}
    assert json_value(project, "fsck")["problems"] == []
    for name, request in expected["requests"].items():
        with ModelServer(lambda body: "Done.") as server:
            cli(project, "resume", name, env=server.env)
        assert [body["messages"] for body in server.requests] == [request]
