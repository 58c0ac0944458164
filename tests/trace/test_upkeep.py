"""fsck, gc, the bounded cache, and a full disk."""

import os
import subprocess

import pytest
from helpers import SHEPHERD, cache_of, cli, database, in_namespaces, json_lines, json_value, out, store_of

import shepherd as sp
from shepherd.trace.storage.sizes import disk_use

NOISE = "head -c 2500000 /dev/urandom > noise"


def key_of(commit, path):
    graph = commit._graph
    return graph.layout.file(graph.trees, commit.root, path).ref


async def test_gc_prunes_the_discarded_after_the_grace_and_nothing_else(project):
    async with sp.open(project) as root:
        merged, dropped = await root.fork(), await root.fork()
        await out(merged, "echo kept > merged")
        await root.merge(merged)
        await out(dropped, NOISE)
        ids = [(await scope.discard()).previous for scope in (merged, dropped)]
        await root.apply()
    size = disk_use(store_of(project))
    assert json_value(project, "gc")["commits"] == 0
    assert json_value(project, "gc", "--grace", "0", "--dry-run")["commits"] == 2
    cli(project, "show", ids[1])
    assert json_value(project, "gc", "--grace", "0")["size"] > 2_500_000
    assert disk_use(store_of(project)) < size - 5_000_000
    cli(project, "show", ids[1], status=1)
    assert cli(project, "show", f"{ids[0]}:merged").stdout == "kept\n"
    cli(project, "fsck")
    cli(project, "apply", "main", "--undo")
    cli(project, "new", "again")
    assert cli(project, "exec", "again", "--", "cat README; ls").stdout == "hello\nREADME\nsrc\n"


@pytest.mark.filterwarnings("ignore:.*its image is no longer in the cache")
async def test_gc_spares_what_a_live_process_has_or_takes_up_again(project):
    async with sp.open(project, branch="old") as root:
        await out(root, "seq 5000 > same")
        old = (await root.discard()).previous
    async with sp.open(project) as root:
        stale, fork = sp.Store(project).commit(old), await root.fork()
        await out(fork, "seq 5000 > same; sleep 300 &")
        dropped = (await fork.discard()).previous
        assert json_value(project, "gc", "--grace", "0", "--cache")["commits"] > 0
        assert await out(await root.fork(dropped), "wc -l < same") == "5000\n"
        with pytest.raises(sp.UnknownRef, match="pruned"):
            await root.fork(stale)
    cli(project, "fsck")


async def test_a_pruned_commit_is_never_mistaken_for_a_later_one(project):
    async with sp.open(project) as root:
        fork = await root.fork()
        await out(fork, "touch pruned")
        stale = fork.head
        await fork.discard()
    assert [json_value(project, "gc", "--grace", "0")["commits"] for _ in range(2)] == [2, 0]
    async with sp.open(project, branch="main") as root:
        await out(root, "touch later")
        with pytest.raises(sp.UnknownRef, match="pruned"):
            await root.fork(stale)


async def test_runs_go_on_while_gc_empties_the_cache_again_and_again(project):
    async with sp.open(project) as root:
        for number in range(4):
            command = [*SHEPHERD, "gc", "--grace", "0", "--cache"]
            with subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL) as gc:
                while gc.poll() is None:
                    fork = await root.fork()
                    await out(fork, f"echo {number} >> log")
                    await root.merge(fork)
                    await fork.discard()
                    assert await out(root, "cat README; tail -n1 log") == f"hello\n{number}\n"
            assert gc.returncode == 0
    cli(project, "fsck")


async def test_the_layer_cache_is_bounded(project, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CACHE_LIMIT", "8M")
    async with sp.open(project) as root:
        sums = {}
        for _ in range(12):
            fork = await root.fork()
            sums[fork] = await out(fork, f"{NOISE}; cksum noise")
        assert disk_use(cache_of(project)) < 9 << 20
        assert {fork: await out(fork, "cksum noise") for fork in sums} == sums


@pytest.mark.parametrize("damage", ["DELETE FROM objects", "UPDATE objects SET data = x'00'"])
@pytest.mark.parametrize("victim", ["file", "commit"])
async def test_damage_is_named_and_other_branches_stay_usable(project, damage, victim):
    async with sp.open(project, branch="good") as root:
        await out(bad := await root.fork(name="bad"), "seq 1000 > file")
        key = key_of(bad.head, "file") if victim == "file" else bytes.fromhex(bad.head.id)
    with database(project) as db:
        db.execute(f"{damage} WHERE id = ?", (key,))
    (findings,) = json_lines(project, "fsck", status=1)
    assert findings["damaged_branches"] == ["bad"] and key.hex() in findings["problems"][0]
    assert key.hex() in cli(project, "show", "bad:file", status=1).stderr
    assert len(json_value(project, "ls")) == 2
    assert cli(project, "exec", "good", "--", "cat README").stdout == "hello\n"
    cli(project, "discard", "bad")
    cli(project, "gc", "--grace", "0")
    cli(project, "fsck")


def test_a_file_that_is_no_database_is_reported(project):
    cli(project, "new", "b")
    (store_of(project) / "store.db").write_bytes(os.urandom(8192))
    with pytest.raises(sp.StoreCorrupt, match=r"store\.db"):
        sp.Store(project)


FULL_DISK = """
    import asyncio, sys, shepherd as sp
    async def main():
        async with sp.open(sys.argv[1], store=sys.argv[2] + "/store") as root:
            await root.sh("echo before > README")
            tree = root.head.tree
            try:
                await root.sh("echo lost > README; head -c 12M /dev/urandom > noise")
            except sp.StorageError as error:
                print(error)
            assert root.head.tree == tree and root.head.event.kind != "shell.outcome"
            print((await root.sh("cat README; ls")).stdout)
    asyncio.run(main())
"""


@pytest.mark.usefixtures("backend")
def test_a_full_disk_fails_the_step_and_the_branch_goes_on(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    said = in_namespaces(["--mount"], f"mount -t tmpfs -o size=16m tmpfs {disk}", FULL_DISK, project, disk)
    assert "disk space" in said and said.endswith("\nbefore\nREADME\nsrc\n\n")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read everything")
async def test_an_unreadable_file_fails_the_import_by_name(project):
    (project / "README").chmod(0)
    with pytest.raises(sp.StorageError, match="README"):
        async with sp.open(project):
            pass
