"""kill -9 at random moments. `--full` makes it 1,000 kills."""

import random
import subprocess
import sys
import time
import uuid

import pytest
from helpers import cache_of, database, out, processes_with, seeds, wait_until

import shepherd as sp
from shepherd.trace.storage.fsck import fsck

WORKER = """
import asyncio, random, sys, shepherd as sp
from shepherd.cli.main import main as command
import shepherd._api, shepherd.cli.maintenance, shepherd.sandbox.overlay.backend, pygit2, pathspec

@sp.task
async def work(stamp: str) -> None:
    await sp.sh(f"for n in 0 1 2 3 4 5 6 7; do echo {stamp} > f$n; done")
    await sp.sh(f"seq {stamp} | head -c 30000 > ~/bulk")

def say(*words):
    print(*words, flush=True)

async def main(rng):
    say("doing open")
    async with sp.open(branch="main") as root:
        while True:
            say("doing fork")
            fork = await root.fork()
            await fork.sh("setsid -f sleep 300")
            say("doing run")
            await fork.run(work, str(rng.randrange(10**6)))
            say("acknowledged", fork.name, fork.head.id)
            say("doing merge")
            await root.merge(fork)
            say("acknowledged main", root.head.id)
            say("doing apply")
            await root.apply()
            await root.sh("echo garbage $RANDOM > ~/garbage")
            await root.revert("main@-3")
            say("discarding", fork.name)
            await fork.discard()
            say("doing gc")
            await asyncio.to_thread(command, ["gc", "--grace", "0", "--json"])

asyncio.run(main(random.Random(sys.argv[1])))
"""
OPERATIONS = {"open": 0.08, "fork": 0.015, "run": 0.04, "merge": 0.004, "apply": 0.03, "gc": 0.03}
"""Roughly how long each takes, so that a kill lands anywhere within it."""


def kill_during(project, rng, operation):
    """Gives what the worker said."""
    command = [sys.executable, "-c", WORKER, str(rng.random())]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as worker:
        said, rounds = [], 1 if operation == "open" else rng.randint(1, 2)
        while said.count(f"doing {operation}\n") < rounds:
            said.append(worker.stdout.readline())
            assert said[-1], "the worker failed"
        time.sleep(rng.uniform(0, OPERATIONS[operation]))
        worker.kill()
        return [line.split() for line in [*said, *worker.stdout] if line.endswith("\n")]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", seeds(1, 2))
async def test_kills_lose_nothing_and_leave_nothing(tmp_path, seed, scale, backend, monkeypatch):
    rng, marker = random.Random(seed), uuid.uuid4().hex
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/{marker}")  # Every helper and command inherits it.
    for kill in range(scale(6, 250)):
        if kill % 25 == 0:
            (project := tmp_path / str(kill)).mkdir()
            acknowledged = set()
        for word, *rest in kill_during(project, rng, list(OPERATIONS)[kill % len(OPERATIONS)]):
            if word == "acknowledged":
                acknowledged.add(tuple(rest))
            elif word == "discarding":
                acknowledged = {each for each in acknowledged if each[0] != rest[0]}
        wait_until(lambda: not processes_with(marker, "environ"))
        with open("/proc/mounts") as mounts:
            assert str(project) not in mounts.read()
        async with sp.open(project, branch="main") as root:
            with sp.Store(project) as store:
                assert fsck(store, lambda *_: None).problems == []
                assert all(id in {commit.id for commit in store.log(name)} for name, id in acknowledged)
            await root.apply()
            files = "".join(path.read_text() for path in sorted(project.glob("f?")))
            assert files == await out(root, "cat f? 2>/dev/null; true") and len(set(files.split())) <= 1
            assert not list(project.glob(".shepherd-*"))


INTERRUPTED = """
import asyncio, os, sys, shepherd as sp
from shepherd.trace.storage.objects import Objects
flush, flushes = Objects.flush, []
def flush_and_die(self):
    flush(self)
    flushes.append(1)
    if len(flushes) == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
async def main():
    async with sp.open(branch="main") as root:
        Objects.flush = flush_and_die
        await root.sh("cat $DATA > big")
asyncio.run(main())
"""


@pytest.mark.usefixtures("backend")
async def test_a_capture_interrupted_ten_times_stores_its_file_once(project, tmp_path, monkeypatch):
    (tmp_path / "shown").mkdir()
    (data := tmp_path / "shown" / "data").write_bytes(random.Random(0).randbytes(size := 30 << 20))
    monkeypatch.setenv("SHEPHERD_EXPOSE", str(data.parent))
    async with sp.open(project, branch="main", env={"DATA": str(data)}):
        pass
    for attempt in range(10):
        assert (
            subprocess.run([sys.executable, "-c", INTERRUPTED, str(attempt % 3 + 1)], cwd=project).returncode
            == -9
        )
    async with sp.open(project, branch="main") as root:
        await out(root, "test ! -e big && cat $DATA > big")
        assert await root.read("big") == data.read_bytes()
    with database(project) as db:
        assert db.execute("SELECT sum(length(data)) FROM objects").fetchone()[0] < size * 1.01
    assert len(list(cache_of(project).rglob("big"))) == 1
