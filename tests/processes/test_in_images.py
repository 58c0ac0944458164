"""Processes in images, where there are several users, and what a restored process may do."""

import os
import shutil

import pytest
from helpers import out, write
from live import ask, revival, start
from roots import add_programs, make_root

import shepherd as sp

RESTRICTIONS = "grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp)' /proc/$(cat /tmp/pid)/status"
COUNTER = "echo $BASHPID > /tmp/pid; while read < /tmp/keys; do echo $((++n)) $(id -u) > /tmp/said; done"
COUNT = "echo > /tmp/keys; cat /tmp/said"


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    root = make_root(tmp_path_factory.mktemp("system"))
    add_programs(root, ["mkfifo", "grep", "setpriv", "chroot", "perl"])
    return root


@pytest.mark.parametrize(
    "starter",
    [
        "",
        "setpriv --reuid=ann --regid=staff --init-groups",
        "setpriv --no-new-privs --bounding-set=-chown,-setuid",
    ],
)
async def test_a_process_keeps_its_user_and_restrictions(project, system, owners, starter):
    async with sp.open(project, image=system) as root:
        await out(root, f"mkfifo -m 666 /tmp/keys /tmp/said; {starter} bash -c '{COUNTER}' &")
        user = 1200 if "ann" in starter and owners else 0
        assert await out(root, COUNT) == f"1 {user}\n"
        scope, before = root, await out(root, RESTRICTIONS)
        for number in (2, 3):
            scope = await scope.fork()
            assert await out(scope, COUNT) == f"{number} {user}\n"
            assert await out(scope, RESTRICTIONS) == before and revival(scope).restored


async def test_a_daemon_that_has_changed_its_root_and_user_comes_back_in_them(project, system, owners):
    daemon = """open(KEYS, "+</tmp/keys"); open(SAID, "+>/tmp/said"); chroot("/jail"); chdir("/"); $< = $> = 1200;
        while (<KEYS>) { syswrite(SAID, ++$n . " " . (-e "/inside") . (-e "/tmp") . "\\n") }"""
    count = "echo > /tmp/keys; read line < /tmp/said; echo $line"
    async with sp.open(project, image=system) as root:
        await out(root, f"mkfifo /tmp/keys /tmp/said; mkdir /jail; touch /jail/inside; perl -e '{daemon}' &")
        scope = root
        for number in (1, 2, 3):
            assert await out(scope, count) == f"{number} 1\n"
            scope = await scope.fork()


async def test_leaving_the_images_root_by_chroot_reaches_nothing(project, system, owners):
    escape = """mkdir("/jail"); chroot("/jail") or die; chdir(".."), chdir("..") for 1..20; chroot(".") or die;
        sub walk { opendir(my $dir, $_[0]); for (grep { !/^\\./ } readdir($dir)) {
            print "$_[0]/$_\\n"; walk("$_[0]/$_") if "$_[0]/$_" !~ m"^./(proc|sys|dev)" } }
        walk("."); print "written\\n" if mkdir("/made")"""
    async with sp.open(project, image=system) as root:
        seen = set((await out(root, f"perl -e '{escape}'")).split())
    assert seen == {"./dev", "./proc", "./sys", "./run", "./run/shepherd", "./run/shepherd/stage"}


async def test_a_restored_process_has_nothing_of_the_helpers(root):
    await start(root)
    look = """
        names = ("Cap", "NoNew", "Seccomp", "Uid", "Gid")
        status = [line for line in open("/proc/self/status") if line.startswith(names)]
        ranges = [line.split()[0].split("-") for line in open("/proc/self/maps")]
        largest = max(int(b, 16) - int(a, 16) for a, b in ranges)
        status, sorted(os.listdir("/proc/self/fd")), largest < 32 << 20, os.listdir("/proc/self/cwd/..")
    """
    fork = await root.fork()
    assert await ask(fork, look) == await ask(root, look)
    mounted = await ask(fork, "libc.mount(b'none', b'/tmp', b'tmpfs', 0, None), libc.ptrace(0x4206, 1, 0, 0)")
    assert mounted == (-1, -1)
    assert (
        await fork.sh("cat /proc/1/environ || ls /proc/1/cwd/ || echo 5 > /proc/sys/kernel/ns_last_pid")
    ).exit_code


async def test_the_helper_follows_no_link_of_proc_on_a_processs_behalf(root):
    await start(root)
    await ask(root, "os.mkdir('cache'); s = socket.socket(socket.AF_UNIX); s.bind('/proc/self/cwd/cache/s')")
    with pytest.warns(UserWarning, match="started again"):
        await out(await root.fork(), "true")


async def test_a_file_that_a_merge_turns_into_a_link_is_not_followed(root):
    await start(root)
    await ask(root, "state = open('src/app.py', 'r+')")
    other = await root.fork()
    await out(other, "mv src elsewhere; ln -s elsewhere src")
    await root.merge(other)
    with pytest.warns(UserWarning, match="started again"):
        await out(root, "true")


@pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs sshd")
async def test_sshd_lets_a_user_log_in_and_goes_on_in_a_fork(project, tmp_path, owners):
    if not owners:
        pytest.skip("sshd needs subordinate ids")
    system = make_root(tmp_path / "system")
    add_programs(system, ["sshd", "ssh", "ssh-keygen"])
    for helper in ("/usr/lib/openssh/sshd-session", "/usr/lib/openssh/sshd-auth"):
        if shutil.which(helper):
            add_programs(system, [helper])
    write(system / "etc/passwd", "root:x:0:0::/root:/bin/bash\nsshd:x:100:100::/run/sshd:/bin/false\n")
    write(
        system / "etc/ssh/sshd_config",
        "HostKey /root/key\nAuthorizedKeysFile /root/key.pub\nStrictModes no\n",
    )
    login = "ssh -tt -o StrictHostKeyChecking=no -i /root/key root@127.0.0.1 'echo in $(id -u)'"
    async with sp.open(project, image=system) as root:
        await out(root, "mkdir -p /run/sshd; ssh-keygen -qt ed25519 -N '' -f /root/key; /usr/sbin/sshd")
        for scope in (root, await root.fork()):
            assert "in 0" in await out(
                scope, f"until (: <>/dev/tcp/127.0.0.1/22); do sleep 0.01; done; {login}"
            )
