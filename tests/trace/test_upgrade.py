"""Upgrading a store whose directory had no history yet."""

import lzma
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from helpers import cli, json_value, on_disk, write

import shepherd as sp

FILES = {"README": "hello\n", ".gitignore": "build/\n", "notes": "mine\n", "work": "", "other": ""}


@pytest.fixture
def old(tmp_path):
    """In format 2: `mon` made work and build/out. The user made notes, and then `tue` made other.

    `tue` was merged into `mon`, which did not get notes by that, and `mon` was applied.
    `partial` is a fork of `tue` without README.
    """
    for name, text in {**FILES, ".shepherd/locks": ""}.items():
        write(tmp_path / "old" / name, text).chmod(0o644)
    packed = (Path(__file__).parent / "format2" / "applied.db.xz").read_bytes()
    (tmp_path / "old/.shepherd/store.db").write_bytes(lzma.decompress(packed))
    return tmp_path / "old"


def test_earlier_merges_and_applies_lose_nothing_afterwards(old):
    for command in (
        "apply mon",
        "merge mon --into tue",
        "merge partial --into mon",
        "apply tue",
        "apply mon",
    ):
        cli(old, *command.split())
        assert on_disk(old).keys() == FILES.keys()
    cli(old, "sync", "mon")
    assert cli(old, "exec", "mon", "--", "cat notes; ls build").stdout == "mine\nout\n"
    assert json_value(old, "apply", "mon", "--undo")["changes"] == {"other": "deleted", "work": "deleted"}
    cli(old, "fsck")


def test_an_earlier_apply_is_followed_back_when_its_branch_is_reverted(old):
    cli(old, "revert", "mon", "mon@0")
    cli(old, "apply", "mon")
    assert on_disk(old).keys() == {"README", ".gitignore", "notes"}


DIE_AT_STATEMENT = """
import itertools, os, sqlite3, sys
from shepherd.trace.store import Store

connect, statements = sqlite3.connect, itertools.count()

def traced(*args, **options):
    db = connect(*args, **options)
    db.set_trace_callback(lambda _: next(statements) == int(sys.argv[1]) and os.kill(os.getpid(), 9))
    return db

sqlite3.connect = traced
Store(".").close()
"""


def test_a_kill_before_any_statement_of_the_upgrade_loses_nothing(old):
    def dump():
        with closing(sqlite3.connect(old / ".shepherd" / "store.db")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())

    before = dump()
    for statement in count():
        status = subprocess.run([sys.executable, "-c", DIE_AT_STATEMENT, str(statement)], cwd=old).returncode
        if (now := dump())[0] != 2:
            break
        assert status == -9 and now == before
    assert statement > 15
    with sp.Store(old) as store:
        assert list(store.branches()) == ["mon", "tue", "partial"]
    cli(old, "fsck")
