"""Many scopes, many forks and large inputs. `--full` gives the sizes in the docs, and `-s` shows the figures."""

import asyncio
import gc
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import cli, out, until

import shepherd as sp
from shepherd.runtime.scope import ref_of

pytestmark = pytest.mark.timeout(1800)

SHARER = """
import asyncio, sys, shepherd as sp
async def main(name, rounds):
    async with sp.open(branch=name) as root:
        for n in range(rounds):
            fork = await root.fork()
            assert (await fork.sh(f"echo {n} >> {name}; echo same > shared")).exit_code == 0
            await root.merge(fork)
            await fork.discard()
asyncio.run(main(sys.argv[1], int(sys.argv[2])))
"""


@pytest.mark.usefixtures("backend")
def test_eight_processes_share_one_store(project, scale):
    rounds = scale(8, 200)
    for process in [
        subprocess.Popen([sys.executable, "-c", SHARER, f"p{n}", str(rounds)], cwd=project) for n in range(8)
    ]:
        assert process.wait() == 0
    with sp.Store(project) as store:
        assert [head.read(name).count(b"\n") for name, head in store.branches().items()] == [rounds] * 8
    cli(project, "fsck")


async def test_many_scopes_are_live_at_once(root, scale):
    forks = [await root.fork() for _ in range(scale(60, 500))]
    await asyncio.gather(*(out(fork, f"echo {n} > mine; sleep 300 &") for n, fork in enumerate(forks)))
    seen = await asyncio.gather(*(out(fork, "cat mine") for fork in forks))
    assert seen == [f"{n}\n" for n in range(len(forks))]
    assert all(len(fork.log()) == 5 and fork.head.shell.processes for fork in forks)


def family():
    found = [os.getpid()]
    for pid in found:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            try:
                found += map(int, children.read_text().split())
            except OSError:
                continue
    return found


def footprint():
    """Over this process and its helpers: processes, descriptors, mounts, and kilobytes of their own memory."""
    gc.collect()
    totals = [0, 0, 0, 0]
    for process in (Path(f"/proc/{pid}") for pid in family()):
        try:
            anonymous = int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
            counts = (
                1,
                len(os.listdir(process / "fd")),
                (process / "mounts").read_text().count("\n"),
                anonymous,
            )
        except (OSError, IndexError):
            continue
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    return totals


def helpers_are_busy():
    for pid in family()[1:]:
        with suppress(OSError):
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "RD":
                return True
    return False


async def test_forks_and_discards_leak_nothing(root, scale):
    async def churn(count):
        for n in range(count):
            fork = await root.fork()
            await out(fork, f"echo {n % 50} > f")
            if n == count - 1:
                # A spare sandbox mounts the files of a fork that pauses. On a busy machine any of them may have,
                # so the last one always does, which leaves the spares alike at both counts.
                await asyncio.sleep(0.1)
            await fork.discard()
        await asyncio.sleep(0.7)
        await until(lambda: not helpers_are_busy())

    ref_of(root).session.store.graph.database.rows("PRAGMA cache_size = -256")  # Its 16 MB would hide a leak.
    await churn(scale(50, 2000))  # The other bounded caches fill up first.
    before = footprint()
    await churn(count := scale(200, 10_000))
    await until(lambda: all(now <= was for now, was in zip(footprint()[:3], before, strict=False)))
    print(f"{count} forks: processes, descriptors, mounts, KB went from {before} to {footprint()}")
    assert footprint()[3] - before[3] < 3000


CAPTURE = """
import asyncio, sys, time, shepherd as sp
async def main():
    async with sp.open() as root:
        start = time.perf_counter()
        done = await root.sh(f"TIMEFORMAT=%R; time {{ {sys.argv[1]}; }}", timeout=None)
        assert done.exit_code == 0, done.stderr
        print(time.perf_counter() - start - float(done.stderr))
        print((await (await root.fork()).sh("find . -type f -exec cat {} + | wc -c")).stdout)
    print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10)
asyncio.run(main())
"""


@pytest.mark.parametrize("kind", ["one file", "many files"])
def test_large_captures_take_little_memory(tmp_path, kind, scale):
    unit = scale(100 << 20, 512 << 20) if kind == "one file" else scale(1000, 50_000)
    for count in scale([4 * unit], [unit, 2 * unit, 4 * unit]):
        command, size = f"head -c {count} /dev/urandom > big", count
        if kind == "many files":
            command, size = f"head -c {count * 100} /dev/urandom | split -b 100 -a 6", count * 100
        (project := tmp_path / str(count)).mkdir()
        seconds, found, megabytes = subprocess.check_output(
            [sys.executable, "-c", CAPTURE, command], cwd=project
        ).split()
        print(f"{kind}, {count:,}: captured in {float(seconds):.1f} s, with {int(megabytes)} MB")
        assert int(found) == size and int(megabytes) < 300
        subprocess.run(["rm", "-rf", project], check=True)
