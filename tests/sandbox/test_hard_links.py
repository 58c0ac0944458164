"""A commit holds hard links as separate files, and so does the sandbox that made it."""

import sys

import pytest
from helpers import PYTHON, cli, out, write

import shepherd as sp

LINKS = f"""
mkdir -p d/locked; echo 1 > a; {PYTHON} -c "import os; os.setxattr('a', 'user.note', b'kept')"
echo secret > hidden; ln -s a symbolic; mkfifo pipe; truncate -s 3M sparse
ln a b; ln a d/locked/c; cp a $TMPDIR/s; ln $TMPDIR/s $TMPDIR/t; ln README d/readme
ln hidden d/hidden; ln -P symbolic pipe sparse d
chmod 4750 a; chmod 0 hidden; touch -h -d @1000 a symbolic; touch -d @2000 . d d/locked; chmod 555 d/locked
"""
LISTING = "find . ! -type d -printf '%p %n %m %U %T@ %s %l\\n' -o -printf '%p %m %T@\\n' | sort"
WRITES = f"""
test ! a -ef b; echo 2 >> a; echo 3 | tee -a README >> $TMPDIR/s; cat b d/locked/c $TMPDIR/t d/readme
{PYTHON} -c "import os; print([os.getxattr(name, 'user.note') for name in ('a', 'b', 'd/locked/c')])"
chmod 400 hidden d/hidden; cat hidden d/hidden; test $(du -k sparse d/sparse | cut -f1 | sort -n | tail -1) -lt 99
"""


@pytest.mark.parametrize("background", ["", "sleep 100 &"])
@pytest.mark.filterwarnings("ignore:.*its image is no longer in the cache")
async def test_parent_fork_and_a_rebuilt_cache_agree(project, backend, background):
    async with sp.open(project, branch="b") as root:
        await out(root, f"set -e; {LINKS}{background}")
        made, listing = root.head, await out(root, LISTING)
        assert {line.split()[1] for line in listing.splitlines() if len(line.split()) > 3} == {"1"}
        assert "./d/locked 555 2000.0" in listing and " 4750 " in listing
        fork = await root.fork(made)
        assert await out(fork, LISTING) == listing
        for scope in (root, fork):
            shown = await out(scope, f"set -e; {WRITES}")
            assert shown == "1\n1\n1\nhello\n[b'kept', b'kept', b'kept']\nsecret\nsecret\n"
    cli(project, "gc", "--cache")
    async with sp.open(project, branch="b") as root:
        assert await out(await root.fork(made.id), LISTING) == listing


@pytest.mark.parametrize("held", ["a", "z/a"])
async def test_a_process_keeps_the_file_that_it_has_open(backend, root, held):
    script = f"exec 3>> {held}; touch ready; read < go; echo late >&3; touch done"
    await out(
        root, f"mkdir z; mkfifo go; touch a; ln a z/a; bash -c '{script}' & until [ -e ready ]; do :; done"
    )
    await out(root, "echo > go; until [ -e done ]; do :; done")
    assert await out(root, "grep -l late a z/a") == f"{held}\n"


async def test_names_that_are_both_being_written_stay_linked_until_they_are_closed(backend, root):
    made = await root.sh("touch a; ln a b; ln a c; sleep 100 >> a 2>> b & echo $! > pid")
    assert [each.split(" (hard link")[0] for each in made.skipped] == ["a", "b"]
    assert await out(root, "stat -c %h a b c; kill $(cat pid)") == "2\n2\n1\n"
    assert await out(root, "stat -c %h a b c") == "1\n1\n1\n"


@pytest.mark.parametrize("background", ["", "sleep 100 &"])
async def test_a_large_tree_of_links(backend, root, background):
    await out(root, f"mkdir -p one/{{1..20}}; touch one/{{1..20}}/{{1..50}}; cp -al one two; {background}")
    assert await out(root, "find . -type f -links +1 | wc -l; find two -type f | wc -l") == "0\n1000\n"


@pytest.mark.parametrize("background", ["", "sleep 100 &"])
async def test_in_an_image(project, rootfs, owners, background):
    async with sp.open(project, image=rootfs) as root:
        await out(root, f"echo 1 > /etc/a; chown 7:8 /etc/a; chmod 4700 /etc/a; ln /etc/a b; {background}")
        for scope in (await root.fork(), root):
            shown = await out(scope, "stat -c '%h %a %u:%g' /etc/a b; echo 2 >> /etc/a; cat b")
            assert shown == f"1 4700 {'7:8' if owners else '0:0'}\n" * 2 + "1\n"


async def test_a_wrapped_agent_finds_them_separate_after_a_model_call(project, server, backend):
    write(
        project / "agent.py",
        """
        import json, os, urllib.request
        os.link("README", "other")
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hello"}]}).encode()
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
        print(os.path.samefile("README", "other"))
        """,
    )
    server.script = ["Done."]
    async with sp.open(project, network="host") as root:
        assert await root.run(sp.wrap([sys.executable, "-S", "agent.py"])) == "False\n"
