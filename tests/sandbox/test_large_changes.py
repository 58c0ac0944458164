"""A step costs what it changed: beside much that was written earlier, and in large files."""

import asyncio
import logging
import os
import random
import signal
import subprocess
import uuid

import pytest
from helpers import PYTHON, cache_of, cli, make_repository, out, processes_with, seeds, store_of, until, write
from random_steps import LOOK, operation

import shepherd as sp
from shepherd.sandbox import capture, idle
from shepherd.sandbox.helper import watcher
from shepherd.sandbox.overlay import first_layer, layer_cache
from shepherd.sandbox.overlay.spares import SparePool
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.directory.scan import Scanner
from shepherd.trace.storage import cache
from shepherd.trace.storage.objects import Objects

needs_watcher = pytest.mark.skipif(not watcher.IS_AVAILABLE, reason="needs Linux 6.7")
CROWD = "sleep 600 & mkdir many; cd many; seq 600 | xargs touch; cd .."


def disk(path):
    return int(subprocess.run(["du", "-sB1", path], capture_output=True, text=True).stdout.split()[0])


@pytest.fixture
def looked_at(monkeypatch):
    """The names that captures have looked at."""
    names, visit, stamps_of = [], capture.Capture._visit, capture.stamps_of
    monkeypatch.setattr(capture.Capture, "_visit", lambda *args: names.append(args[3]) or visit(*args))
    monkeypatch.setattr(capture, "stamps_of", lambda fd, these: names.extend(these) or stamps_of(fd, these))
    return names


@needs_watcher
async def test_a_step_beside_a_process_does_not_look_at_earlier_files(root, looked_at):
    await out(root, f"{CROWD}; sleep 0.05")
    looked_at.clear()
    await out(root, "echo new > many/7")
    assert looked_at == [b"project", b"many", b"7"]
    assert await root.read("many/7") == b"new\n"


HIDDEN_WRITES = {
    "through a hard link that is gone": "ln many/1 link; echo changed > link; rm link",
    "in a directory that was renamed": "mv many few; echo changed > few/1; mv few many",
    "in a directory that was replaced": "mv many few; mkdir many; echo changed > many/1",
    "after the queue overflowed": "for n in {1..9000}; do : > many/2; : > many/3; done; echo changed > many/1",
    "through a mapping": "echo go > start; until test -e done; do sleep 0.01; done",
}
MAPPER = """
import mmap, os, time
with open("many/1", "r+b") as file:
    file.truncate(8)
    mapping = mmap.mmap(file.fileno(), 8)
mapping[:] = b"earlier\\n"
open("ready", "w").close()
while not os.path.exists("start"):
    time.sleep(0.01)
mapping[:] = b"changed\\n"
open("done", "w").close()
time.sleep(600)
"""


@needs_watcher
@pytest.mark.parametrize("how", HIDDEN_WRITES)
async def test_a_write_that_inotify_misses_is_recorded(root, how):
    await out(root, CROWD)
    if "mapping" in how:
        await root.write("mapper.py", MAPPER)
        await out(root, f"{PYTHON} mapper.py & until test -e ready; do sleep 0.01; done; sleep 0.05")
    await out(root, "sleep 0.05; touch other")
    await out(root, HIDDEN_WRITES[how])
    assert await root.read("many/1") == b"changed\n"


@needs_watcher
@pytest.mark.parametrize("seed", seeds(1, 6))
async def test_watched_changes_restore_what_was_seen(project, seed):
    rng, seen = random.Random(seed), []
    async with sp.open(project) as root:
        await out(root, "sleep 600 & mkdir ~/many; (cd ~/many; seq 600 | xargs touch)")
        for _ in range(30):
            steps = "; ".join(operation(rng, "overlay") for _ in range(rng.randint(1, 4)))
            state = await out(root, f"{{ {steps}; }} >/dev/null 2>&1\n{LOOK}")
            seen.append((root.head, state))
        for commit, state in seen:
            await root.revert(commit)
            assert await out(root, LOOK) == state
    assert len({state for _, state in seen}) > 10


async def test_a_large_file_is_copied_once_and_only_its_new_pieces_are_stored(project, monkeypatch):
    (project / "large").write_bytes(os.urandom(12 << 20))
    async with sp.open(project, backend="overlay") as root:
        await out(root, "printf first | dd of=large conv=notrunc 2>&1")
        before, stored, put = disk(cache_of(project)), [], Objects.put
        monkeypatch.setattr(Objects, "put", lambda self, data: stored.append(len(data)) or put(self, data))
        steps = []
        for number in range(3):
            await out(root, f"printf step{number} | dd of=large conv=notrunc 2>&1")
            steps.append(root.head)
        assert sum(size >= 1 << 20 for size in stored) == 3
        assert disk(cache_of(project)) - before < 1 << 20
        assert await out(await root.fork(), "head -c 5 large") == "step2"
        assert disk(cache_of(project)) - before < 1 << 20, "the fork has the parent's copy"
        assert await out(await root.fork(steps[0]), "head -c 5 large") == "step0"
        assert await out(root, "head -c 5 large") == "step2"


@pytest.mark.parametrize(
    "more", ["true", "mkdir $n; (cd $n; seq 80 | xargs touch)"], ids=["alone", "among many"]
)
async def test_the_cache_limit_holds_while_a_scope_is_live(project, monkeypatch, scale, more):
    megabytes, steps = scale((2, 20), (20, 30))
    monkeypatch.setenv("SHEPHERD_CACHE_LIMIT", f"{5 * megabytes}M")
    (project / "log").write_bytes(os.urandom(megabytes * 10**6))
    async with sp.open(project, backend="overlay") as root:
        most = 0
        for number in range(steps):
            await out(root, f"n={number}; echo $n >> log; {more}")
            most = max(most, disk(cache_of(project)))
        assert most <= 8 * megabytes * 10**6
        assert disk(store_of(project)) <= 260e6


async def test_small_layers_do_not_outlast_the_session(project):
    async with sp.open(project, backend="overlay") as root:
        for number in range(40):
            await out(fork := await root.fork(name=f"b{number}"), f"echo {number} > number")
            await out(await fork.fork(), "true")
    assert len(list(cache_of(project).glob("*/layers/*/project/number"))) == 16
    async with sp.open(project, branch="b0") as first:
        assert await out(first, "cat number") == "0\n"


async def test_idle_scopes_give_up_their_sandboxes(project, backend, monkeypatch):
    monkeypatch.setattr(idle, "_MOST", 2)
    async with sp.open(project) as root:
        await out(root, "sleep 600 & echo $! > pid")
        forks = [await root.fork("main@0") for _ in range(12)]
        await out(forks[0], "true")
        descriptors = len(os.listdir("/proc/self/fd"))
        for number, fork in enumerate(forks):
            await out(fork, f"echo {number} > number; export N={number}")
        assert len(os.listdir("/proc/self/fd")) - descriptors < 10
        for number, fork in enumerate(forks):
            assert await out(fork, "cat number; echo $N") == f"{number}\n" * 2
        await out(root, "kill -0 $(cat pid)")
    assert "process.restart" not in [commit.event.kind for commit in root.log()]


async def test_a_shell_that_was_started_ahead_is_no_background_process(project):
    async with sp.open(project, backend="overlay") as root:
        for step in ("true", "true", "cd src", "export A=1", "sleep 600 &", "true"):
            await out(root, step)
        assert [each.argv for each in root.head.shell.processes] == [("sleep", "600")]

        # The killer waits for the process `before`, which is ended from here, so it strikes between two commands.
        before, after = uuid.uuid4().hex, uuid.uuid4().hex
        await root.write("killer", f"(exec -a {before} sleep 600); kill -9 -1; exec -a {after} sleep 600")
        await out(root, "bash ../killer &")
        await until(lambda: processes_with(before))
        await asyncio.sleep(0.05)  # For the next shell to be started.
        os.kill(*processes_with(before), signal.SIGKILL)
        await until(lambda: processes_with(after))
        assert await out(root, "echo $A ${PWD##*/}") == "1 src\n"


@pytest.mark.parametrize("synced", [True, False])
async def test_layers_outlive_a_reboot_once_they_are_on_the_disk(project, monkeypatch, caplog, synced):
    monkeypatch.setattr(layer_cache, "_COSTLY_WEIGHT", 2 if synced else 100)
    await asyncio.sleep(0.05)  # The stat cache trusts no file that has only just been written.
    async with sp.open(project, backend="overlay", branch="b"):
        pass
    await until(lambda: list(cache_of(project).glob("*/synced-*")) or not synced)
    monkeypatch.setattr(layer_cache, "_COSTLY_WEIGHT", 100)
    async with sp.open(project, branch="b") as root:
        await out(root, "echo later > later")
        await out(await root.fork(), "true")
    unsynced = list(cache_of(project).glob("*/layers/*/project/later"))
    for file in unsynced if synced else [*unsynced, *cache_of(project).glob("*/layers/*/project/README")]:
        file.write_text("mangled by a power cut")

    monkeypatch.setattr(cache, "boot_id", lambda: "another")
    read, file = [], Scanner._file
    monkeypatch.setattr(Scanner, "_file", lambda *args: read.append(args[2]) or file(*args))
    caplog.set_level(logging.DEBUG, "shepherd.sandbox.overlay.layers")
    async with sp.open(project) as fresh:
        assert await out(fresh, "cat README") == "hello\n"
        assert (bool(read), "Wrote the layer" in caplog.text) == (not synced, not synced)
        assert await out(await fresh.fork("b"), "cat later") == "later\n"
    assert unsynced and len(list(cache_of(project).iterdir())) == 1


@pytest.mark.parametrize("folder", [".", "src"])
async def test_the_layer_that_is_written_during_an_import_is_exact(project, monkeypatch, caplog, folder):
    monkeypatch.setattr(first_layer, "_FIRST_BATCH_BYTES", 1)
    make_repository(project)
    top = project / folder
    script = """mkdir -p empty locked/in data; echo x > locked/in/file; : > nothing; ln -s nothing link; mkfifo fifo
        echo a > data/rows; echo b > left-out; printf 'data/\\nleft-out\\n' > .shepherdignore; git init -q locked/in
        head -c 1048576 /dev/urandom > whole; echo a > sparse; truncate -s 50M sparse; chmod 555 locked/in locked"""
    subprocess.run(["bash", "-ec", script], cwd=top, check=True)
    os.setxattr(top / "nothing", "user.note", b"kept")
    look = "find . -path ./data -prune -o ! -name left-out -printf '%p %y %m %T@ %l\\n' | sort; cksum whole sparse"
    caplog.set_level(logging.DEBUG, "shepherd.sandbox.overlay.layers")
    async with sp.open(top, backend="overlay", branch="b") as root:
        mirrored = await out(root, look)
    assert "Wrote the layer" not in caplog.text and disk(cache_of(top)) < 5 << 20
    cli(top, "fsck")
    remove_tree(str(cache_of(top)))
    async with sp.open(top, branch="b") as root:
        assert await out(root, look) == mirrored
    assert "Wrote the layer" in caplog.text
    if folder != ".":
        remove_tree(str(store_of(top)))


async def test_the_large_files_of_idle_scopes_count_against_the_cache_limit(project, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CACHE_LIMIT", "10M")
    (project / "log").write_bytes(os.urandom(2 << 20))
    async with sp.open(project, backend="overlay") as root:
        forks = [await root.fork() for _ in range(12)]
        for number, fork in enumerate(forks):
            await out(fork, f"echo {number} >> log")
        await until(lambda: disk(cache_of(project)) < 13 << 20)
        assert await out(forks[0], "tail -c 2 log") == "0\n"


async def test_a_large_directory_is_renamed_whole_and_not_stored_again(project, monkeypatch):
    for number in range(600):
        write(project / f"modules/d{number % 3}/f{number}", f"content {number}\n")
    look = "cd {}; find . -type f -printf '%p %m %T@\\n' | sort; cat */* | cksum; cd .."
    async with sp.open(project, backend="overlay") as root:
        before, stored, put = await out(root, look.format("modules")), [], Objects.put
        monkeypatch.setattr(Objects, "put", lambda self, data: stored.append(data) or put(self, data))
        await out(root, "mv modules old; test ! -e modules")
        assert stored and not [data for data in stored if data.startswith(b"content")]
        assert await out(await root.fork(), look.format("old")) == before
        assert await root.read("old/d1/f1") == b"content 1\n"


@pytest.mark.parametrize("in_image", [False, True])
async def test_a_sandbox_that_was_mounted_for_the_head_serves_any_fork(
    project, rootfs, owners, monkeypatch, in_image
):
    guesses, speculate = [], SparePool.speculate
    monkeypatch.setattr(SparePool, "speculate", lambda *args: guesses.append(args) or speculate(*args))
    async with sp.open(project, image=rootfs if in_image else None) as root:
        steps = []
        for number in range(4):
            await (await root.fork()).sh("true")
            await out(root, f"echo {number} > step; export STEP={number}")
            await until(lambda: len(guesses) > number)  # noqa: B023
            steps.append(root.head)
            forks = [await root.fork(each) for each in steps]
            seen = [await out(fork, "echo $STEP $(cat step); echo x > step") for fork in reversed(forks)]
            assert seen == [f"{each} {each}\n" for each in range(number, -1, -1)]


async def test_a_fork_straight_after_a_large_step_gets_its_upper_directory(root, caplog):
    await out(root, "mkdir many; cd many; seq 300 | xargs touch")
    caplog.set_level(logging.DEBUG, "shepherd")
    assert await out(await root.fork(), "ls | wc -l") == "300\n"
    assert "Wrote the layer" not in caplog.text
