"""The project is reachable by each path that names it outside."""

import pytest
from helpers import cli, out

import shepherd as sp


@pytest.mark.parametrize("target", ["project", "parent", "subdirectory"])
async def test_a_link_that_leads_to_the_project_does_so_in_the_sandbox(project, tmp_path, target):
    link = tmp_path / "link"
    real, rest = {
        "project": (project, "src"),
        "parent": (tmp_path, "project/src"),
        "subdirectory": (project / "src", ""),
    }[target]
    link.symlink_to(real)
    async with sp.open(project) as root:
        await out(root, f"echo new > {link / rest}/app.py")
        await root.write(link / rest / "more.py", "more\n")
        assert await out(await root.fork(), "cat src/app.py src/more.py") == "new\nmore\n"
        assert await root.read(link / rest / "app.py") == b"new\n"
        assert (await root.diff()).paths == ["src/app.py", "src/more.py"]


async def test_the_path_that_a_project_was_opened_by_works_wherever_its_link_lies(project, tmp_path):
    (link := tmp_path / "far" / "away" / "link").parent.mkdir(parents=True)
    link.symlink_to(project)
    async with sp.open(link, branch="work") as root:
        assert await out(root, f"cat {link}/README") == "hello\n"


def test_the_shells_own_path_to_the_project_leads_to_the_branch(project, tmp_path, backend):
    (link := tmp_path / "far" / "link").parent.mkdir()
    link.symlink_to(project)
    (project / "bin").mkdir()
    env = {"PWD": str(link), "PATH": f"{link}/bin:/usr/bin:/bin"}
    cli(link, "new", "work", env=env)
    cli(link, "exec", "work", "--", "echo 'echo branch' > bin/tool; chmod +x bin/tool", env=env)
    assert cli(link, "exec", "work", "--", "tool", env=env).stdout == "branch\n"


async def test_a_project_under_a_home_that_is_a_link(project, tmp_path, monkeypatch):
    (home := tmp_path / "far" / "home").parent.mkdir()
    home.symlink_to(tmp_path)
    monkeypatch.setenv("HOME", str(home))
    async with sp.open(project) as root:
        assert await out(root, "cat ~/project/README") == "hello\n"
