"""A whole root as a branch."""

import asyncio
import os
import shutil
import subprocess
import uuid

import pytest
from helpers import cli, json_value, kinds, on_disk, out, processes_with, until, write
from roots import add_programs, layer, make_archive

import shepherd as sp

pytestmark = pytest.mark.usefixtures("owners")


@pytest.fixture
def anns(tmp_path, rootfs):
    """An image with a user, a working directory, variables, and files of several owners."""
    files = layer(
        ("home/ann", None, {"uid": 1200, "gid": 1300, "mode": 0o700}),
        ("home/ann/diary", "dear", {"uid": 1200, "gid": 1300, "mode": 0o600}),
        ("etc/locked", "for root", {"mode": 0o600}),
        ("srv/site/old", "hidden by a project"),
        ("usr/bin/whose", (rootfs / "usr/bin/id").read_bytes(), {"mode": 0o4755}),
    )
    env = ["PATH=/usr/bin", "GREETING=a b=c"]
    return make_archive(
        tmp_path / "ann.tar", [layer(root=rootfs), files], User="ann", WorkingDir="/srv/site", Env=env
    )


async def test_the_system_is_forked_reverted_and_merged_and_only_the_project_is_applied(project, rootfs):
    before = on_disk(rootfs)
    async with sp.open(project, image=rootfs) as root:
        start = root.head
        assert await out(root, "pwd; cat README; id -u") == "/workspace\nhello\n0\n"
        one, two = await root.fork(), await root.fork()
        await out(one, "echo 1 > /etc/one; rm /usr/bin/ln; echo new > README; echo 1 > /tmp/x; mv src /opt")
        await out(two, "test ! -e /etc/one -a -e /usr/bin/ln; echo 2 > /tmp/x")
        await two.write("/etc/two", "2\n")
        await root.merge(two)
        assert (await root.merge(one)).left_out == ["/tmp"]
        assert await out(root, "cat /etc/one /etc/two; ls /opt") == "1\n2\napp.py\n"
        assert await root.read("/etc/one") == b"1\n"
        assert (await root.diff()).paths == ["README", "src/app.py"]
        await root.apply()
        assert {name: content for name, (content, _) in on_disk(project).items()} == {"README": b"new\n"}
        await root.revert(start)
        assert await out(root, "ls /usr/bin/ln; test ! -e /etc/one") == "/usr/bin/ln\n"
    assert on_disk(rootfs) == before
    assert json_value(project, "fsck")["problems"] == []


async def test_a_conflict_names_the_path_in_the_project_or_in_the_root(project, rootfs):
    async with sp.open(project, image=rootfs) as root:
        fork = await root.fork()
        for scope in (root, fork):
            await out(scope, f"echo {scope.name} > README; echo {scope.name} > /etc/name")
        with pytest.raises(sp.MergeConflict) as conflict:
            await root.merge(fork)
    assert conflict.value.paths == ["/etc/name", "README"]


async def test_its_user_directory_variables_and_owners_are_honoured(project, anns, owners):
    async with sp.open(project, image=anns, env={"MINE": "1"}) as root:
        facts = await out(root, 'id -un; id -gn; pwd; echo "$HOME $GREETING $MINE"; ls; cat ~/diary')
        assert facts == "ann\nstaff\n/srv/site\n/home/ann a b=c 1\nREADME\nsrc\ndear"
        await out(
            root, "echo more >> README; rm src/app.py; echo > new; echo >> ~/diary; cd /; export LATER=1"
        )
        as_root = await root.sh(
            'id -u; pwd; echo "$HOME $MINE $LATER"; touch /made; chown 7:8 /made', user="root"
        )
        assert (as_root.exit_code, as_root.stdout) == (0, "0\n/srv/site\n/root 1 \n")
        assert await out(root, "pwd; echo $LATER") == "/\n1\n"
        if owners:
            assert await out(root, "id -Gn; whose -u; echo hi > /dev/stdout") == "staff extra\n0\nhi\n"
            assert "Permission denied" in (await root.sh("cat /etc/locked")).stderr
        await root.apply()
        name = root.name
    assert (project / "README").read_text() == "hello\nmore\n"
    assert [path.stat().st_uid for path in (project / "README", project / "new")] == [os.geteuid()] * 2
    assert not (project / "src/app.py").exists()
    cli(project, "gc", "--cache")
    shown = cli(project, "exec", name, "--", "stat -c %u:%g /made /etc/locked ~/diary /srv/site/new")
    assert shown.stdout.split() == (["7:8", "0:0", "1200:1300", "1200:1300"] if owners else ["1200:1300"] * 4)
    assert ("owners are flattened" in shown.stderr) != owners
    with sp.Store(project) as store:  # A flattened sandbox keeps the recorded owners too.
        trees, top = store.graph.trees, store.commit(name).root
        assert trees.find(top, b"root/home/ann/diary".split(b"/")).owner == (1200, 1300)
        assert trees.find(top, b"root/home".split(b"/")).owner is None


async def test_a_background_process_starts_again_as_its_user(project, anns, owners):
    async with sp.open(None, image=anns, store=project / ".shepherd", processes="restart") as root:
        await root.sh("bash -c 'id -u > /tmp/who; sleep 600; true' > /dev/null 2>&1 &", user="root")
        await root.sh("until test -s /tmp/who; do sleep 0.01; done; rm /tmp/who", user="root")
        fork = await root.fork()
        assert await out(fork, "until test -s /tmp/who; do sleep 0.01; done; cat /tmp/who") == (
            "0\n" if owners else "1200\n"
        )
        assert "process.restart" in kinds(fork)


async def test_without_a_project_the_diff_is_of_the_working_directory(project, anns, monkeypatch):
    monkeypatch.chdir(project)
    async with sp.open(None, image=sp.Image(anns, user="0")) as root:
        assert await out(root, "ls; echo > made; touch /elsewhere") == "old\n"
        assert (await root.diff()).paths == ["made"]
        with pytest.raises(sp.ShepherdError, match="no directory of yours"):
            await root.apply()
        with pytest.raises(sp.InvalidValue, match="no user 'bob'"):
            await root.sh("true", user="bob")


async def test_branches_with_and_without_an_image_share_a_session(project, rootfs):
    cli(project, "new", "boxed", "--image", rootfs)
    source = (
        "import shepherd as sp\n@sp.task\nasync def where() -> str:\n    return (await sp.sh('pwd')).stdout"
    )
    async with sp.open(project) as root:
        boxed = await root.fork("boxed")
        await out(boxed, "echo boxed > new; touch /etc/system")
        assert await boxed.run(sp.load_task(source, "where")) == "/workspace\n"
        assert (await root.merge(boxed)).paths == ["new"]
        assert await out(root, "cat new") == "boxed\n"
        with pytest.raises(sp.InvalidValue, match="Only an image has other users"):
            await root.sh("true", user="ann")
        await root.revert(boxed.head)
        assert await out(root, "ls /etc/system") == "/etc/system\n"


async def test_the_host_is_out_of_reach(project, rootfs, tmp_path, monkeypatch):
    image = shutil.copytree(rootfs, tmp_path / "image", symlinks=True)
    add_programs(image, ["chroot", "mount", "mknod"])
    secret = write(tmp_path / "secret", "mine")
    write(project / ".shepherdignore", "data/\n")
    write(project / "data/big", "unrecorded")
    monkeypatch.setenv("LANG", "leaked")
    async with sp.open(project, image=image) as root:
        assert await out(root, "cat data/big; echo $LANG") == "unrecorded\n"
        for attempt in (
            f"cat {secret}",
            f"cat /../../../../..{secret}",
            "ls /proc/1/cwd/",
            "ls /proc/1/root/",
            f"chroot /proc/1/root cat {secret}",
            "mount -t tmpfs none /tmp",
            "mknod /tmp/disk b 8 0",
            "touch /dev/made",
            "touch data/big",
            "mv /proc /moved",
        ):
            assert (await root.sh(attempt)).exit_code not in (0, 127), attempt
        await out(root, f"ln -s {secret} /link")
        with pytest.raises(FileNotFoundError):
            await root.read("/link")


async def test_a_commit_that_lost_its_bash_can_be_reverted(project, rootfs):
    async with sp.open(project, image=rootfs) as root:
        start = root.head
        await out(root, "rm /usr/bin/bash")
        with pytest.raises(sp.SandboxUnavailable, match=r"bash is missing.*Revert"):
            await root.sh("true")
        await root.revert(start)
        marker = uuid.uuid4().hex
        running = asyncio.create_task(root.sh(f"echo > /dropped; exec -a {marker} sleep 600"))
        await until(lambda: processes_with(f"{marker}\0"))
        running.cancel()
        await asyncio.wait([running])
        assert (await root.sh("test -e /dropped")).exit_code == 1


def test_a_branch_of_an_image_moves_to_another_store_and_outlasts_gc(project, rootfs, tmp_path):
    (other := tmp_path / "other").mkdir()
    cli(other, "new", "boxed", "--image", rootfs, "--no-project")
    cli(other, "exec", "boxed", "--", "echo kept > /etc/note")
    cli(other, "export", "boxed", "-o", tmp_path / "bundle")
    cli(project, "import", tmp_path / "bundle")
    cli(project, "gc", "--grace", "0", "--cache")
    assert cli(project, "exec", "boxed", "--", "cat /etc/note").stdout == "kept\n"


def test_the_portable_backend_refuses_an_image(project, rootfs):
    refused = cli(project, "new", "boxed", "--image", rootfs, "--backend", "portable", status=1)
    assert "need the overlay backend" in refused.stderr
    assert json_value(project, "ls") == []


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian's own programs")
async def test_apt_get_installs_a_package_in_one_fork(project, rootfs, tmp_path, owners):
    image = shutil.copytree(rootfs, tmp_path / "image", symlinks=True)
    methods = [f"/usr/lib/apt/methods/{name}" for name in ("copy", "file", "store")]
    tools = ["apt-get", "dpkg", "dpkg-deb", "dpkg-split", "tar", "diff", "ldconfig", "start-stop-daemon"]
    add_programs(image, [*tools, *methods])
    shutil.copytree("/usr/share/dpkg", image / "usr/share/dpkg")
    for path in (
        "etc/apt/apt.conf.d",
        "etc/apt/preferences.d",
        "var/cache/apt/archives",
        "var/lib/apt",
        "var/log/apt",
    ):
        (image / path).mkdir(parents=True)
    write(image / "var/lib/dpkg/status", "")
    write(image / "etc/passwd", (rootfs / "etc/passwd").read_text() + "_apt:x:42:65534::/:/bin/false\n")
    write(image / "etc/apt/sources.list", "deb [trusted=yes] copy:/repository ./\n")
    control = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: greets\n"
    write(tmp_path / "package/DEBIAN/control", control)
    write(tmp_path / "package/DEBIAN/postinst", "#!/bin/sh -e\nchown 1200:1300 /usr/bin/greet\n").chmod(0o755)
    write(tmp_path / "package/usr/bin/greet", "#!/bin/sh\necho hello\n").chmod(0o755)
    (image / "repository").mkdir()
    package = image / "repository/greeter.deb"
    subprocess.run(["dpkg-deb", "--root-owner-group", "-b", tmp_path / "package", package], check=True)
    checksum = subprocess.check_output(["sha256sum", package], text=True).split()[0]
    write(
        image / "repository/Packages",
        f"{control}Filename: greeter.deb\nSize: {package.stat().st_size}\nSHA256: {checksum}\n",
    )
    async with sp.open(project, image=image) as root:
        fork = await root.fork()
        await out(fork, "apt-get update && apt-get install -y greeter")
        later = await fork.fork()
        assert await out(later, "greet; stat -c %u /usr/bin/greet") == f"hello\n{1200 if owners else 0}\n"
        assert (await root.sh("greet")).exit_code == 127
        await fork.revert(root.head)
        assert (await fork.sh("greet")).exit_code == 127
