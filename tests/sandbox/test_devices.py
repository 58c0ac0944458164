"""Devices that the user passes in, and what the portable backend cannot give."""

import os
import stat
import subprocess
import sys

import pytest
from helpers import PYTHON, cli, out

import shepherd as sp
from shepherd.sandbox.portable.backend import landlock_version

DEVICE = next(
    (path for path in ("/dev/kmsg", "/dev/fuse", "/dev/net/tun", "/dev/kvm") if os.access(path, os.R_OK)),
    None,
)


@pytest.mark.skipif(not DEVICE, reason="needs a device that this user may open")
async def test_only_a_device_that_is_passed_in_is_there(project, rootfs, owners):
    look = f"stat -c %t:%T {DEVICE} && test -d /sys/class && ! touch /dev/made"
    number = os.stat(DEVICE).st_rdev
    for image in (None, rootfs):
        async with sp.open(project, image=image, devices=[f"{DEVICE[:-1]}*"]) as root:
            assert await out(root, look) == f"{os.major(number):x}:{os.minor(number):x}\n"
        async with sp.open(project, image=image) as root:
            assert (await root.sh(f"test -e {DEVICE}")).exit_code == 1
    assert stat.S_ISCHR(
        int(cli(project, "exec", "main", "--pass-device", DEVICE, "--", f"stat -c %f {DEVICE}").stdout, 16)
    )


@pytest.mark.skipif(os.geteuid() != 0 or not os.path.exists("/dev/fuse"), reason="needs root and /dev/fuse")
async def test_a_process_that_has_a_device_open_starts_again(project, backend):
    async with sp.open(project, devices=["/dev/fuse"]) as root:
        await out(root, "exec 5<> /dev/fuse; sleep 99 &")
        with pytest.warns(
            UserWarning, match="the device /dev/fuse open" if backend == "overlay" else "portable"
        ):
            await out(await root.fork(), "true")


@pytest.mark.parametrize(
    "devices", [["/dev/absent"], ["/etc/passwd"], ["/dev/../etc"], ["/dev/pts"], "/dev/null"]
)
async def test_what_is_no_device_is_refused(project, devices):
    with pytest.raises(sp.InvalidValue, match=r"There is no device|takes a list"):
        await sp.open(project, devices=devices).__aenter__()


@pytest.mark.skipif(not landlock_version(), reason="needs Landlock")
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{PYTHON} -c 'import multiprocessing; multiprocessing.Lock()'", "/dev/shm is closed"),
        (f"{PYTHON} -c 'import pty; pty.openpty()'", "no terminal can be opened"),
        (".venv/bin/tool", ".venv/bin/python -m NAME"),
    ],
)
async def test_the_portable_backend_says_why_a_program_fails_there_alone(project, command, cause):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (project / ".venv/bin/tool").write_text(f"#!{project}/.venv/bin/python\n")
    (project / ".venv/bin/tool").chmod(0o755)
    async with sp.open(project, backend="portable") as root:
        assert cause in (await root.sh(command)).stderr
    async with sp.open(project, backend="overlay") as root:
        await out(root, command)
