"""Merging one scope into another, and agreeing with Git about it."""

import random
import shutil

import pytest
from helpers import PYTHON, call, git, make_repository, on_disk, out, seeds

import shepherd as sp
from shepherd.errors import StorageError
from shepherd.trace.storage.objects import Objects

pytestmark = pytest.mark.usefixtures("backend")


async def sides(root, ours, theirs):
    child = await root.fork()
    await out(root, ours)
    await out(child, theirs)
    return child


async def test_lines_modes_links_deletions_and_swaps_merge(root):
    await out(root, "printf '\\0a' > binary; echo x > swap; mkdir gone; touch gone/f; ln -s README link")
    child = await sides(
        root,
        "sed -i s/one/eins/ src/app.py; rm -r gone; echo ours > ours",
        "sed -i s/five/fünf/ src/app.py; chmod +x src/app.py; printf '\\0b' > binary; ln -sfT src link; "
        "rm swap; mkdir swap; echo in > swap/f",
    )
    report = await root.merge(child)
    assert root.head.parents[1] == child.head.id
    assert report.paths == ["binary", "link", "src/app.py", "swap", "swap/f"]
    assert await out(
        root, "test -x src/app.py -a ! -e gone && readlink link; cat ours swap/f; cut -c1-2 src/*"
    ) == ("src\nours\nin\nei\ntw\nth\nfo\nf\ufffd\n")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("echo a > README", "echo b > README"),
        ("rm README", "echo b > README"),
        ("printf '\\0a' > README", "printf '\\0b' > README"),
        ("rm README; mkdir README; touch README/f", "echo b > README"),
        ("ln -sf a README", "ln -sf b README"),
    ],
)
async def test_a_conflict_names_its_path_and_changes_nothing(root, ours, theirs):
    child = await sides(root, ours, f"{theirs}; touch harmless")
    heads = root.head, child.head
    with pytest.raises(sp.MergeConflict, match="README") as conflict:
        await root.merge(child)
    assert conflict.value.paths == ["README"]
    assert (root.head, child.head) == heads
    await out(child, "rm -r README; echo hello > README")
    assert (await root.merge(child)).paths == ["harmless"]


async def test_repeated_merges_take_only_what_is_new(root):
    child = await sides(root, "true", "sed -i s/1/10/ src/app.py")
    await root.merge(child)
    await out(root, "sed -i s/10/100/ src/app.py")
    await out(child, "sed -i s/5/50/ src/app.py")
    await root.merge(child)
    assert await out(root, "cut -d' ' -f3 src/app.py | xargs") == "100 2 3 4 50\n"
    assert (await root.merge(child)).paths == []


async def test_by_products_never_block_a_merge(project):
    make_repository(project)
    async with sp.open(project) as root:
        both = f"git status; git add -A; cd src; {PYTHON} -c 'import app'; echo $RANDOM > $TMPDIR/scratch"
        child = await sides(root, f"sed -i s/1/10/ src/app.py; {both}", f"sed -i s/5/50/ src/app.py; {both}")
        report = await root.merge(child)
        assert report.paths == ["src/app.py"]
        assert {".git", "src/__pycache__"} <= set(report.left_out)
        await out(root, "git fsck")


async def test_a_merge_whose_second_write_fails_changes_neither_side(root, monkeypatch):
    child = await sides(root, "sed -i s/1/10/ src/app.py", "sed -i s/5/50/ src/app.py; touch a b")
    heads, put, writes = (root.head, child.head), Objects.put, []

    def failing(*args, **kwargs):
        writes.append(1)
        if len(writes) == 2:
            raise StorageError("The disk is full.")
        return put(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Objects, "put", failing)
        await root.merge(child)
    assert (root.head, child.head) == heads
    assert await out(root, "ls") == "README\nsrc\n"
    assert (await root.merge(child)).paths == ["a", "b", "src/app.py"]


@pytest.mark.parametrize("side", ["ours", "theirs"])
async def test_choosing_a_side_settles_only_the_conflicting_lines(root, side):
    child = await sides(root, "sed -i s/1/ours/ src/app.py", "sed -i 's/1/theirs/; s/5/50/' src/app.py")
    assert list((await root.merge(child, on_conflict=side)).conflicts) == ["src/app.py"]
    assert await out(root, "cut -d' ' -f3 src/app.py | xargs") == f"{side} 2 3 4 50\n"


async def test_marked_conflicts_can_be_handed_to_an_agent(root):
    @sp.task
    async def settle(paths: list[str]) -> str:
        """Settle the marked conflicts."""

    child = await sides(root, "echo a > README", "echo b > README")
    model = sp.ScriptedModel([call("bash", command="sed -i '/^[<=>|]/d' README"), "Kept both."])
    desk = await root.fork(model=model)
    report = await desk.merge(child, on_conflict="mark")
    with pytest.raises(sp.MergeConflict, match="markers"):
        await root.merge(desk)
    await desk.run(settle, list(report.conflicts))
    await root.merge(desk)
    assert await root.read("README") == b"a\nb\n"


def random_edits(rng, side):
    """A script of edits. Lines repeat, as in real code, so that the alignment of hunks matters."""
    steps = []
    for _ in range(rng.randint(1, 4)):
        file, line, text = (
            rng.choice(["f0", "f1", "d/f2"]),
            rng.randint(1, 24),
            rng.choice([side, "same", "}"]),
        )
        steps.append(
            rng.choice(
                [
                    f"sed -i '{line}s/.*/{text}/' {file}",
                    f"sed -i '{line}a {text}' {file}",
                    f"sed -i {line}d {file}",
                ]
                * 5
                + [
                    f"rm {file}",
                    f"chmod +x {file}",
                    f"echo {text} > new{line % 2}",
                    f"printf {text} >> {file}",
                    f"mv {file} moved{line % 2}",
                    f"rm {file}; mkdir {file}; echo {text} > {file}/inner",
                    f"ln -sfT {text} link",
                    f"printf '\\0{text}' > binary",
                ]
            )
        )
    return f"{{ {'; '.join(steps)}; }} 2>/dev/null; true"


@pytest.mark.parametrize("seed", seeds(1, 4))
async def test_merge_agrees_with_git(tmp_path, seed, scale):
    rng, project, verdicts = random.Random(seed), tmp_path / "project", []
    (project / "d").mkdir(parents=True)
    for name in ("f0", "f1", "d/f2"):
        (project / name).write_text(
            "".join(rng.choice([f"{name} {n}\n"] * 3 + ["}\n", "\n"]) for n in range(24))
        )
    (project / "binary").write_bytes(b"\0base")
    shutil.copytree(project, repository := tmp_path / "git")
    make_repository(repository)
    base = git(repository, "rev-parse", "HEAD").stdout.strip()
    async with sp.open(project) as root:
        for _ in range(scale(15, 25)):
            scripts, forks = [random_edits(rng, side) for side in ("theirs", "ours")], []
            for name, script in zip(("theirs", "ours"), scripts, strict=True):
                forks.append(await root.fork())
                await out(forks[-1], script)
                git(repository, "checkout", "-qfB", name, base)
                git(repository, "-c", f"alias.edit=!{script}", "edit")
                git(repository, "add", "-A")
                git(repository, "commit", "-qm", name, "--allow-empty")
            verdicts.append(git(repository, "merge", "theirs", "-m", "merge", check=False).returncode == 0)
            if not verdicts[-1]:
                git(repository, "reset", "--hard")
                with pytest.raises(sp.MergeConflict):
                    await forks[1].merge(forks[0])
                continue
            await forks[1].merge(forks[0])
            await forks[1].apply()
            assert on_disk(project) == on_disk(repository), scripts
            await forks[1].apply(undo=True)
    assert 3 < sum(verdicts) < len(verdicts)
