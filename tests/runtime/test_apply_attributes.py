"""`apply` leaves alone whatever the branch did not change about a file."""

import os
import stat
import struct
import sys
from contextlib import contextmanager
from io import BytesIO
from itertools import count

import pytest
from helpers import PYTHON, out, write
from msgspec.structs import replace

import shepherd as sp
from shepherd.trace.directory.scan import Scanner
from shepherd.trace.directory.workdir import Rewriter
from shepherd.trace.storage.trees import EMPTY

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
ROOT = os.geteuid() == 0
ME, OTHER, TEAM = 4001, 4002, 4100
needs_root = pytest.mark.skipif(not ROOT, reason="only root can make the files of other users")


def acl(permissions):
    """An ACL that gives these permissions to the owner, to the group, and to one more user."""
    entries = [
        (1, permissions, -1),
        (2, permissions, OTHER),
        (4, permissions, -1),
        (16, permissions, -1),
        (32, 0, -1),
    ]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def attributes(path):
    status = path.lstat()
    xattrs = {name: os.getxattr(path, name) for name in os.listxattr(path, follow_symlinks=False)}
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, xattrs


def identity(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


def python(code):
    return f'{PYTHON} -c "import os; {code}"'


async def test_an_edit_keeps_acls_attributes_and_owners(project, backend):
    files = readme, _, link = project / "README", project / "src/app.py", project / "link"
    link.symlink_to("README")
    os.setxattr(readme, ACCESS, acl(6))
    os.setxattr(readme, "user.note", b"kept")
    os.setxattr(project / "src", DEFAULT, acl(7))  # The file in it has no ACL, and must not inherit one.
    if ROOT:
        for path in files:
            os.chown(path, OTHER, TEAM, follow_symlinks=False)
        os.setxattr(readme, "trusted.note", b"kept")
    async with sp.open(project) as root:
        before = [attributes(path) for path in (*files, project / "src")]
        await out(root, "echo more | tee -a README >> src/app.py; touch src/new; ln -sfn src link")
        await out(root, f"chown -h {OTHER}:{TEAM} link" if ROOT else "true")
        await root.apply()
        assert (readme.read_text(), os.readlink(link)) == ("hello\nmore\n", "src")
        assert [attributes(path) for path in (*files, project / "src")] == before
        assert ACCESS in os.listxattr(project / "src/new")
        await root.apply(undo=True)
        assert [attributes(path) for path in (*files, project / "src")] == before


async def test_a_change_of_mode_or_attributes_keeps_the_inode_and_the_time(project, backend):
    paths = readme, app, src = project / "README", project / "src/app.py", project / "src"
    for path in paths:
        os.setxattr(path, "user.old", b"1")
        os.setxattr(path, "user.kept", b"1")
        os.utime(path, (1000, 1000))
    app.chmod(0o444)
    before = [(identity(path), attributes(path)) for path in paths]
    async with sp.open(project) as root:
        edit = python(
            "[(os.removexattr(p, 'user.old'), os.setxattr(p, 'user.new', b'2')) for p in ('src', 'src/app.py')]"
        )
        await out(
            root, f"chmod 755 README; chmod u+w src/app.py; {edit}; chmod u-w src/app.py; chmod 750 src"
        )
        await root.apply()
        assert [identity(path) for path in paths] == [each[0] for each in before]
        assert [attributes(path)[0] for path in (readme, app, src)] == [0o755, 0o444, 0o750]
        assert attributes(app)[3] == attributes(src)[3] == {"user.kept": b"1", "user.new": b"2"}
        await root.apply(undo=True)
    assert [(identity(path), attributes(path)) for path in paths] == before


@needs_root
async def test_a_change_of_owner_alone_is_applied(project, backend):
    before = identity(project / "README")
    async with sp.open(project) as root:
        await out(root, f"chown {OTHER} README; chgrp {TEAM} src")
        await root.apply()
        assert [attributes(project / name)[1:3] for name in ("README", "src")] == [(OTHER, 0), (0, TEAM)]
        await root.apply(undo=True)
    assert [attributes(project / name)[1:3] for name in ("README", "src")] == [(0, 0), (0, 0)]
    assert identity(project / "README") == before


async def test_new_files_inherit_the_group_of_a_setgid_directory(project, backend):
    group = TEAM if ROOT else max(os.getgroups() or [os.getegid()])
    os.chown(src := project / "src", -1, group)
    src.chmod(0o2775)
    async with sp.open(project) as root:
        await out(root, "mkdir src/new; touch src/new/file; echo >> src/app.py")
        await root.apply()
    assert [(src / name).stat().st_gid for name in ("new", "new/file", "app.py")] == [
        group,
        group,
        os.getegid(),
    ]
    assert (src / "new").stat().st_mode & stat.S_ISGID and attributes(src)[0] == 0o2775


async def test_changes_in_read_only_directories(project, backend):
    write(project / "gone/file", "")
    for path in (project / "src/app.py", project / "src", project / "gone"):
        path.chmod(0o555)
    async with sp.open(project) as root:
        await out(
            root, "chmod -R u+w src gone; rm -r gone; mkdir src/new; echo 1 | tee src/new/f > src/app.py"
        )
        await out(root, "chmod 555 src src/new src/app.py")
        await root.apply()
        assert (project / "src/app.py").read_text() == (project / "src/new/f").read_text() == "1\n"
        assert {attributes(project / name)[0] for name in ("src", "src/new", "src/app.py")} == {0o555}
        assert not (project / "gone").exists()
        await root.apply(undo=True)
    assert {attributes(project / name)[0] for name in ("src", "gone")} == {0o555}
    assert os.listdir(project / "src") == ["app.py"]


@pytest.fixture
def trees(project, tmp_path):
    with sp.Store(project, store=tmp_path / "store", create=True) as store:
        yield store.graph.trees


def scanned(trees, path):
    scanner = Scanner(trees)
    if not path.is_dir():
        return scanner.leaf(None, str(path), path.lstat().st_mode, "")
    content = trees.update(EMPTY, {os.fsencode(each.name): scanned(trees, each) for each in path.iterdir()})
    return replace(content, mode=path.stat().st_mode)


def edited(trees, top, path, content=None, **changes):
    if content is not None:
        changes["ref"], changes["size"] = trees.objects.put_file(BytesIO(content).read)
    parts = os.fsencode(path).split(b"/")
    return trees.put(top, parts, replace(trees.find(top, parts), **changes), 0)


def test_only_the_hard_links_that_changed_are_parted(project, trees):
    for name in ("edited", "chmodded", "same"):
        os.link(project / "README", project / name)
    old, before = scanned(trees, project), (identity(project / "README"), attributes(project / "README"))
    new = edited(trees, edited(trees, old, "edited", b"new"), "chmodded", mode=stat.S_IFREG | 0o700)
    (rewriter := Rewriter(trees, strict=True)).rewrite(str(project), old, new)
    assert rewriter.unlinked == [(b"chmodded",), (b"edited",)]
    assert (identity(project / "README"), attributes(project / "README")) == before
    assert (project / "same").samefile(project / "README") and (project / "same").read_text() == "hello\n"
    assert (project / "edited").read_text() == "new" and identity(project / "chmodded")[1] == before[0][1]


@contextmanager
def as_member_of_the_team(project):
    """Root acts as an ordinary user, in the project's directory. Any other user stays who they are."""
    previous, groups = os.getcwd(), os.getgroups()
    os.chdir(project)
    try:
        if ROOT:
            os.setgroups([TEAM])
            os.setresgid(ME, ME, 0)
            os.setresuid(ME, ME, 0)
        yield
    finally:
        if ROOT:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            os.setgroups(groups)
        os.chdir(previous)


@pytest.fixture
def shared(project):
    """README is another user's, where root can arrange that, and the rest is a team member's own."""
    if ROOT:
        for path in (project, *project.rglob("*")):
            os.chown(path, OTHER if path.name == "README" else ME, TEAM)
    project.chmod(0o775)
    (project / "README").chmod(0o664)
    return project


@needs_root
@pytest.mark.parametrize("directory_owner", [ME, OTHER])
def test_the_file_of_another_user_is_written_in_place(shared, trees, directory_owner):
    os.chown(shared, directory_owner, TEAM)
    shared.chmod(0o755)
    files = shared / "README", shared / "src/app.py"
    old, before, inode = scanned(trees, shared), list(map(attributes, files)), files[0].stat().st_ino
    new = edited(trees, edited(trees, old, "README", b"new"), "src/app.py", b"new")
    with as_member_of_the_team(shared):
        Rewriter(trees, strict=True).rewrite(".", old, new)
    assert list(map(attributes, files)) == before and files[0].stat().st_ino == inode
    assert [file.read_text() for file in files] == ["new", "new"] and len(os.listdir(shared)) == 2


@needs_root
@pytest.mark.parametrize("obstacle", ["may not write", "hard links", "not permitted"])
def test_what_would_take_a_file_from_its_owner_is_refused(shared, trees, obstacle):
    if obstacle == "may not write":
        (shared / "README").chmod(0o644)
    elif obstacle == "hard links":
        os.link(shared / "README", shared / "other")
    old, before = scanned(trees, shared), attributes(shared / "README")
    new = edited(trees, old, "README", b"new", **({"mode": 0o100775} if obstacle == "not permitted" else {}))
    with as_member_of_the_team(shared), pytest.raises(OSError, match=obstacle):
        Rewriter(trees, strict=True).rewrite(".", old, new)
    assert attributes(shared / "README") == before and (shared / "README").read_text() == "hello\n"


def dies_in_rewrite(calls, trees, old, new):
    """Rewrite in a child process that ends abruptly after that many calls into `os`. Says whether it did."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    made = count()

    def die(frame, event, function):
        is_change = event == "c_return" and function.__name__ in CHANGING_CALLS
        if is_change and next(made) == calls:
            os._exit(9)

    try:
        sys.setprofile(die)
        Rewriter(trees, strict=True).rewrite(".", old, new)
        os._exit(0)
    finally:
        os._exit(1)


CHANGING_CALLS = {"open", "write", "fchmod", "fchown", "setxattr", "removexattr", "rename", "unlink", "utime"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backwards", [False, True])
def test_a_crash_at_any_moment_is_finished_or_taken_back(shared, trees, backwards):
    def state():
        return {
            path.name: (attributes(path), path.is_file() and path.read_bytes()) for path in shared.rglob("*")
        }

    os.setxattr(marked := write(shared / "src/marked", "text"), "user.old", b"1")
    if ROOT:
        os.chown(marked, ME, TEAM)
    marked.chmod(0o444)
    (shared / "src").chmod(0o555)
    old = scanned(trees, shared)
    new = edited(trees, edited(trees, old, "README", os.urandom(3 << 20)), "src/app.py", b"new")
    new = edited(trees, new, "src/marked", mode=stat.S_IFREG | 0o555, xattrs=((b"user.new", b"2"),))
    trees.objects.flush()

    def rewrite(source, target, strict):
        with as_member_of_the_team(shared):
            (rewriter := Rewriter(trees, strict=strict)).rewrite(".", source, target)
        assert rewriter.left == []
        return state()

    before, after = state(), rewrite(old, new, True)
    assert rewrite(new, old, True) == before != after
    for calls in count():
        with as_member_of_the_team(shared):
            died = dies_in_rewrite(calls, trees, old, new)
        if not backwards:
            assert rewrite(old, new, False) == after, calls
        assert rewrite(new, old, False) == before, calls
        if not died:
            break
    assert calls > 15
