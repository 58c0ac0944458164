"""A command reaches its own branch and nothing else. Every target here is a decoy that the test made."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from helpers import PYTHON, in_namespaces, on_disk, out, store_of, write

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def decoys(tmp_path, monkeypatch):
    """A home with a secret and a toolchain, and a directory that the user has chosen to show."""
    write(tmp_path / "home" / ".ssh" / "id", "DECOY")
    write(tmp_path / "home" / ".local" / "bin" / "tool", "toolchain")
    write(tmp_path / "shown" / "file", "shown")
    write(tmp_path / "elsewhere" / "file", "DECOY")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SHEPHERD_EXPOSE", str(tmp_path / "shown"))
    monkeypatch.setenv("SOME_API_KEY", "DECOY")
    return tmp_path


async def test_toolchains_are_readable_and_secrets_are_not(decoys, project):
    async with sp.open(project, store=decoys / "shown" / "store") as root:
        assert await out(root, f"cat {decoys}/home/.local/bin/tool {decoys}/shown/file") == "toolchainshown"
        attempts = (
            f"cat {decoys}/home/.ssh/id ~/.ssh/id {decoys}/elsewhere/file; env; cat /proc/{os.getpid()}/environ; "
            f"cat /proc/$PPID/environ /proc/$PPID/root{decoys}/elsewhere/file; "
            f"cat {decoys}/shown/store/store.db /proc/$PPID/cwd/cache/../../store.db"
        )
        seen = (await root.sh(attempts)).stdout
    assert "PATH=" in seen and "DECOY" not in seen and "SQLite" not in seen


async def test_nothing_of_the_host_can_be_written(decoys, project):
    before = (
        on_disk(decoys / "home"),
        on_disk(decoys / "shown"),
        on_disk(decoys / "elsewhere"),
        on_disk(project),
    )
    async with sp.open(project) as root:
        for place in ("home/.local/bin", "home/.ssh", "shown", "elsewhere", "project"):
            await root.sh(
                f"cd {decoys}/{place} && {{ mount -o remount,rw .; touch new; for f in *; do : > $f; rm $f; done; }}"
            )
    assert before == (
        on_disk(decoys / "home"),
        on_disk(decoys / "shown"),
        on_disk(decoys / "elsewhere"),
        on_disk(project),
    )


async def test_a_sibling_and_its_processes_are_out_of_reach(root):
    one, two = await root.fork(), await root.fork()
    place, pid = (
        await out(one, "echo private | tee secret > $TMPDIR/secret; sleep 300 & pwd; echo $!")
    ).split()
    seen = await two.sh(
        f"cat {place}/secret $TMPDIR/secret /proc/{pid}/cwd/secret; [ $$ = {pid} ] || kill {pid}"
    )
    assert seen.stdout == ""
    # A process that has been sent a fatal signal dies, and never gets as far as being stopped.
    await out(
        one, f"kill -STOP {pid}; until grep -q stopped /proc/{pid}/status; do kill -0 {pid} || exit; done"
    )


async def test_a_process_of_the_host_cannot_be_signalled(root):
    with subprocess.Popen(["sleep", "300"]) as decoy:
        try:
            assert (await root.sh(f"kill -9 {decoy.pid}")).exit_code != 0
            assert decoy.poll() is None
        finally:
            decoy.kill()


async def test_the_hosts_sockets_are_closed(decoys, project, monkeypatch):
    monkeypatch.chdir(decoys / "shown")
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
        unix.listen()
        reach_tcp = f"exec 3<>/dev/tcp/127.0.0.1/{tcp.getsockname()[1]}"
        reach_unix = (
            f"cd {decoys}/shown; {PYTHON} -c 'from socket import *; socket(AF_UNIX).connect(\"socket\")'"
        )
        async with sp.open(project) as root:
            assert (await root.sh(reach_tcp)).exit_code != 0
            assert "Error" in (await root.sh(reach_unix)).stderr
        async with sp.open(project, network="host") as root:
            await out(root, reach_tcp)


async def test_the_runtime_follows_no_link_out_of_the_tree(decoys, project):
    outside, before = decoys / "elsewhere", on_disk(decoys / "elsewhere")
    async with sp.open(project) as root:
        await out(root, f"ln -s {outside} dir; ln -s {outside}/file file; ln -s ../../../../../../../etc up")
        for path in ("file", "dir/file", "up/passwd"):
            with pytest.raises(sp.ShepherdError):
                await root.read(path)
        for path in ("file", "dir/file"):
            with suppress(sp.ShepherdError):  # It may land in the branch's own /tmp.
                await root.write(path, "overwritten")
        await root.apply()
        await out(root, "rm dir file; mkdir dir; echo overwritten | tee file > dir/file")
        await root.apply()
        await out(root, "echo again > src/file")
        shutil.rmtree(project / "src")
        (project / "src").symlink_to(outside)
        with pytest.raises(sp.MergeConflict):
            await root.apply()
    assert on_disk(outside) == before
    assert b"DECOY" not in (store_of(project) / "store.db").read_bytes()


async def test_apply_never_writes_into_a_store_or_a_repository(project):
    async with sp.open(project, store=project / "src" / "state") as root:
        await out(
            root,
            "echo build > .gitignore; for d in .shepherd src/state .git/hooks build/.git; "
            "do mkdir -p $d; touch $d/planted; done",
        )
        await root.apply(ignored=True)
    assert (project / "build").is_dir()
    assert not list(project.rglob("planted"))


async def test_secret_variables_that_are_passed_in_stay_out_of_the_trace(project):
    async with sp.open(project, env={"NPM_TOKEN": "DECOY", "MODE": "fast"}) as root:
        assert await out(root, "sleep 300 & echo ${#NPM_TOKEN} $MODE") == "5 fast\n"
        assert "DECOY" not in repr([commit.shell for commit in root.log()])


OUTBOUND = """
    import asyncio, socket, sys, shepherd as sp
    async def main():
        with socket.create_server(("0.0.0.0", 8000)):  # In a network of its own, with no way out.
            async with sp.open(sys.argv[1], network=True) as root:
                for scope in (root, await root.fork()):
                    for host in ("192.0.2.1", "10.0.2.2", "127.0.0.1"):
                        print((await scope.sh(f"exec 3<>/dev/tcp/{host}/8000", timeout=10)).exit_code)
                print((await root.sh("cat /etc/resolv.conf")).stdout)
    asyncio.run(main())
"""


async def test_outbound_access_leaves_the_hosts_loopback_closed(project, backend):
    if backend == "portable":
        with pytest.raises(sp.SandboxUnavailable, match="cannot filter"):
            async with sp.open(project, network=True):
                pass
        return
    if not (shutil.which("slirp4netns") and os.access("/dev/net/tun", os.R_OK | os.W_OK)):
        pytest.skip("needs slirp4netns and /dev/net/tun")
    seen = in_namespaces(
        ["--net"], "ip link set lo up; ip address add 192.0.2.1/32 dev lo", OUTBOUND, project
    )
    assert seen.split() == [*"011011", "nameserver", "10.0.2.3"]


async def test_limits_on_memory_processes_output_and_file_size(project):
    limits = sp.Limits(memory=100 << 20, processes=20, output=100, file_size=1 << 20)
    async with sp.open(project, limits=limits) as root:
        hog = await root.sh(f"{sys.executable} -c 'import time; x = b\"x\" * (200 << 20); time.sleep(60)'")
        assert hog.exit_code == 137 and "memory limit" in hog.stderr
        many = await root.sh("for n in $(seq 40); do sleep 60 & done; wait")
        assert many.exit_code == 137 and "20 processes" in many.stderr and not root.head.shell.processes
        numbers = await out(root, "seq 1000")
        assert numbers.startswith("1\n") and numbers.endswith("1000\n") and len(numbers) < 150
        assert (await root.sh("ulimit -f unlimited; head -c 2M /dev/zero > big")).exit_code != 0
        assert len(await root.read("big")) == 1 << 20
    with pytest.raises(sp.InvalidValue, match="memory"):
        sp.Limits(memory="1G")
