"""The real directory in history: true bases, sync, reverts, undo, and what is left out."""

import os
import shutil
import subprocess

import pytest
from helpers import cli, git, json_value, make_repository, on_disk, out, write

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


def texts(project):
    return {path: content.decode() for path, (content, _) in on_disk(project).items()}


def test_branches_that_began_on_different_days_merge_without_losing_the_users_work(project):
    cli(project, "new", "mon")
    write(project / "notes", "mine\n")
    write(project / "README", "edited\n")
    expected = texts(project)
    cli(project, "new", "tue")
    cli(project, "merge", "tue", "--into", "mon")
    assert cli(project, "show", "mon:notes").stdout == "mine\n"
    cli(project, "merge", "mon", "--into", "tue")
    for branch in ("tue", "mon"):
        cli(project, "apply", branch)
        assert texts(project) == expected


async def test_merging_with_a_history_that_has_no_common_base_loses_nothing(project, root):
    partial = await root.fork(without=["README"])
    await out(root, "touch first")
    await out(partial, "touch second")
    await partial.merge(root)
    await root.merge(partial)
    for scope in (partial, root):
        await scope.apply()
        assert set(texts(project)) == {"README", "src/app.py", "first", "second"}
    with pytest.raises(sp.ShepherdError, match="would bring them back"):
        await partial.sync()


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("mv results.csv data/", "data/results.csv"),
        ("mv results.csv data/; echo 9,9 >> data/results.csv", "data/results.csv"),
        ("gzip results.csv; mv results.csv.gz data/", "data/results.csv.gz"),
        ("mv results.csv data/old; echo new > results.csv", "data/old"),
    ],
)
async def test_a_move_into_an_ignored_path_is_refused_or_whole(project, command, target):
    write(project / ".gitignore", "data/\n")
    write(project / "data" / "input", "1\n")
    write(project / "results.csv", "1,2\n3,4\n5,6\n")
    before = on_disk(project)
    async with sp.open(project) as root:
        await out(root, f"{command}; touch data/other")
        with pytest.raises(sp.MergeConflict, match=f"results.csv: moved to {target}, which is left out"):
            await root.apply()
        assert on_disk(project) == before
        await root.apply(on_conflict="theirs")
        assert (project / target).read_bytes() == root.head.read(target)
        assert not (project / "data" / "other").exists()
        await root.apply(undo=True)
        await root.apply(on_conflict="ours")
        assert on_disk(project) == before


async def test_a_move_into_a_by_product_that_a_merge_keeps_is_refused(project, root):
    await out(root, "echo data/ > .gitignore; mkdir data")
    fork = await root.fork()
    await out(root, "touch data/ours")
    await out(fork, "mv README data/")
    with pytest.raises(sp.MergeConflict, match="moved to data/README"):
        await root.merge(fork)


async def test_a_rename_is_no_loss_though_a_build_has_copied_the_file(project, root):
    await out(root, "echo build/ > .gitignore; mkdir build; cp src/app.py build; mv src/app.py src/main.py")
    assert (await root.apply()).left_out == ["build"]
    assert (project / "src" / "main.py").exists()


def test_the_directory_follows_a_revert_and_undo_follows_it_back(project):
    cli(project, "new", "b")
    cli(project, "exec", "b", "--", "echo wrong > README; touch wrong")
    cli(project, "apply", "b")
    applied = texts(project)
    cli(project, "revert", "b", "b@0")
    cli(project, "exec", "b", "--", "touch right")
    changes = json_value(project, "apply", "b")["changes"]
    assert changes == {"README": "modified", "right": "added", "wrong": "deleted"}
    assert texts(project)["README"] == "hello\n"
    cli(project, "apply", "b", "--undo")
    assert texts(project) == applied


async def test_a_revert_to_before_a_sync_leaves_the_users_files(project, root):
    start = root.head
    write(project / "notes", "mine\n")
    await root.sync()
    await out(root, "echo agent >> notes; touch extra")
    await root.apply()
    await root.revert(start)
    await root.apply()
    assert texts(project)["notes"] == "mine\n" and "extra" not in texts(project)


async def test_work_that_is_reverted_and_done_again_merges_with_the_users_edit(project, root):
    start = root.head
    await out(root, "seq 9 > numbers")
    await root.apply()
    write(project / "numbers", texts(project)["numbers"].replace("1", "one"))
    await root.revert(start)
    await out(root, "seq 10 > numbers")
    await root.apply()
    assert texts(project)["numbers"].split()[::9] == ["one", "10"]


def test_undo_takes_back_the_branch_that_it_names(project):
    for name, command in (("A", "touch a; echo A > README"), ("B", "touch b")):
        cli(project, "new", name)
        cli(project, "exec", name, "--", command)
    assert "`shepherd apply A --undo`" in cli(project, "apply", "A").stdout
    cli(project, "apply", "B")
    cli(project, "new", "C")
    cli(project, "exec", "C", "--", "echo C > README")
    assert "were applied: B, A" in cli(project, "apply", "C", "--undo", status=1).stderr
    cli(project, "apply", "C")
    before = texts(project)
    assert "README" in cli(project, "apply", "A", "--undo", status=1).stderr and texts(project) == before
    cli(project, "apply", "C", "--undo")
    cli(project, "discard", "A")
    cli(project, "apply", "A", "--undo")
    assert set(texts(project)) == {"README", "src/app.py", "b"} and texts(project)["README"] == "hello\n"


async def test_work_that_was_applied_synced_and_undone_can_be_applied_again(project, root):
    await out(root, "touch work")
    await root.apply()
    write(project / "notes", "mine\n")
    await root.sync()
    await root.apply(undo=True)
    assert (await root.sync()).paths == []
    assert (await root.apply()).changes == {"work": "added"}


def test_every_write_is_listed_with_deletions_modes_and_links_marked(project):
    write(project / ".gitignore", ".env\n")
    write(project / ".env", "old\n")
    cli(project, "new", "b")
    script = "echo new > .env; rm README; chmod 755 src/app.py; ln -s src link; touch $(seq 30)"
    cli(project, "exec", "b", "--", script)
    listed = cli(project, "apply", "b", "--ignored").stdout.splitlines()[1:]
    assert len(listed) == 34 and listed[-3:] + listed[:1] == [
        "  README (deleted)",
        "  link (added, link to src)",
        "  src/app.py (modified, mode 644 to 755)",
        "  .env (modified)",
    ]


@pytest.mark.parametrize("synced", [False, True])
def test_an_apply_that_writes_nothing_says_why_and_how_to_apply_again(project, synced):
    make_repository(project)
    cli(project, "new", "b")
    for text in ("first", "second"):
        cli(project, "exec", "b", "--", f"echo {text} > README")
        cli(project, "apply", "b")
    assert "--again" not in cli(project, "apply", "b").stdout
    write(project / "notes", "mine\n")
    if synced:
        cli(project, "sync", "b")
    git(project, "checkout", ".")
    said = cli(project, "apply", "b").stdout
    assert "earlier apply" in said and "--again" in said and texts(project)["README"] == "hello\n"
    assert json_value(project, "apply", "b", "--again")["paths"] == ["README"]
    assert texts(project)["README"] == "second\n"


async def test_sync_takes_in_the_users_changes_and_keeps_what_apply_left_out(project, root):
    await out(root, "echo build/ > .gitignore; mkdir build; touch build/out; sed -i s/one/eins/ src/app.py")
    await root.apply()
    head = root.head
    assert (await root.sync()).paths == [] and root.head == head
    (project / "README").unlink()
    write(project / "src" / "app.py", texts(project)["src/app.py"].replace("eins", "un"))
    await out(root, "sed -i s/five/cinq/ src/app.py")
    assert (await root.sync()).changes == {"README": "deleted", "src/app.py": "modified"}
    assert await out(root, "ls build; grep -c 'un\\|cinq' src/app.py") == "out\n2\n"


async def test_a_conflict_in_a_sync_changes_nothing(project, root):
    await out(root, "echo agent > README")
    write(project / "README", "user\n")
    head = root.head
    with pytest.raises(sp.MergeConflict) as conflict:
        await root.sync()
    assert conflict.value.paths == ["README"] and root.head == head
    await root.sync(on_conflict="mark")
    with pytest.raises(sp.MergeConflict, match="markers"):
        await root.apply()
    await out(root, "echo both > README")
    await root.apply()
    assert texts(project)["README"] == "both\n"


async def test_the_users_ignored_files_that_a_sync_left_out_are_not_removed_later(project):
    write(project / ".gitignore", "data/\n")
    write(project / "data" / "first", "1\n")
    async with sp.open(project) as root:
        await out(root, "touch data/agent")
        write(project / "data" / "second", "2\n")
        assert (await root.sync()).left_out == ["data"]
        await root.apply(ignored=True)
    assert texts(project)["data/second"] == "2\n"


async def test_a_task_that_syncs_replays(project, root):
    @sp.task
    async def catch_up() -> list[str]:
        return (await sp.current().sync()).paths

    write(project / "notes", "mine\n")
    assert await root.run(catch_up) == ["notes"]
    write(project / "more", "later\n")
    replayed = await root.replay(catch_up)
    assert replayed.diverged_at is None and replayed.result == ["notes"]


async def test_apply_and_sync_name_a_project_that_has_moved(project, tmp_path):
    async with sp.open(project, store=tmp_path / "store") as root:
        await out(root, "touch first")
        await root.apply()
        moved = project.rename(tmp_path / "moved")
        for attempt in (root.apply, root.sync):
            with pytest.raises(sp.ShepherdError, match="has been moved or removed"):
                await attempt()
    async with sp.open(moved, branch="main", store=tmp_path / "store") as root:
        assert (await root.apply(undo=True)).changes == {"first": "deleted"}


MAKEFILE = """
.RECIPEPREFIX = >
prog: a.o b.o
> @cat $^ > $@
%.o: %.c
> @{ cat $<; printf '$(MARK)'; } > $@
"""
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def buildable(project, products):
    write(project / "Makefile", MAKEFILE.replace("$(MARK)", "\\0" if products == "binary" else ""))
    write(project / ".gitignore", "prog\n*.o\n" if products == "ignored" else "")
    for name in ("a.c", "b.c"):
        os.utime(write(project / name, "old\n"), (1000, 1000))


@needs_make
@pytest.mark.parametrize("products", ["ignored", "binary", "text"])
@pytest.mark.parametrize("builder_first", [False, True])
async def test_a_merge_leaves_no_stale_build_product_looking_fresh(project, products, builder_first):
    buildable(project, products)
    async with sp.open(project) as root:
        editor, builder = await root.fork(), await root.fork()
        await out(editor, "echo A > a.c")
        await out(builder, "echo B > b.c; make")
        for fork in (builder, editor) if builder_first else (editor, builder):
            await root.merge(fork)
        assert await out(root, "make -s; tr -d '\\0' < prog") == "A\nB\n"


@needs_make
@pytest.mark.parametrize("products", ["ignored", "binary"])
async def test_an_applied_build_product_is_older_than_the_users_edit(project, products):
    buildable(project, products)
    async with sp.open(project) as root:
        edited = write(project / "a.c", "A\n").stat().st_mtime_ns
        await out(root, "echo B > b.c; make")
        await root.apply(ignored=True)
    subprocess.run(["make", "-s"], cwd=project, check=True)
    assert texts(project)["prog"].replace("\0", "") == "A\nB\n"
    assert (project / "a.c").stat().st_mtime_ns == edited


async def test_the_modes_of_both_sides_are_kept_bit_by_bit(project, root):
    await out(root, "chmod u+x README")
    (project / "README").chmod(0o600)
    await root.apply()
    assert (project / "README").stat().st_mode & 0o777 == 0o700
