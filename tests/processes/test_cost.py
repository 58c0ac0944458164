"""What is saved, what is shared, and what the cache keeps."""

import os
import random
import stat
import struct
import time

import pytest
from helpers import PYTHON, cache_of, out, seeds
from live import ask, start

import shepherd as sp
from shepherd.sandbox.checkpoint import archive, ranges
from shepherd.sandbox.overlay import checkpoint_cache

MB = 1 << 20


def saved_bytes(project):
    found = (path.lstat() for path in cache_of(project).glob("*/processes/" + "?" * 16))
    return sum(each.st_size for each in found if stat.S_ISREG(each.st_mode))


@pytest.mark.parametrize(
    "idle",
    [
        "sleep 999",
        f"{PYTHON} -c 'import select; select.epoll().poll()'",
        f"{PYTHON} -c 'import threading, time; threading.Timer(999, print).start(); time.sleep(999)'",
    ],
)
async def test_nothing_is_saved_for_a_process_that_has_not_run(root, project, idle):
    asleep = "! grep -L 'State:.S' /proc/$!/task/*/status | grep -q ."
    await out(root, f"{idle} & for n in 1 2 3 4 5; do sleep 0.1; until {asleep}; do :; done; done")
    await out(root, "true")
    first = saved_bytes(project)
    for number in range(5):
        await out(root, f"echo {number} > file")
    assert saved_bytes(project) == first
    assert await out(await root.fork(), "cat file") == "4\n"


async def test_a_write_by_another_process_is_saved(root):
    await start(root)
    pid, address = await ask(root, "cell = ctypes.c_int(1); os.getpid(), ctypes.addressof(cell)")
    await out(root, "sleep 0.1")
    poke = f"""import ctypes, struct; new = ctypes.c_int(2)
here, there = struct.pack("PQ", ctypes.addressof(new), 4), struct.pack("PQ", {address}, 4)
assert ctypes.CDLL(None).process_vm_writev({pid}, here, 1, there, 1, 0) == 4"""
    await ask(root, "libc.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)")
    await out(root, f"{PYTHON} -c '{poke}'")
    assert await ask(await root.fork(), "cell.value") == 2


async def test_only_changed_pages_are_saved_in_the_original_and_in_a_fork(root, project):
    await start(root)
    await ask(
        root, "def noise(size): return os.urandom(size).replace(bytes(1), b'x')"
    )  # It does not compress.
    await ask(root, "big = bytearray(noise(40 << 20))")
    for scope in (root, await root.fork()):
        await out(scope, "true"), await out(scope, "true")
        before = saved_bytes(project)
        for number in range(5):
            await ask(scope, f"big[{number} << 20 : {number + 1} << 20] = noise((1 << 20) - 1) + bytes(1)")
        assert await ask(await scope.fork(), "big.count(0)") == 5
        assert 5 * MB < saved_bytes(project) - before < 25 * MB


async def test_siblings_share_their_pages(root):
    await start(root)
    await ask(root, "big = bytearray(b'x') * (40 << 20)")
    own = "big.count(1), int(open('/proc/self/smaps_rollup').read().split('Private_Dirty:')[1].split()[0])"
    for fork in [await root.fork() for _ in range(3)]:
        assert await ask(fork, own) < (0, 10_000)
        await ask(fork, "big[0] = 1")


STEPS = [
    "m[(at := r.randrange(len(m) - 9999)) : at + 9999] = r.randbytes(9999)",
    "m[r.randrange(len(m))] = r.randrange(256)",
    "m.madvise(mmap.MADV_DONTNEED, r.randrange(len(m) >> 12) << 12, r.choice([1, 9, 600]) << 12)",
    "m.resize(r.randrange(3, 900) << 12) if m is not maps[0] else None",
    "maps[r.randrange(1, 3)] = new()",
    "m[:] = r.randbytes(len(m))",
    "m[r.randrange(len(m))]",
    "os.waitpid(child, 0) if (child := os.fork()) else os._exit(0)",
    "shared[(at := r.randrange(len(shared) - 99)) : at + 99] = r.randbytes(99)",
]


@pytest.mark.parametrize("seed", seeds(4, 200))
async def test_every_commit_has_the_memory_that_its_process_had(root, seed):
    draw = random.Random(seed)
    await start(root)
    setup = """
        import random, zlib; r = random.Random(%d); open("f", "wb").write(r.randbytes(1 << 20))
        new = lambda: mmap.mmap(-1, r.randrange(3, 1500) << 12, mmap.MAP_PRIVATE)
        maps, shared = [mmap.mmap(os.open("f", 0), 0, mmap.MAP_PRIVATE), new(), new()], mmap.mmap(-1, 1 << 20)
        digest = lambda: [zlib.crc32(each) for each in (*maps, shared)]
    """
    await ask(root, setup % seed)
    scope, seen = root, []
    for _ in range(20):
        steps = "".join(f"m = r.choice(maps); {step}\n" for step in draw.choices(STEPS, k=3))
        seen.append((await ask(scope, f"{steps}digest()"), scope.head))
        if draw.random() < 0.25:
            scope = await root.fork(draw.choice(seen)[1])
    for digest, commit in draw.sample(seen, 8):
        fork = await root.fork(commit)
        assert await ask(fork, "digest()") == digest
        await fork.discard()


async def test_the_cache_stays_within_its_limit_and_keeps_the_heads(project, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CACHE_LIMIT", "200M")
    async with sp.open(project, branch="b") as root:
        await start(root)
        await ask(root, "n = -1")
        await (await root.fork(name="old")).close()
        for number in range(60):
            await ask(root, f"n, big = {number}, os.urandom(5 << 20)")
            assert saved_bytes(project) < 140 * MB
    assert saved_bytes(project) <= 100 * MB
    for branch, expected in (("old", -1), ("b", 59)):
        async with sp.open(project, branch=branch) as scope:
            assert await ask(scope, "n") == expected


def test_old_history_is_thinned_to_its_whole_images_before_it_goes(tmp_path):
    directory, names, parent = tmp_path / archive.DIRECTORY, [], ""
    for step in range(12):
        writer = archive.Writer(str(directory))
        writer.add(
            "1", [[0, 100_000]], lambda space, _: struct.pack_into("100000s", space, 0, os.urandom(100_000))
        )
        writer.finish({}, parent if step % 3 else "")
        os.utime(writer.fd, (0, time.time() - 3600 * (12 - step)))
        os.close(writer.fd)
        names.append(parent := writer.name)
    for files, expected in ((7, [0, 1, 3, 6, 9, 10, 11]), (3, [0, 1, 9]), (0, [])):
        checkpoint_cache.evict(str(tmp_path), files * 101_000, precious=[names[1]])
        assert [step for step, name in enumerate(names) if (directory / name).exists()] == expected


async def test_a_process_that_is_too_large_for_the_cache_says_so(project, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CACHE_LIMIT", "60M")
    async with sp.open(project) as root:
        await start(root)
        await ask(root, "big = os.urandom(40 << 20)")
        with pytest.warns(UserWarning, match="raise SHEPHERD_CACHE_LIMIT"):
            await out(await root.fork(), "true")


async def test_the_monotonic_clock_stands_still_until_the_restore(root):
    await start(root)
    monotonic, wall = await ask(root, "time.monotonic(), time.time()")
    fork = await root.fork()
    await out(root, "sleep 1.5")
    later, later_wall = await ask(fork, "time.monotonic(), time.time()")
    assert 0 < later - monotonic < later_wall - wall - 1.4


def test_ranges_subtract_as_sets_do():
    draw = random.Random(0)
    for _ in range(300):
        one, other = ({draw.randrange(30) for _ in range(20)} for _ in range(2))
        left, right, rest = (ranges.union([n, n + 1] for n in each) for each in (one, other, one - other))
        assert ranges.subtract(left, right) == rest
