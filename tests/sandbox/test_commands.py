"""Running commands: results, time limits and bad input."""

import asyncio
import uuid
from contextlib import suppress

import pytest
from helpers import out, processes_with, until

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")


async def test_the_result_has_status_and_both_streams(root):
    done = await root.sh("echo out; echo err >&2; exit 3")
    assert (done.exit_code, done.stdout, done.stderr, done.timed_out) == (3, "out\n", "err\n", False)
    assert (await root.sh("kill -9 $$")).exit_code == 137
    assert (await root.sh("if")).exit_code == 2


async def test_a_timeout_ends_children_that_hold_the_output(root):
    marker = uuid.uuid4().hex
    done = await root.sh(
        f"echo before > f; (setsid bash -c 'exec -a {marker} sleep 300' &); sleep 300", timeout=0.3
    )
    assert done.timed_out
    assert not processes_with(marker)
    assert await root.read("f") == b"before\n"


async def test_nothing_waits_for_input_or_a_pager(root):
    assert (
        await out(root, "cat; read -r x || echo none; echo paged | $PAGER; cat /dev/tty 2>&- || true")
        == "none\npaged\n"
    )


async def test_endless_output_keeps_its_start_and_end(root):
    done = await root.sh("echo start; yes", timeout=0.5)
    assert done.timed_out and done.stdout.startswith("start\ny\n")
    assert "bytes cut" in done.stdout and len(done.stdout) < 2 << 20


async def test_a_cancelled_command_is_killed_and_changes_nothing(root):
    marker = uuid.uuid4().hex
    running = asyncio.create_task(root.sh(f"echo x > f; exec -a {marker} sleep 300"))
    await until(lambda: processes_with(f"{marker}\0"))
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not processes_with(marker)
    assert await out(root, "ls") == "README\nsrc\n"


async def test_commands_in_one_scope_run_one_at_a_time(root):
    await asyncio.gather(
        *(root.sh("n=$(cat n 2>&- || echo 0); sleep 0.01; echo $((n + 1)) > n") for _ in range(8))
    )
    assert await root.read("n") == b"8\n"


async def test_leaving_the_block_ends_every_process(project):
    marker = uuid.uuid4().hex
    async with sp.open(project) as root:
        await out(root, f"(exec -a {marker} sleep 300) >/dev/null 2>&1 &")
        await until(lambda: processes_with(marker))
    assert not processes_with(marker)
    with pytest.raises(sp.ShepherdError, match="closed"):
        await root.sh("true")


async def test_a_command_that_signals_its_parent_hangs_nothing_and_leaves_nothing(root):
    marker = uuid.uuid4().hex
    assert await out(root, "kill -STOP $PPID; echo on") == "on\n"
    with suppress(sp.SandboxUnavailable):
        await root.sh(f"(exec -a {marker} sleep 300) & kill -9 $PPID")
    assert await out(root, "cat README") == "hello\n"
    await root.close()
    assert not processes_with(marker)


async def test_the_project_may_have_any_name(tmp_path):
    (project := tmp_path / "a b,c:d 'é' $x").mkdir()
    async with sp.open(project) as root:
        await out(root, "mkdir d; cd d; echo in > f")
        await root.write("d/g", "written\n")
        assert await out(await root.fork(), "cat f g") == "in\nwritten\n"


@pytest.mark.parametrize(("command", "timeout"), [(["ls"], 1), ("a\0b", 1), ("ls", 0), ("ls", "soon")])
async def test_a_bad_command_is_refused_and_not_recorded(root, command, timeout):
    head = root.head
    with pytest.raises(sp.InvalidValue):
        await root.sh(command, timeout=timeout)
    assert root.head == head
