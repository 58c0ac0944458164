"""A merge follows renamed files, however many, and renamed directories."""

import pytest
from helpers import PYTHON, on_disk, out, write

import shepherd as sp

RENAME_EACH = 'import os; [os.renames(f"old/{name}", f"new/x{name}") for name in os.listdir("old")]'


def module(number):
    return (
        f"import os\n\nfirst = {number}\n"
        + "".join(f"line_{n} = {number}\n" for n in range(8))
        + "last = 0\n"
    )


@pytest.fixture
def package(project):
    for number in range(6):
        write(project / f"old/part{number % 2}/m{number}.py", module(number))
    write(project / "old/__init__.py", "")
    return project


async def merged(root, ours, theirs):
    child = await root.fork()
    await out(root, ours)
    await out(child, theirs)
    await root.merge(child)
    return set(
        (await out(root, "find . -mindepth 1 -path ./src -prune -o ! -name README -printf '%P\\n'")).split()
    )


@pytest.mark.parametrize(
    "rename",
    ["mv old new", f"{PYTHON} -I -S -c '{RENAME_EACH}'"],
)
async def test_hundreds_of_renamed_and_edited_files_are_followed(project, rename):
    for number in range(520):
        write(project / f"old/m{number}.py", module(number))
    async with sp.open(project) as root:
        await merged(root, "sed -i 's/last = 0/last = 1/' old/m*7.py", f"sed -i s/os/re/ old/*; {rename}")
        assert await out(root, "ls old 2>/dev/null | wc -l; grep -l 'import re' new/* | wc -l") == "0\n520\n"
        changed = await out(root, "grep -l 'last = 1' new/* | xargs grep -h first | cut -d' ' -f3 | sort -n")
    assert changed.split() == [str(number) for number in range(7, 520, 10)]


@pytest.mark.parametrize("renamer", ["ours", "theirs"])
async def test_new_files_follow_their_directory(package, renamer):
    additions = "cd old; echo a > added; mkdir part1/deep; echo b > part1/deep/b; echo c > __init__.py; cd .."
    sides = ["mv old new", additions]
    async with sp.open(package) as root:
        paths = await merged(root, *(sides if renamer == "ours" else sides[::-1]))
        assert await out(root, "cat new/added new/part1/deep/b new/__init__.py") == "a\nb\nc\n"
    assert not [path for path in paths if not path.startswith("new")]


async def test_a_file_stays_where_its_directory_was_split_or_is_still_there(package):
    split = "mkdir a b; mv old/part0/m0.py a; mv old/part0/m2.py b; rm -r old/part0; mv old/part1/m[13].py a"
    async with sp.open(package) as root:
        paths = await merged(root, split, "echo x > old/part0/x; echo y > old/part1/y")
    assert {"old/part0/x", "old/part1/y"} <= paths


async def test_a_new_file_that_the_renamed_directory_has_too_is_a_conflict(package):
    async with sp.open(package) as root:
        with pytest.raises(sp.MergeConflict, match="new/notes"):
            await merged(root, "mv old new; echo ours > new/notes", "echo theirs > old/notes")


async def test_equal_files_are_told_apart_by_their_paths(project):
    for name in "abc":
        write(project / f"old/{name}/__init__.py", "from . import all\n")
    async with sp.open(project) as root:
        await merged(root, "mv old new", "echo b >> old/b/__init__.py")
        assert await out(root, "grep -lx b new/*/*") == "new/b/__init__.py\n"


async def test_apply_does_not_move_a_file_that_the_user_added(package):
    async with sp.open(package) as root:
        await out(root, "mv old new")
        write(package / "old/mine.txt", "mine")
        await root.apply()
    assert (package / "old/mine.txt").read_text() == "mine"
    assert "new/mine.txt" not in on_disk(package) and (package / "new/part0/m0.py").exists()
