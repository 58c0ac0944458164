"""A process that cannot come back exactly starts again, and the event and a warning say which one and why."""

import os
import shutil

import pytest
from helpers import cache_of, cli, json_value, out
from live import ask, image_content, revival, sending, start

import shepherd as sp
from shepherd.sandbox.checkpoint import archive
from shepherd.sandbox.portable.backend import landlock_version

HAS_STATE = "'state' in globals()"
ALLOW_ALL = "bpf = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7FFF0000))"
UNKEPT = {
    "a seccomp filter": f"{ALLOW_ALL}; assert not libc.prctl(22, 2, struct.pack('HP', 1, ctypes.addressof(bpf)))",
    "Landlock rules": "assert not libc.syscall(446, libc.syscall(444, struct.pack('Q', 1 << 7), 8, 0), 0)",
    "a namespace": "assert not libc.unshare(0x10000000)",
    "neither Unix, TCP nor UDP": "netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
    "io_uring": "assert libc.syscall(425, 256, ctypes.create_string_buffer(120)) > 0",
    "on its way": "pair = socket.socketpair(); socket.send_fds(pair[0], [b'x'], [0])",
    "notifications": "libc.inotify_add_watch(libc.inotify_init(), b'.', 0x100); open('new', 'w').close()",
    "a debugger": """
        libc.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
        if (tracer := os.fork()) == 0:
            _connection.close(); libc.ptrace(0x4206, os.getppid(), 0, 0)
            while True: libc.ptrace(7, os.getppid(), 0, os.waitpid(-1, 0x40000000)[1] >> 8 & 0)
        while "TracerPid:\\t0" in open("/proc/self/status").read(): pass
    """,
}


def images_of(project):
    return sorted(cache_of(project).glob("*/processes/" + "?" * 16), key=lambda path: path.lstat().st_size)


async def check_restarted(fork, why, port=7001):
    with pytest.warns(UserWarning, match=f"live.py {port} started again without its memory: .*{why}"):
        assert await ask(fork, HAS_STATE, port) is False
    event = revival(fork)
    assert not any(str(port) in each for each in event.restored) and why in event.notes[0]


@pytest.mark.parametrize(("why", "setup"), UNKEPT.items(), ids=UNKEPT)
async def test_one_that_cannot_be_kept_starts_again_and_the_others_carry_on(root, why, setup):
    for port in (7001, 7002):
        await start(root, port)
        await ask(root, "state = 1", port)
    await ask(root, setup)
    fork = await root.fork()
    await check_restarted(fork, why)
    assert await ask(fork, HAS_STATE, 7002) and await ask(root, HAS_STATE)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a page": (lambda files: flip(files[-1], files[-1].stat().st_size // 2), "damaged"),
    "the description": (
        lambda files: [flip(each, -100) for each in files if not each.is_symlink()],
        "damaged",
    ),
    "the trailer": (lambda files: [flip(each, -10) for each in files if not each.is_symlink()], "damaged"),
    "cut short": (lambda files: os.truncate(files[-1], 5000), "damaged"),
    "a parent is gone": (lambda files: files[-1].unlink(), "no longer in the cache"),
}


@pytest.mark.parametrize(("damage", "why"), DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_image_is_never_restored(project, damage, why):
    async with sp.open(project, branch="b") as root:
        await start(root)
        await ask(root, "state = 1")
    damage(images_of(project))
    async with sp.open(project, branch="b") as root:
        await check_restarted(root, why)
        await ask(root, "state = 2")
        assert await ask(await root.fork(), "state") == 2


async def test_an_image_of_another_kernel_or_processor_is_never_restored(project):
    async with sp.open(project, branch="b") as root:
        await start(root)
        name = root.head.memory.checkpoint
    directory = str(images_of(project)[0].parent)
    file, writer = archive.File(directory, name), archive.Writer(directory)
    writer.finish({**file.description(), "host": "6.7.0 another"}, "")
    os.rename(f"{directory}/{writer.name}", f"{directory}/{name}")
    os.close(file.fd), os.close(writer.fd)
    async with sp.open(project, branch="b") as root:
        await check_restarted(root, "another kernel")


async def test_a_program_that_has_been_upgraded_starts_again(project, tmp_path, monkeypatch):
    (tools := tmp_path / "tools").mkdir()
    shutil.copy("/bin/sleep", tools / "nap")
    monkeypatch.setenv("SHEPHERD_EXPOSE", str(tools))
    async with sp.open(project, branch="b") as root:
        await out(root, f"{tools}/nap 99 &")
    with open(tools / "nap", "ab") as program:
        program.write(b"newer")
    assert f"{tools}/nap has changed" in cli(project, "exec", "b", "--", "true").stderr


async def test_gc_empties_the_cache_and_a_live_sandbox_goes_on_saving(root, project):
    await start(root)
    await ask(root, "state = 1")
    before = await root.fork()
    await out(root, "true")
    cli(project, "gc", "--cache")
    assert images_of(project) == []
    await check_restarted(before, "no longer in the cache")
    await out(root, "true")
    assert await ask(await root.fork(), "state") == 1


async def test_a_process_that_can_only_be_restored_is_named_when_it_is_lost(root, project):
    await out(root, "( (while :; do sleep 99; done) & )")
    await out(kept := await root.fork(), "true")
    assert revival(kept).restored == ("(a subshell)",)
    await root.close(), await kept.close()
    cli(project, "gc", "--cache")
    assert "(a subshell) is gone" in cli(project, "exec", kept.name, "--", "true").stderr


async def test_a_pipeline_starts_again_as_a_whole(root):
    await out(root, "cp /bin/sleep nap; ./nap 99 | cat &")
    await out(root, "cp nap new; mv new nap")
    with pytest.warns(UserWarning, match="deleted or replaced"):
        assert await out(await root.fork(), "grep -lx 'cat\\|nap' /proc/*/comm | wc -l") == "2\n"


async def test_a_merge_keeps_a_process_unless_its_files_change(root):
    await start(root)
    await ask(root, "state = open('README')")
    other = await root.fork()
    await other.write("new", "new")
    await root.merge(other)
    assert await ask(root, "state.read(), open('new').read()") == ("hello\n", "new")
    await other.write("README", "changed")
    await root.merge(other)
    await check_restarted(root, "README has changed")


async def test_a_merge_keeps_a_watcher_unless_it_would_miss_a_change(root):
    await start(root)
    await ask(root, "state = libc.inotify_add_watch(libc.inotify_init(), b'src', 0x100)")
    other = await root.fork()
    await other.write("elsewhere/new", "new")
    await root.merge(other)
    assert await ask(root, HAS_STATE)
    await other.write("src/inner/new", "new")
    await root.merge(other)
    await check_restarted(root, "would not hear")


async def test_a_connection_that_cannot_be_kept_is_reset_and_reported(root):
    await start(root)
    await start(root, 7002)
    await ask(root, "server = socket.create_server(('', 7100))", 7002)
    await ask(root, "client = socket.create_connection(('127.0.0.1', 7100))")
    await ask(root, f"served = server.accept(); {UNKEPT['a seccomp filter']}", 7002)
    with pytest.warns(UserWarning, match="7001 is back, but its connection to 127.0.0.1 port 7100 is reset"):
        assert "ConnectionResetError" in await out(await root.fork(), sending("client.recv(1)"))


async def test_on_the_hosts_network_a_port_is_free_only_once_its_process_has_gone(project, unused_tcp_port):
    async with sp.open(project, network="host") as root:
        await start(root, unused_tcp_port)
        await ask(root, "state = 1", unused_tcp_port)
        with pytest.warns(UserWarning, match=f"port {unused_tcp_port} cannot be bound"):
            await out(await root.fork(), "true")
        await root.revert(root.head)
        assert await ask(root, "state", unused_tcp_port) == 1


async def test_restart_is_a_choice_and_commit_ids_do_not_depend_on_memory(project):
    heads = []
    for processes in ("restart", "keep", "keep"):
        async with sp.open(project, processes=processes) as root:
            await start(root)
            await ask(root, "state = os.urandom(99)")
            heads.append(root.head.id)
            fork = await root.fork()
            assert await ask(fork, HAS_STATE) == bool(revival(fork).restored) == (processes == "keep")
            assert bool(images_of(project)) == (processes == "keep")
    assert len(set(heads)) == 1
    assert (
        "False" in cli(project, "exec", root.name, "--processes", "restart", "--", sending(HAS_STATE)).stdout
    )
    with pytest.raises(sp.InvalidValue, match='"keep" or "restart"'):
        await sp.open(project, processes="kept").__aenter__()


async def test_images_are_private_and_stay_out_of_bundles(project, tmp_path):
    async with sp.open(project, branch="b") as root:
        await start(root)
        await ask(root, "state = b'hunter' + b'2'")
    assert any(b"hunter2" in image_content(each) for each in images_of(project))
    assert {path.stat().st_mode & 0o077 for each in images_of(project) for path in (each, each.parent)} == {0}
    cli(project, "export", "b", "-o", tmp_path / "bundle")
    assert (tmp_path / "bundle").stat().st_size < 50_000
    (other := tmp_path / "other").mkdir()
    cli(other, "import", tmp_path / "bundle", "--name", "c")
    done = cli(other, "exec", "c", "--", sending(HAS_STATE))
    assert "False" in done.stdout and "started again without its memory" in done.stderr


async def test_a_fork_without_some_files_gets_no_memory_that_could_hold_them(root):
    await start(root)
    await ask(root, "state = open('README').read()")
    await check_restarted(await root.fork(without=["README"]), "no image")


def test_doctor_says_whether_processes_can_be_kept(project):
    (found,) = [each for each in json_value(project, "doctor") if each["check"] == "processes"]
    assert found["status"] == "ok" and "memory" in found["detail"]


@pytest.mark.skipif(not landlock_version(), reason="needs Landlock")
async def test_the_portable_backend_says_that_it_restarts(project):
    async with sp.open(project, backend="portable") as root:
        await out(root, "sleep 99 &")
        with pytest.warns(
            UserWarning, match="sleep 99 started again without its memory: the portable backend"
        ):
            await out(await root.fork(), "true")
