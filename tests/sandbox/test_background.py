"""Processes that outlive their command."""

import socket
import subprocess
import sys
import uuid

import pytest
from helpers import PYTHON, cli, commits, out, processes_with, wait_until

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["keep", "restart"])
async def root(project, backend, request):
    async with sp.open(project, processes=request.param) as scope:
        yield scope


def fetch(port, path="README"):
    return (
        f"exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'GET /{path} HTTP/1.0\\r\\n\\r\\n' >&3 && tail -n1 <&3"
    )


def serve(port):
    wait = f"until ({fetch(port)}) >/dev/null 2>&1; do sleep 0.02; done"
    return f"{PYTHON} -m http.server {port} -b 127.0.0.1 >log 2>&1 & {wait}"


def until(test):
    return f"until {test}; do sleep 0.01; done 2>/dev/null"


async def test_a_server_lasts_and_is_restarted_by_revert_and_by_a_new_process(project, backend):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    network = "host" if backend == "portable" else False
    async with sp.open(project, network=network, processes="restart") as root:
        await out(root, serve(port))
        serving = root.head
        await root.write("README", "changed\n")
        assert await out(root, fetch(port)) == "changed\n"
        assert not commits(root, "process.restart")
        await root.revert(serving)
        assert await out(root, fetch(port)) == "hello\n"
        (restart,) = commits(root, "process.restart")
        assert f"-m http.server {port}" in restart.event.commands[0]
        assert (await root.read("log")).count(b"GET /README") == 2
    flags = ["--processes=restart", *(["--host-network"] if network else [])]
    assert cli(project, "exec", "main", *flags, "--", fetch(port)).stdout == "hello\n"
    assert "restarted" in cli(project, "log", "main").stdout


async def test_siblings_each_listen_on_the_same_port(root, backend):
    if backend == "portable":
        pytest.skip("it has no private loopback")
    await out(root, serve(8000))
    forks = [await root.fork() for _ in range(3)]
    for number, fork in enumerate(forks):
        await out(fork, f"echo {number} > README")
    assert [await out(scope, fetch(8000)) for scope in (*forks, root)] == ["0\n", "1\n", "2\n", "hello\n"]


@pytest.mark.parametrize(
    "start",
    [
        "bash ../loop.sh &",
        "nohup bash ../loop.sh >/dev/null 2>&1 &",
        "setsid -f bash ../loop.sh",
        "(while :; do echo $WORD > beat; sleep 0.02; done) &",
        "while :; do echo $WORD; sleep 0.02; done | while read -r line; do echo $line > beat; done &",
        "true && bash ../loop.sh &",
    ],
)
async def test_a_fork_restarts_a_process_in_its_directory_and_environment(root, start):
    await root.write("loop.sh", "while :; do echo $WORD > beat; sleep 0.02; done")
    await out(root, f"cd src; export WORD=alive\n{start}\ncd ..")
    await out(root, "export WORD=other")
    assert len(root.head.shell.processes) == 1
    fork = await root.fork()
    assert await out(fork, f"rm -f src/beat; {until('grep -m1 . src/beat')}") == "alive\n"
    assert len(fork.head.shell.processes) == 1


async def test_a_process_that_ended_is_not_restarted(root):
    await out(root, "sleep 300 & echo $! > pid")
    await out(root, f"kill $(cat pid); {until('! kill -0 $(cat pid)')}")
    fork = await root.fork()
    await out(fork, "true")
    assert not commits(fork, "process.restart")


async def test_what_cannot_be_restarted_is_reported(root):
    done = await root.sh("( (while :; do sleep 1; done) & )")
    assert "cannot be restarted" in done.skipped[0]


async def test_writes_are_captured_as_of_one_instant(root):
    writer = "import os\nn = 0\nfds = [os.open(f'f{k:02}', os.O_WRONLY | os.O_CREAT) for k in range(40)]\n"
    await root.write(
        "writer.py", writer + "while True:\n n += 1\n for fd in fds: os.pwrite(fd, b'%12d' % n, 0)"
    )
    await out(root, f"{PYTHON} writer.py & {until('test -s f39')}")
    seen = set()
    for _ in range(10):
        await out(root, "sleep 0.01")
        counts = [int(root.head.read(f"f{k:02}")) for k in range(40)]
        assert counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1
        seen.add(counts[0])
    assert len(seen) > 1


async def test_a_write_through_a_mapping_is_captured(root):
    program = """import mmap, os, sys
with open("data", "r+b") as file:
    memory = mmap.mmap(file.fileno(), 0)
for letter in b"bcd":
    open("go").read()
    memory[0] = letter
    if letter == ord("d"):
        memory.close()
    open("done", "w").close()
open("go").read()
"""
    await root.write("mapper.py", program)
    await out(root, f"echo a > data; mkfifo go done; {PYTHON} mapper.py &")
    for letter in "bcd":
        await out(root, "echo > go; cat done; sleep 0.05")
        assert await root.read("data") == f"{letter}\n".encode()


async def test_a_process_that_its_user_stopped_stays_stopped(root):
    await out(
        root,
        f"sleep 300 & echo $! > pid; sleep 0.02; kill -STOP $!; {until('grep -q stopped /proc/$!/status')}",
    )
    # Once the later process has answered, the sandbox has woken all that it is going to wake.
    await out(root, "mkfifo go done; (read < go; echo > done) &")
    await out(root, "echo > go; cat done; grep -q stopped /proc/$(cat pid)/status")


async def test_a_timeout_spares_earlier_processes_and_a_discard_does_not(root):
    marker, fork = uuid.uuid4().hex, await root.fork()
    await out(fork, f"setsid -f bash -c 'sleep 300; : {marker}'")
    assert (await fork.sh("sleep 300", timeout=0.1)).timed_out
    assert processes_with(marker)
    await fork.discard()
    assert not processes_with(marker)


OWNER = """
import asyncio, sys, shepherd as sp
async def main():
    async with sp.open(sys.argv[1]) as root:
        await root.sh("setsid -f sleep 300")
        print(flush=True)
        await root.sh("sleep 300")
asyncio.run(main())
"""


def test_nothing_outlives_an_owner_that_is_killed(project, monkeypatch):
    marker = uuid.uuid4().hex
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/{marker}")  # The one variable that even the helpers inherit.
    with subprocess.Popen([sys.executable, "-c", OWNER, project], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert len(processes_with(marker, "environ")) >= 3
        owner.kill()
    wait_until(lambda: not processes_with(marker, "environ"))
    with open("/proc/mounts") as mounts:
        assert str(project) not in mounts.read()
