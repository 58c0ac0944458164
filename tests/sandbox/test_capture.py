"""What a command leaves is what the commit holds."""

import os
import socket

import pytest
from helpers import PYTHON, cache_of, cli, commits, git, make_repository, on_disk, out

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


async def test_edits_by_any_program_are_captured_and_reverted(root):
    start = root.head
    await out(root, "sed -i s/hello/bye/ README\ncat > new <<EOF\ntext\nEOF")
    assert (root.head.read("README"), root.head.read("new")) == (b"bye\n", b"text\n")
    await root.revert(start)
    assert await out(root, "cat README; ls") == "hello\nREADME\nsrc\n"


async def test_the_project_itself_is_never_written(project, root, backend):
    before = on_disk(project)
    await out(root, "rm -r src; echo x > README; echo y > other; chmod 600 README")
    assert on_disk(project) == before
    assert await out(root, "ls -A") == "README\nother\n"
    assert (await out(root, "pwd") == f"{project}\n") == (backend == "overlay")


async def test_a_rewrite_with_the_same_size_and_time_is_captured(root):
    await out(root, "echo aaaa > f; touch -d @1000 f")
    await out(root, "echo bbbb > f; touch -d @1000 f")
    assert await root.read("f") == b"bbbb\n"


async def test_an_import_sees_a_rewrite_with_the_same_size_and_time(project):
    file = project / "README"
    for text in ("first", "other", "third"):
        file.write_text(text)
        os.utime(file, (1000, 1000))
        async with sp.open(project) as scope:
            assert await scope.read("README") == text.encode()


async def test_directory_and_variables_carry_over_and_fork(root):
    await out(root, "cd src; export A=$'x\\ny \"q\" \\xff' B=2; unset PAGER; LOCAL=1; exit 0")
    fork = await root.fork()
    await out(root, "cd ..; unset A")
    shown = await out(
        fork, 'basename $PWD; printf %s "$A" | od -An -tx1; echo $B-${PAGER-none}-${LOCAL-none}'
    )
    assert shown.split() == ["src", *["78", "0a", "79", "20", "22", "71", "22", "20", "ff"], "2-none-none"]


async def test_odd_files_come_back_and_nothing_is_followed(project, tmp_path, backend):
    (tmp_path / "outside").write_text("secret")
    (project / "out").symlink_to(tmp_path / "outside")
    (project / "dangling").symlink_to("nowhere")
    os.mkfifo(project / "fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        previous = os.getcwd()
        os.chdir(project)  # A socket's path has to be short.
        listener.bind("socket")
        os.chdir(previous)
    with pytest.warns(UserWarning, match="socket"):
        async with sp.open(project, network="host" if backend == "portable" else False) as root:
            made = await root.sh(
                "truncate -s 20M sparse; mkdir empty locked; echo in > locked/f; chmod 000 locked; touch $'\\xfe'; "
                f"{PYTHON} -c \"import socket; socket.socket(socket.AF_UNIX).bind('made')\""
            )
            assert made.skipped == ("made (socket)",)
            fork = await root.fork()
            assert (
                await out(fork, "stat -c '%F %a' fifo dangling locked; stat -c %s sparse")
            ).splitlines() == [
                f"fifo {os.stat(project / 'fifo').st_mode & 0o777:o}",
                "symbolic link 777",
                "directory 0",
                str(20 << 20),
            ]
            assert (
                await out(fork, "test -d empty -a -e $'\\xfe' && chmod 700 locked && cat locked/f") == "in\n"
            )
            assert (await fork.sh("cat out")).exit_code != 0
            with pytest.raises(sp.ShepherdError):
                await fork.read("out")


async def test_extended_attributes_are_kept(root):
    await out(root, f"{PYTHON} -c \"import os; os.setxattr('README', 'user.note', b'kept')\"")
    shown = await out(
        await root.fork(), f"{PYTHON} -c \"import os; print(os.getxattr('README', 'user.note'))\""
    )
    assert shown == "b'kept'\n"


async def test_nested_repositories_are_captured_and_left_alone(project):
    make_repository(project / "src")
    git(project, "init", "-q")
    async with sp.open(project) as root:
        await out(root, "cd src; echo more >> app.py; git commit -qam Second")
        assert (await out(await root.fork(), "git log --format=%s")).split() == ["Second", "Start"]
    assert git(project / "src", "log", "--format=%s").stdout == "Start\n"


async def test_submodules_and_worktrees_are_captured_and_left_alone(project, tmp_path, backend):
    make_repository(project)
    (library := tmp_path / "library").mkdir()
    (library / "file").write_text("library\n")
    make_repository(library)
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", library, "module")
    git(project, "worktree", "add", "tree")
    before = on_disk(project), on_disk(project / ".git")
    async with sp.open(project) as root:
        await out(root, "echo more | tee -a module/file >> tree/README; git -C module commit -qam More")
        # A worktree names its repository by an absolute path, which only the overlay keeps.
        assert ((await root.sh("git -C tree commit -qam More")).exit_code == 0) == (backend == "overlay")
        assert (
            await out(await root.fork(), "git -C module log -1 --format=%s; cat tree/R*")
            == "More\nhello\nmore\n"
        )
    assert (on_disk(project), on_disk(project / ".git")) == before


async def test_the_states_around_a_first_edit_come_back_with_their_conversations(project):
    @sp.task
    async def edit() -> str:
        """Edit."""

    model = sp.ScriptedModel([sp.ScriptedModel.call("write_file", path="README", content="new"), "Done."])
    async with sp.open(project, model=model) as root:
        await root.run(edit)
        before, after = [await root.fork(commit) for commit in commits(root, "model.intent")]
        assert (await out(before, "cat README"), len(before.messages())) == ("hello\n", 2)
        assert (await out(after, "cat README"), len(after.messages())) == ("new", 4)


async def test_directories_from_earlier_steps_can_be_renamed(project):
    make_repository(project)
    async with sp.open(project) as root:
        await out(root, "mkdir -p made/deep; echo x > made/deep/f")
        fork = await root.fork()
        await out(fork, f"git mv src lib && {PYTHON} -c \"import os; os.rename('made', 'moved')\"")
        assert await out(await fork.fork(), "ls; cat moved/deep/f; git status -s lib") == (
            "README\nlib\nmoved\nx\nA  lib/app.py\n"
        )


async def test_a_long_history_forks_anywhere(root, scale, backend):
    # On overlay, that is more than the kernel's limit on layers.
    heads, steps = [], scale(600 if backend == "overlay" else 60, 2000)
    for step in range(steps):
        await root.sh(f"echo {step} > f{step}")
        heads.append(root.head)
    for step in (0, steps // 2, steps - 1):
        assert (
            await out(await root.fork(heads[step]), f"ls f* | wc -l; cat f{step}") == f"{step + 1}\n{step}\n"
        )


async def test_later_writes_of_parent_or_user_do_not_reach_a_fork(project, root):
    fork = await root.fork()
    await out(root, "echo parent > README")
    (project / "README").write_text("user\n")
    (project / "extra").write_text("user\n")
    assert await out(fork, "cat README; ls") == "hello\nREADME\nsrc\n"


async def test_a_tree_that_is_too_deep_fails_its_step_and_is_cleared_away(project):
    dig = f"{PYTHON} -c \"import os; [(os.mkdir('d'), os.chdir('d')) for _ in range(%d)]\""
    async with sp.open(project) as root:
        with pytest.raises(sp.StorageError, match="200 deep"):
            await root.sh(dig % 1200)
        await out(fork := await root.fork(), dig % 195)
        await root.merge(fork)
        assert await out(root, "find d | wc -l") == "195\n"
        await root.apply()
    cli(project, "fsck")
    assert not list(cache_of(project).glob("*/run/*"))


async def test_read_and_write_take_bytes(root):
    data = bytes(range(256)) * 5000
    await root.write("deep/er/$(odd) 'name'", data)
    assert await root.read("deep/er/$(odd) 'name'") == data
    assert await out(root, "cat deep/er/* | wc -c") == f"{len(data)}\n"
    for path in ("missing", "src", "/etc/passwd"):
        with pytest.raises(sp.ShepherdError, match=path):
            await root.read(path)
    with pytest.raises(sp.ShepherdError, match="outside the branch"):
        await root.write("/etc/new", b"")
