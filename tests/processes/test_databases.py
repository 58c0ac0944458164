"""Databases that are forked while they are being written, and owners that are killed while they save and restore."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
import uuid
import warnings

import pytest
from helpers import PYTHON, cli, out, processes_with, wait_until, write
from live import ask, revival, start
from servers import POSTGRES, PSQL, START_POSTGRES

import shepherd as sp

SQLITE_WRITERS = """
import itertools, os, sqlite3, sys, threading, time
def write(name, reconnects):
    db = None
    for n in itertools.count():
        if db is None or reconnects:  # A connection that is opened after the fork has to exclude the older ones.
            db = sqlite3.connect("db", timeout=60, isolation_level=None)
        db.execute("BEGIN IMMEDIATE")
        (total,) = db.execute("SELECT total FROM sums").fetchone()
        db.execute("INSERT INTO rows VALUES (?, randomblob(99))", (f"{name}-{n}",))
        db.execute("UPDATE sums SET total = ?", (total + 1,))
        db.execute("COMMIT")
        os.write(1, f"{name}-{n}\\n".encode())
        time.sleep(0.002)
for thread in range(2):
    threading.Thread(target=write, args=(f"{sys.argv[1]}{thread}", thread)).start()
"""
SQLITE_CHECK = """
import sqlite3
acknowledged = set(open("acknowledged").read().split())
db = sqlite3.connect("db", timeout=60, isolation_level=None)
db.execute("BEGIN IMMEDIATE")
rows = {id for (id,) in db.execute("SELECT id FROM rows")}
(total,) = db.execute("SELECT total FROM sums").fetchone()
print(acknowledged <= rows, total == len(rows), *db.execute("PRAGMA integrity_check").fetchone())
"""
WRITERS_GO_ON = """for name in {}; do
    n=$(grep -c ^$name acknowledged)
    until [ $(grep -c ^$name acknowledged) -gt $n ]; do sleep 0.01; test ! -s errors || exit; done
done"""


async def fork_at_random_moments(root, count, check, expected):
    draw = random.Random(0)
    for _ in range(count):
        await asyncio.sleep(draw.random() * 0.02)
        await out(root, "true")
        fork = await root.fork()
        assert await asyncio.gather(out(fork, check), out(root, check)) == [expected] * 2
        assert revival(fork).restored == revival(fork).commands
        await fork.discard()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
async def test_sqlite_keeps_every_acknowledged_commit(project, journal, scale):
    write(project / "writers.py", SQLITE_WRITERS)
    write(project / "check.py", SQLITE_CHECK)
    schema = (
        f"PRAGMA journal_mode={journal}; "
        "CREATE TABLE rows (id TEXT PRIMARY KEY, data); CREATE TABLE sums AS SELECT 0 total"
    )
    async with sp.open(project) as root:
        await out(root, f"""{PYTHON} -c 'import sqlite3; sqlite3.connect("db").executescript("{schema}")'""")
        await out(root, f"for name in a b; do {PYTHON} writers.py $name >> acknowledged 2>> errors & done")
        check = f"{WRITERS_GO_ON.format('a0 a1 b0 b1')}; cat errors; {PYTHON} check.py"
        await fork_at_random_moments(root, scale(5, 200), check, "True True ok\n")


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not os.path.exists(POSTGRES), reason="needs PostgreSQL")
async def test_postgresql_keeps_every_acknowledged_commit(root, scale):
    schema = "CREATE EXTENSION amcheck; CREATE TABLE rows (id text PRIMARY KEY); CREATE TABLE sums AS SELECT 0 total"
    await out(root, f"{START_POSTGRES} {PSQL} -c '{schema}'")
    transaction = (
        "BEGIN; INSERT INTO rows VALUES ('$name-$n'); UPDATE sums SET total = total + 1; "
        "COMMIT; SELECT '$name-$n' FROM pg_sleep(0.005);"
    )
    write_on = f'for ((n = 0; ; n++)); do echo "{transaction}"; done | {PSQL} $options'
    await out(
        root, f"for name in a b; do ({write_on}) >> acknowledged 2>> errors & options='-h 127.0.0.1'; done"
    )
    checks = [
        "CREATE TEMPORARY TABLE acknowledged (id text)",
        "\\copy acknowledged FROM acknowledged",
        "SELECT count(*) FROM (SELECT id FROM acknowledged EXCEPT SELECT id FROM rows) lost",
        "SELECT total - (SELECT count(*) FROM rows) FROM sums",
        "SELECT count(*) FROM verify_heapam('rows'), bt_index_parent_check('rows_pkey', true)",
        "SELECT bt_index_check('rows_pkey', true)",
    ]
    check = f"{WRITERS_GO_ON.format('a b')}; cat errors; {PSQL}" + "".join(f' -c "{each}"' for each in checks)
    await fork_at_random_moments(root, scale(4, 200), check, "0\n0\n0\n\n")


OWNER = """
import asyncio, sys, shepherd as sp
sys.path.append(sys.argv[2])
from live import ask
async def main():
    async with sp.open(sys.argv[1], branch="b") as root:
        print(flush=True)
        while True:
            await ask(await root.fork(name="scratch-*"), "big[:] = os.urandom(len(big))")
            await ask(root, "n += 1; big[:] = bytes([n % 256]) * len(big); open('n', 'w').write(str(n))")
asyncio.run(main())
"""


@pytest.mark.timeout(1800)
async def test_a_kill_during_saves_and_restores_leaves_a_sound_store_and_no_process(project, scale):
    draw, marker = random.Random(0), uuid.uuid4().hex
    setup = "n = int(open('n').read()); big = bytearray([n % 256]) * (8 << 20)"
    write(project / "n", "0")
    async with sp.open(project, branch="b") as root:
        await start(root)
        await ask(root, setup)
    for _ in range(scale(5, 200)):
        env = {
            **os.environ,
            "LD_LIBRARY_PATH": f"/{marker}",
        }  # The one variable that even the helpers inherit.
        command = [
            sys.executable,
            "-W",
            "ignore",
            "-c",
            OWNER,
            project,
            os.path.dirname(os.path.dirname(__file__)),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as owner:
            owner.stdout.readline()
            time.sleep(draw.random() * 0.4)
            owner.kill()
        assert owner.returncode == -signal.SIGKILL
        wait_until(lambda: not processes_with(marker, "environ") and not processes_with("live.py 7001"))
        with warnings.catch_warnings(record=True, action="always") as warned:
            async with sp.open(project, branch="b") as root:
                agrees = "'n' in globals() and n == int(open('n').read()) and big.count(n % 256) == len(big)"
                assert await ask(root, agrees) != any("started again" in str(each.message) for each in warned)
                await ask(root, setup)
    cli(project, "fsck")
