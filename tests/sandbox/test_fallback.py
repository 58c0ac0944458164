"""Hosts without user namespaces, or without Landlock as well."""

import os

import pytest
from helpers import cache_of, in_namespaces, out

import shepherd as sp
from shepherd.sandbox.portable import backend as portable
from shepherd.sandbox.portable import clones

DENY = "echo 0 > /proc/sys/user/max_user_namespaces"  # It holds in the new namespace alone.
OPEN = """
    import asyncio, sys, warnings, shepherd as sp
    from shepherd.sandbox.portable import backend
    warnings.showwarning = lambda message, *_: print("warning:", message)
    if sys.argv[3] == "no-landlock":
        backend.landlock_version = lambda: 0
    async def main():
        try:
            async with sp.open(sys.argv[1], backend=sys.argv[2]) as root:
                await root.sh("echo ran > f")
                print((await (await root.fork()).sh("cat f")).stdout)
        except sp.SandboxUnavailable as error:
            print("error:", error)
    asyncio.run(main())
"""


@pytest.mark.skipif(not portable.landlock_version(), reason="needs Landlock")
def test_auto_falls_back_and_says_why_and_what_is_lost(project):
    said = in_namespaces([], DENY, OPEN, project, "auto", "")
    assert all(part in said for part in ("warning:", "user namespaces", "sysctl", "another path", "\nran\n"))


def test_commands_run_unconfined_only_by_choice(project):
    refused = in_namespaces([], DENY, OPEN, project, "auto", "no-landlock")
    assert refused.startswith("error:") and "--backend portable" in refused and "\nran" not in refused
    chosen = in_namespaces([], DENY, OPEN, project, "portable", "no-landlock")
    assert "NOT confined" in chosen and "\nran\n" in chosen


async def test_a_branch_moves_between_backends(project, backend):
    other = {"overlay": "portable", "portable": "overlay"}[backend]
    async with sp.open(project, branch="b") as root:
        await out(
            root,
            'cd src; export PATH="$PWD:$PATH"; printf "echo found" > tool; chmod +x tool; echo t > $TMPDIR/t',
        )
    async with sp.open(project, branch="b", backend=other) as root:
        assert await out(root, "ls; tool; cat $TMPDIR/t") == "app.py\ntool\nfound\nt\n"


@pytest.mark.skipif(not portable.landlock_version(), reason="needs Landlock")
async def test_cloned_files_are_independent(project, tmp_path):
    if not clones.supported(str(tmp_path)):
        pytest.skip("needs a --basetemp on Btrfs or XFS")
    (project / "big").write_bytes(data := os.urandom(1 << 20))
    async with sp.open(project, backend="portable") as root:
        one, two = await root.fork(), await root.fork()
        await out(one, "printf changed | dd of=big conv=notrunc")
        await out(two, "cp big copy")
        assert (await two.read("copy"), await one.read("big")) == (data, b"changed" + data[7:])
        assert len(list(cache_of(project).glob("*/run/*/originals/" + "?" * 64))) == 1
