"""Real tools, across several steps and a fork. Packages come from files that the tests make."""

import shutil
import zipfile

import pytest
from helpers import PYTHON, make_repository, out, write

import shepherd as sp


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


async def test_venv_and_pip(project):
    with zipfile.ZipFile(project / "greet-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greet/__init__.py", "def main(): print('hello from pip')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
            "RECORD": "greet/__init__.py,,\n",
        }.items():
            wheel.writestr(f"greet-1.0.dist-info/{name}", text)
    async with sp.open(project) as root:
        await out(root, f"{PYTHON} -m venv .venv")
        await out(root, "source .venv/bin/activate")
        await out(root, "pip install --no-index greet-*.whl")
        fork = await root.fork()
        assert await out(fork, "greet") == "hello from pip\n"
        await out(fork, "pip uninstall -y greet && ! greet")
        assert await out(root, "greet") == "hello from pip\n"


@needs("npm")
async def test_npm(project):
    write(project / "package.json", '{"name": "app", "version": "1.0.0"}')
    async with sp.open(project) as root:
        for version in (1, 2):
            await root.write("lib/package.json", f'{{"name": "lib", "version": "{version}.0.0"}}')
            await root.write("lib/index.js", f"module.exports = {version}")
            await out(root, "npm pack --offline ./lib")
        install = "npm install --offline --no-audit ./lib-{}.0.0.tgz"
        await out(root, install.format(1))
        await out(fork := await root.fork(), install.format(2))
        assert [await out(scope, "node -p 'require(\"lib\")'") for scope in (root, fork)] == ["1\n", "2\n"]


@pytest.mark.usefixtures("backend")
async def test_git_commit_and_rebase(project):
    make_repository(project)
    async with sp.open(project) as root:
        await out(root, "git switch -c topic && echo topic > README && git commit -am Topic")
        await out(root, "git switch main && echo main > README && git commit -am Main")
        assert (await root.sh("git rebase main topic")).exit_code == 1
        fork = await root.fork()
        await out(
            fork, "echo both > README && git add README && git rebase --continue && git gc -q && git fsck"
        )
        assert (await out(fork, "git log --format=%s")).split() == ["Topic", "Main", "Start"]
        await out(root, "git rebase --abort")


@needs("make")
@pytest.mark.usefixtures("backend")
async def test_incremental_make(root):
    await root.write("Makefile", "all: a.out b.out\n\t@:\n%.out: %.in\n\t@echo $@; cp $< $@\n")
    await out(root, "touch a.in b.in")
    assert await out(root, "make") == "a.out\nb.out\n"
    fork = await root.fork()
    assert await out(fork, "make; sleep 0.02; touch b.in") == ""
    assert await out(await fork.fork(), "make") == "b.out\n"


@pytest.mark.usefixtures("backend")
async def test_sqlite_in_wal_mode_with_a_live_writer(root):
    connect = "import sqlite3, time\ndb = sqlite3.connect('db', timeout=30)\n"
    setup = "db.executescript('PRAGMA journal_mode=WAL; CREATE TABLE t(n)')"
    pair = "db.execute('INSERT INTO t VALUES (1)'); db.execute('INSERT INTO t VALUES (-1)'); db.commit()"
    check = "print(*db.execute('PRAGMA integrity_check').fetchone(), "
    check += "*db.execute('SELECT total(n), count(*) FROM t').fetchone())"
    for name, text in {
        "setup": setup,
        "writer": f"while True: {pair}; time.sleep(0.001)",
        "check": check,
    }.items():
        await root.write(f"{name}.py", connect + text)
    await out(root, f"{PYTHON} setup.py; {PYTHON} writer.py &")
    for _ in range(3):
        count = int((await out(root, f"sleep 0.1; {PYTHON} check.py")).split()[2])
        fork = await root.fork()
        verdict, total, rows = (await out(fork, f"{PYTHON} check.py")).split()
        assert (verdict, total) == ("ok", "0.0") and int(rows) >= count
        await fork.discard()
    assert count > 0
