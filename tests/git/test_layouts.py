"""Git in a sandbox, sync, apply and the Git branch, in each layout of repository."""

import shutil

import pytest
from helpers import cli, out, write

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")

ORIGIN = """
mkdir -p origin/web origin/lib; cd origin; git init -q $INIT
printf '.env\\ndist/\\n*.lock\\n' > .gitignore
for place in . web; do seq 9 > $place/app; echo one > $place/notes; echo one > $place/kept.lock; done
echo library > lib/code
git add -Af; git commit -qm Start; cd ..
"""
# Each makes the project, from the repository `origin`, and prints its path.
LAYOUTS = {
    "plain": "echo origin",
    "subfolder": "echo origin/web",
    "linked worktree": "git -C origin worktree add -q ../linked; echo linked",
    "subfolder of a linked worktree": "git -C origin worktree add -q ../linked; echo linked/web",
    "worktree of a bare repository": "git clone -q --bare origin b; git -C b worktree add -q ../linked; echo linked",
    "submodule": "git init -q top; git -C top submodule -q add ../origin inner; echo top/inner",
    "separate Git directory": "git clone -q --separate-git-dir apart origin clone; echo clone",
    "linked Git directory": "mv origin/.git apart; ln -s ../apart origin/.git; echo origin",
    "core.worktree": 'git -C origin config core.worktree "$PWD/origin"; echo origin',
    "alternates": "git clone -q --shared origin first; git clone -q --shared first second; echo second",
    "shallow": 'git -C origin commit -q --allow-empty -m More; git clone -q --depth 1 "file://$PWD/origin" c; echo c',
    "sparse index": "git -C origin sparse-checkout set --sparse-index web; echo origin",
    "split index": "git -C origin update-index --split-index; echo origin",
    "detached": "git -C origin checkout -q --detach; echo origin",
    "sha256": "echo origin",
}


@pytest.fixture(params=LAYOUTS)
def checkout(request, tmp_path, user):
    (top := tmp_path / "repositories").mkdir()
    init = "INIT=--object-format=sha256" if request.param == "sha256" else ""
    path = top / user(top, init + ORIGIN + LAYOUTS[request.param]).strip()
    write(path / ".env", "mine\n")
    return path


def everything(tmp_path):
    files = (path for path in (tmp_path / "repositories").rglob("*") if path.is_file())
    # Git renews the time of a split index whenever it reads one.
    return {
        path: (path.read_bytes(), "sharedindex" in path.name or path.stat().st_mtime_ns) for path in files
    }


async def test_git_works_as_outside_and_its_view_decides_what_apply_writes(checkout, tmp_path, user):
    look = (
        "git status --short --branch; git log --format='%h %an %s'; git rev-parse --show-prefix; git ls-files"
    )
    outside, before = user(checkout, look), everything(tmp_path)
    async with sp.open(checkout) as root:
        assert await out(root, look) == outside
        await out(
            root, "echo two | tee app kept.lock .env new.lock; mkdir dist; touch dist/x; git commit -qam Work"
        )
        fork = await root.fork()
        assert (
            await out(fork, "git log -1 --format=%an; git status --short; git fsck --no-dangling") == "Ada\n"
        )
        assert (await root.diff()).own_paths() == ["app", "kept.lock"]
        assert everything(tmp_path) == before
        assert (await fork.apply()).paths == ["app", "kept.lock"]
    changed = {path for path, file in everything(tmp_path).items() if before.get(path) != file}
    assert changed == {checkout / "app", checkout / "kept.lock"}


async def test_the_agents_commits_become_a_branch_that_merges_cleanly(checkout, tmp_path, user):
    start = user(checkout, "git rev-parse HEAD").strip()
    async with sp.open(checkout) as root:
        await out(
            root,
            "sed -i s/1/first/ app; git commit -qam First; touch new; git add new; git commit -qm Second",
        )
        commits = (await out(root, "git rev-parse HEAD HEAD^")).split()
        await out(root, "sed -i s/5/loose/ app; mkdir __pycache__; touch __pycache__/x")
        user(checkout, "sed -i s/9/user/ app; git commit -qam User; echo two >> notes; touch untracked")
        await root.sync()
        status = "git status --short -- . ':(exclude)__pycache__'"
        assert await out(root, status) == " M app\n M notes\n?? untracked\n"
        state, before = "git for-each-ref; git status --short; git rev-parse HEAD", everything(tmp_path)
        refs = user(checkout, "GIT_OPTIONAL_LOCKS=0; export GIT_OPTIONAL_LOCKS; " + state)
        report = await root.apply(git_branch="agent/fix")
    assert report.changes == {"app": "modified", "new": "added"}
    after = everything(tmp_path)
    assert all(after[path][0] == content for path, (content, _) in before.items())
    assert [
        line for line in user(checkout, state).splitlines() if "agent/fix" not in line
    ] == refs.splitlines()
    assert user(checkout, f"git rev-list --first-parent {start}..agent/fix").split()[2:] == commits
    user(checkout, "git fsck; git merge -q agent/fix")
    assert (checkout / "app").read_text().split()[::4] == ["first", "loose", "user"]
    assert user(checkout, status) == " M notes\n?? untracked\n"


@pytest.mark.parametrize("checkout", ["subfolder"], indirect=True)
async def test_what_lies_beside_a_subfolder_goes_only_to_a_git_branch(checkout, user):
    write(checkout.parent / "lib" / "private", "untracked\n")
    async with sp.open(checkout) as root:
        assert await out(root, "ls ../lib") == "code\n"
        await root.write("../lib/code", "changed\n")
        await root.write("app", "changed\n")
        report = await root.apply()
        assert (report.paths, report.left_out) == (["app"], ["../lib"])
        await out(root, "git mv notes ../lib/")
        with pytest.raises(sp.MergeConflict, match=r"notes: moved to \.\./lib/notes"):
            await root.apply()
        assert sorted((await root.apply(git_branch="wide")).paths) == [
            "../lib/code",
            "../lib/notes",
            "app",
            "notes",
        ]
    assert (checkout.parent / "lib" / "code").read_text() == "library\n"


@pytest.mark.parametrize("checkout", ["subfolder"], indirect=True)
def test_the_branch_of_a_subfolder_works_in_another_store(checkout, tmp_path):
    cli(checkout, "new", "work")
    cli(checkout, "export", "work", "-o", tmp_path / "bundle")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    cli(elsewhere, "import", tmp_path / "bundle")
    assert cli(elsewhere, "exec", "work", "--", "git status --short; cat notes").stdout == "one\n"
    cli(elsewhere, "fsck")


@pytest.mark.parametrize("checkout", ["subfolder"], indirect=True)
async def test_a_project_that_its_enclosing_repository_ignores_is_no_part_of_that(checkout):
    project = write(checkout / "dist" / "file", "one\n").parent
    async with sp.open(project) as root:
        await out(root, "echo two > file; ! git status")
        assert (await root.apply()).paths == ["file"]


@pytest.mark.parametrize("checkout", ["plain"], indirect=True)
async def test_a_repository_that_only_variables_name(checkout, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(shutil.move(checkout / ".git", checkout.parent / "apart")))
    monkeypatch.setenv("GIT_WORK_TREE", str(checkout))
    async with sp.open(checkout) as root:
        assert await out(root, "git status --short; echo two > app; git commit -qam Work") == ""
        assert (await root.apply(git_branch="work")).paths == ["app"]


@pytest.mark.parametrize("linked", [False, True])
async def test_a_submodule_in_the_project_has_rules_of_its_own(tmp_path, user, linked):
    script = "git init -q top; cd top; echo notes > .gitignore; git submodule -q add ../origin inner"
    script += "; git add -A; git commit -qm Top"
    more = "; git worktree add -q ../linked; git -C ../linked submodule -q update --init" if linked else ""
    user(tmp_path, ORIGIN + script + more)
    async with sp.open(tmp_path / ("linked" if linked else "top")) as root:
        assert await out(root, "git status --short; git -C inner log --format=%s") == "Start\n"
        await out(root, "cd inner; echo two | tee notes kept.lock .env")
        assert (await root.apply(git_branch="work")).left_out == ["inner"]
        assert (await root.apply()).paths == ["inner/kept.lock", "inner/notes"]
