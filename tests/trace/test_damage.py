"""Damage to a store or its cache: what fsck says, and what can be saved."""

import asyncio
import json
import lzma
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from helpers import cache_of, cli, database, dies_after, json_value, out, store_of, write

import shepherd as sp
from shepherd.cli.main import main
from shepherd.trace.recovery.salvage import Salvage

PAGE = 4096


@pytest.fixture
def run(project, monkeypatch, capsys):
    """Runs a command with --json in this process, which is quick enough to try every page."""
    monkeypatch.chdir(project)
    monkeypatch.setenv("SHEPHERD_DEBUG", "1")

    def run(*args):
        status = main([*args, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def key_of(project, ref, path):
    with sp.Store(project) as store:
        return store.graph.layout.file(store.graph.trees, store.commit(ref).root, path).ref


def spoil(project, key):
    with database(project) as db:
        (data,) = db.execute("SELECT data FROM objects WHERE id = ?", (key,)).fetchone()
        db.execute("UPDATE objects SET data = ? WHERE id = ?", (bytes([data[0] ^ 1]) + data[1:], key))


def zero(path, page, count=1):
    with open(path, "r+b") as file:
        file.seek((page - 1) * PAGE)
        file.write(bytes(PAGE * count))


def logs(project):
    with sp.Store(project) as store:
        return {name: [commit.id for commit in store.log(name)] for name in store.branches()}


def record(project, steps):
    """Three branches, a merge, a discarded fork, an apply, and labels long enough to overflow their pages."""

    async def work():
        (project / "noise").write_bytes(random.Random(0).randbytes(9000))
        async with sp.open(project) as root:
            await out(root, "echo first > note")
            left, right, dropped = [await root.fork(name=name) for name in ("left", "right", "dropped")]
            for step in range(steps):
                await out(left, f"echo {step} >> left")
            await out(right, "head -c 9000 /dev/urandom > right")
            right.annotate(long="x" * 9000, score=1)
            await out(dropped, "touch dropped")
            await dropped.discard()
            await root.merge(left)
            await root.apply()

    asyncio.run(work())


@pytest.mark.parametrize("cure", [["gc"], ["fsck"]])
def test_a_new_branch_mends_a_damaged_file(project, cure):
    time.sleep(0.05)  # Files that were written just now are read again in any case.
    cli(project, "new", "old")
    spoil(project, key_of(project, "old", "README"))
    cli(project, "discard", "old")
    cli(project, *cure, status=int(cure == ["fsck"]))
    cli(project, "new", "again")
    assert cli(project, "show", "again:README").stdout == "hello\n"
    cli(project, "fsck")


@pytest.mark.parametrize(
    "harm",
    ["sed -i s/one/uno/ src/app.py", "rm -r src", "touch src/extra", "chmod +x README", 'rm -r "${PWD%/*}"'],
)
def test_fsck_evicts_a_layer_that_differs(project, harm):
    cli(project, "new", "work", "--backend", "overlay")
    look = ["exec", "work", "--", "ls -lR; cat src/app.py"]
    cli(project, "exec", "work", "--", "touch more")
    before = cli(project, *look).stdout
    (readme,) = cache_of(project).glob("*/layers/*/project/README")
    subprocess.run(["bash", "-ec", harm], cwd=readme.parent, check=True)
    findings = json_value(project, "fsck", status=1)
    assert "evicted" in findings["problems"][0] and findings["damaged_branches"] == []
    assert cli(project, *look).stdout == before
    cli(project, "fsck")


async def test_sound_layers_of_every_kind_stay(project):
    async with sp.open(project) as root:
        for command in (
            "rm -r src; mkdir src; echo new > src/other; rm README",
            "mkdir -p a/b shut; ln -s a link; mkfifo pipe; echo x | tee a/b/c shut/in > secret; chmod 0 secret shut",
            "mv a moved; ln moved/b/c hard; rm link; mkdir link; touch ~/home /tmp/scratch",
            "rm -r moved; echo file > moved; head -c 3M /dev/urandom > big; chmod 4755 big",
            *(f"echo {number} > src/{number}" for number in range(20)),
        ):
            await out(root, command)
    layers = sorted(cache_of(project).glob("*/layers/*"))
    assert json_value(project, "fsck")["problems"] == []
    assert sorted(cache_of(project).glob("*/layers/*")) == layers != []


def test_pages_are_read_as_sqlite_reads_them(project):
    record(project, 60)
    script = "import os, shepherd as sp; s = sp.Store('.'); s.graph.annotate(1, {'logged': 1}); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], cwd=project, check=True)
    with closing(Salvage(str(store_of(project) / "store.db"))) as salvage:
        read = {table: list(salvage.rows(table)) for table in salvage.tables}
        assert not salvage.incomplete and not salvage.unreadable
    assert "logged" in [row["name"] for row in read["annotations"]]
    with database(project) as db:
        for table, rows in read.items():
            columns = [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))]
            ours = Counter(tuple(row.get(name) for name in columns) for row in rows)
            assert ours == Counter(db.execute(f"SELECT * FROM {table}")), table


@pytest.mark.parametrize("steps", [2, pytest.param(70, marks=pytest.mark.full)])
def test_with_any_page_zeroed_the_damage_is_named_and_the_rest_is_saved(project, run, steps):
    record(project, steps)
    path, before = store_of(project) / "store.db", logs(project)
    sound = path.read_bytes()
    with database(project) as db:
        holds = dict(db.execute("SELECT pageno, name FROM dbstat"))
    for page in range(1, len(sound) // PAGE + 1):
        path.write_bytes(sound)
        zero(path, page)
        if path.read_bytes() == sound:
            continue
        status, findings = run("fsck")
        assert status == 1 or holds.get(page) in (None, "objects"), page  # A free page, or an unused object.
        for name in before.keys() - set(findings["damaged_branches"]):
            with sp.Store(project) as store:
                assert [commit.id for commit in store.log(name)] == before[name], page
                assert store.commit(name).read("noise") == (project / "noise").read_bytes()

        report = run("fsck", "--repair")[1]["repair"]
        assert run("fsck")[1]["problems"] == [] and run("gc", "--grace", "0")[0] == 0, page
        after = logs(project)
        if holds.get(page) == "branches":
            assert report["lost_heads"] == list(before)
            assert sorted(after.values()) == sorted(before.values())
        elif holds.get(page) != "objects":
            assert after == before, page
        elif report:
            fates = {fate["branch"]: fate["step"] for fate in report["changed_branches"]}
            assert fates.keys() <= set(findings["damaged_branches"]), page
            for name, log in before.items():
                step = fates.get(name, len(log))
                assert after.get(name) == (None if step is None else log[: step + 1]), page
        asyncio.run(use_every_branch(project))


async def use_every_branch(project):
    async with sp.open(project, branch="fresh") as root:
        for name in logs(project):
            assert await out(await root.fork(name), "touch used; cat README") == "hello\n"


def test_the_cure_is_named_and_says_what_it_did(project):
    record(project, 2)
    path, before = store_of(project) / "store.db", logs(project)
    with sp.Store(project):
        assert json_value(project, "fsck", "--repair")["repair"] is None
    zero(path, 1)
    damaged = path.read_bytes()
    said = cli(project, "fsck", status=1).stdout
    assert "Damaged branches: main, left, right." in said and "shepherd fsck --repair" in said
    said = cli(project, "fsck", "--repair").stdout
    (aside,) = path.parent.glob("damaged-*")
    assert "and lost 0." in said and "Whole branches: main, left, right." in said and str(aside) in said
    assert aside.read_bytes() == damaged and logs(project) == before
    cli(project, "apply", "main", "--undo")
    assert not (project / "left").exists()


def test_a_kill_during_a_repair_loses_nothing(project, run):
    record(project, 2)
    path, before = store_of(project) / "store.db", logs(project)
    zero(path, 1)
    damaged, steps = path.read_bytes(), 0
    while dies_after(steps, project, "fsck", "--repair"):
        run("fsck", "--repair")
        assert logs(project) == before
        path.write_bytes(damaged)
        steps += 1
    assert steps > 3


def test_a_store_in_use_is_not_repaired(project):
    cli(project, "new", "work")
    spoil(project, key_of(project, "work", "README"))
    with sp.Store(project):
        assert "in use" in cli(project, "fsck", "--repair", status=1).stderr
    assert not list(store_of(project).glob("damaged-*"))


@pytest.mark.usefixtures("backend")
def test_files_come_back_from_the_directory_and_the_cache(project):
    cli(project, "new", "work")
    cli(project, "gc", "--cache")
    spoil(project, key_of(project, "work", "README"))
    assert json_value(project, "fsck", "--repair")["repair"]["whole_branches"] == ["work"]
    cli(project, "exec", "work", "--", "echo only here > made")
    cli(
        project, "exec", "work", "--", "true"
    )  # A small step may get its layer only when that is first needed.
    spoil(project, key_of(project, "work", "made"))
    assert json_value(project, "fsck", "--repair")["repair"]["whole_branches"] == ["work"]
    assert cli(project, "show", "work:made").stdout == "only here\n"


def test_a_branch_goes_back_and_its_later_files_are_kept(project):
    cli(project, "new", "work")
    for command in ("echo early > early", "echo lost > passing", "rm passing; echo late > late"):
        cli(project, "exec", "work", "--", command)
    cli(project, "gc", "--cache")
    spoil(project, key_of(project, "work@4", "passing"))
    said = cli(project, "fsck", "--repair").stdout
    assert "saved 4 commits, and lost 3" in said and "work went back from step 6 to step 3" in said
    assert cli(project, "exec", "work", "--", "ls").stdout == "README\nearly\nsrc\n"
    cli(project, "apply", "work-recovered")
    assert [(project / name).read_text() for name in ("early", "late")] == ["early\n", "late\n"]


def test_leaves_are_saved_when_every_root_and_the_pointer_map_are_lost(project, run):
    record(project, 70)
    before = logs(project)
    with database(project) as db:
        (last_root,) = db.execute("SELECT max(rootpage) FROM sqlite_master").fetchone()
    zero(store_of(project) / "store.db", 1, last_root)
    assert run("fsck", "--repair")[1]["repair"]["lost_commits"] == 0
    assert all(log in logs(project).values() for log in before.values())


@pytest.mark.parametrize("format", ["format1", "format2"])
def test_an_older_store_without_its_header_is_saved_whole(project, tmp_path, run, format):
    data = lzma.decompress((Path(__file__).parent / format / "store.db.xz").read_bytes())
    for directory in (project, tmp_path / "sound"):
        write(directory / ".shepherd/locks", "")
        (directory / ".shepherd/store.db").write_bytes(data)
    zero(project / ".shepherd/store.db", 1)
    report = run("fsck", "--repair")[1]["repair"]
    assert not report["incomplete_tables"] and logs(project) == logs(tmp_path / "sound")


def test_random_damage_never_stops_a_repair(project, run, scale):
    record(project, 2)
    path = store_of(project) / "store.db"
    sound = path.read_bytes()
    for seed in range(scale(25, 1000)):
        rng, data = random.Random(seed), bytearray(sound)
        for _ in range(rng.choice([1, 5, 40])):
            size = rng.choice([1, 8, 512, PAGE])
            start = rng.randrange(100, len(data) - size)
            data[start : start + size] = rng.randbytes(size)
        path.write_bytes(data[: rng.choice([len(data), len(data), rng.randrange(PAGE, len(data))])])
        assert run("fsck", "--repair")[0] == 0, seed
        assert run("fsck")[1]["problems"] == [] and run("gc", "--grace", "0")[0] == 0, seed


def test_the_layers_of_an_image_are_checked_too(project, rootfs, owners):
    cli(project, "new", "work", "--image", rootfs)
    cli(project, "exec", "work", "--", "mkdir -m 700 /own; touch /own/file; chown -R ann /own; rm /etc/group")
    cli(project, "fsck")
    (readme,) = cache_of(project).glob("*/*/*/root/*/README")
    readme.write_text("wrong\n")
    assert "evicted" in cli(project, "fsck", status=1).stdout
    assert cli(project, "exec", "work", "--", "cat README").stdout == "hello\n"
