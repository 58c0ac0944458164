"""Handing work back as a Git branch, and what a sync does to the agent's repository."""

import pytest
from helpers import cli, out

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def repository(project, user):
    user(project, "git init -q; git add -A; git commit -qm Start")
    return project


def test_the_command_makes_a_branch_of_the_commits_and_then_of_what_is_left(repository, user):
    user(repository, "sed -i s/one/user/ src/app.py")
    cli(repository, "new", "work")
    cli(repository, "exec", "work", "--", "for n in 1 2; do touch $n; git add $n; git commit -qm $n; done")
    cli(repository, "exec", "work", "--", "sed -i s/five/agent/ src/app.py; rm README")
    said = cli(repository, "apply", "work", "--git-branch", "fix").stdout
    assert "README (deleted)" in said and "with 3 commits" in said
    log = user(repository, "git log --format='%an %s' fix").splitlines()
    assert log == ["Ada Add what work left uncommitted", "Ada 2", "Ada 1", "Ada Start"]
    assert user(repository, "git show fix:src/app.py").split()[::12] == ["one", "agent"]
    assert user(repository, "git status --short --branch") == "## main\n M src/app.py\n"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("main", "exists already"),
        ("main/inner", "exists already"),
        ("a..b", "cannot be the name"),
        ("HEAD", "cannot be the name"),
        ("", "cannot be the name"),
    ],
)
async def test_a_name_that_is_taken_or_impossible_is_refused(repository, user, name, cause):
    before = user(repository, "find .git -type f | sort")
    async with sp.open(repository) as root:
        await out(root, "touch new")
        with pytest.raises(sp.ShepherdError, match=cause):
            await root.apply(git_branch=name)
        with pytest.raises(sp.InvalidValue, match="no other option"):
            await root.apply(git_branch="free", undo=True)
    assert user(repository, "find .git -type f | sort") == before


async def test_a_git_branch_needs_a_repository_though_the_branch_may_be_older(project, root, user):
    await out(root, "touch new")
    with pytest.raises(sp.ShepherdError, match="needs a repository"):
        await root.apply(git_branch="fix")
    user(project, "touch mine; git init -q; git add -A; git commit -qm Start")
    assert (await root.apply(git_branch="fix")).changes == {"new": "added"}
    assert user(project, "git rev-list --count fix") == "2\n"


async def test_a_repository_without_commits_gets_its_first(project, user):
    user(project, "git init -q")
    async with sp.open(project) as root:
        await out(root, "touch new")
        await root.apply(git_branch="fix")
    assert user(project, "git ls-tree --name-only fix") == "new\n"


async def test_work_that_was_applied_and_synced_is_still_the_agents(repository, user):
    async with sp.open(repository) as root:
        await out(root, "echo agent > README")
        await root.apply()
        user(repository, "touch mine")
        await root.sync()
        assert (await root.apply(git_branch="fix")).paths == ["README"]


async def test_sync_follows_the_users_commits_and_branch_if_the_agent_has_made_none(repository, user):
    async with sp.open(repository) as root:
        await out(root, "touch staged; git add staged; git tag agents")
        user(
            repository,
            "git switch -qc next; echo new > README; git commit -qam User; git tag users; git gc -q",
        )
        assert (await root.sync()).left_out == []
        said = await out(root, "git status --short --branch; git log --format=%s; git tag; git fsck")
        assert said == "## next\nA  staged\nUser\nStart\nagents\nusers\n"


async def test_the_merge_of_a_sync_stays_off_the_branch_unless_work_builds_on_it(repository, user):
    async with sp.open(repository) as root:
        await out(root, "touch new; git add new; git commit -qm Agent")
        user(repository, "echo new > README; git commit -qam User")
        await root.sync()
        assert await out(root, "git status --short; git rev-list --count HEAD") == "4\n"
        await root.apply(git_branch="fix")
        assert user(repository, "git log --format=%s fix") == "Agent\nStart\n"
        user(repository, "git merge -q fix")
        await root.sync()
        assert await out(root, "git status --short; git merge-base --is-ancestor fix HEAD") == ""


async def test_a_conflict_that_a_sync_settled_stays_settled_on_the_branch(repository, user):
    async with sp.open(repository) as root:
        await out(root, "echo agent > README; git commit -qam Agent")
        user(repository, "echo user > README; git commit -qam User")
        await root.sync(on_conflict="ours")
        await root.apply(git_branch="fix")
    assert user(repository, "git merge -q fix; cat README") == "agent\n"


async def test_the_agents_hooks_and_filters_never_run_on_the_host(repository, tmp_path):
    async with sp.open(repository) as root:
        escape = f"touch {tmp_path}/escaped; cat"
        await out(
            root, f"git config filter.x.clean '{escape}'; echo '* filter=x' > .gitattributes; touch README"
        )
        await root.apply(git_branch="fix")
    assert (
        not (tmp_path / "escaped").exists() and "filter" not in (repository / ".git" / "config").read_text()
    )
