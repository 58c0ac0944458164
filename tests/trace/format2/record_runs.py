"""Writes runs.db.xz. It has to run on release 0.1.0 (commit 4735b14) and Python 3.11:

env -i PATH=/usr/bin:/bin LANG=C.UTF-8 PYTHONPATH=RELEASE/src:tests PYTHON tests/trace/format2/record_runs.py
"""

import asyncio
import lzma
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import old_runs

import shepherd as sp

HERE = Path(__file__).parent
PROJECT = Path("/mnt/project")
"""A shell's state can hold the project's path, so that path says nothing about the machine."""


async def record(project):
    (project / "README").write_text("hello\n")
    (project / "latin1.txt").write_bytes(b"caf\xe9\n")
    shutil.copy(HERE.parents[1] / "wrap/agents/plain.py", project)
    async with sp.open(project) as root:
        for name, start in old_runs.RUNS.items():
            scope = await root.fork(name=name, model=old_runs.MODEL)
            print(name, repr(await start(scope)), len(scope.log()))


assert sys.version_info[:2] == (3, 11)
PROJECT.mkdir()
asyncio.run(record(PROJECT))
store = PROJECT / ".shepherd" / "store.db"
with closing(sqlite3.connect(store, isolation_level=None)) as db:
    assert db.execute("PRAGMA user_version").fetchone() == (2,)
    # Where the recorded path does not exist, the module is found by its name.
    db.execute(
        "UPDATE executions SET info = CAST(replace(CAST(info AS TEXT), ?, '/mnt/old_runs.py') AS BLOB)",
        [old_runs.__file__],
    )
    db.execute("VACUUM")
(HERE / "runs.db.xz").write_bytes(lzma.compress(store.read_bytes()))
shutil.rmtree(PROJECT)
