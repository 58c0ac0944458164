"""A real cluster of two nodes, in namespaces of its own that have only loopback and end with the test."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import cli, in_namespaces, write
from roots import make_task

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

AGENT = """
    import asyncio, os, pathlib
    import shepherd as sp
    from sums import answer

    @sp.task
    async def agent(instruction: str) -> str:
        await sp.sh(f"echo {answer(instruction)} > answer")
        node, marks = os.environ.get("NODE", "head"), pathlib.Path(os.environ["MARKS"])
        if node == "second" and (marks / "hang").exists():
            (marks / "hung").touch()
            await asyncio.sleep(600)
        await sp.sh(f"echo {node} > node")
        return "done"
    """
SCRIPT = """
    import runpy, sys
    sys.path.insert(0, sys.argv.pop())
    runpy.run_path(f"{sys.path[0]}/bridges/ray_cluster.py", run_name="__main__")
    """


@pytest.mark.timeout(400)
def test_a_cluster_scores_as_one_machine_does_even_if_a_node_dies(project, rootfs, tmp_path):
    for number in (20, 21, 22):
        make_task(project / f"tasks/{number}", instruction=f"{number} 21")
    make_task(project / "tasks/silent", instruction="1 1", test="true")
    write(project / "agent.py", AGENT)
    write(project / "sums.py", "def answer(text):\n    return sum(map(int, text.split()))\n")
    flags, tests = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"], Path(__file__).parent.parent
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path.
        output = in_namespaces(flags, "ip link set lo up", SCRIPT, project, rootfs, scratch, tests)
    found = json.loads(output.splitlines()[-1])

    def where(name):
        return {cli(project, "show", f"{each['branch']}:node").stdout for each in found[name]["results"]}

    for name in ("local", "ray", "killed"):
        assert [each["reward"] for each in found[name]["results"]] == [0, 0, 1, 1, 0, 0, None, None], found[
            name
        ]
        assert (found[name]["trials"], found[name]["errors"]) == (8, 2)
    assert where("ray") == {"first\n", "second\n"} and where("killed") == {"first\n"}
    assert all((tmp_path / node / "0/.shepherd/store.db").exists() for node in ("first", "second"))
    assert found["meta"] == [6, True, 0, 1, 1]
    # The worker has had the image, some megabytes, since the first evaluation; and then all that it made itself.
    first, second, kept = found["transfers"]
    assert 0 < first < 20_000 and second == first and kept == "fail\n"
    assert cli(project, "show", f"{found['left']}:/step").stdout == "forked\n"
    nodes, [warning] = found["faulty"]
    assert nodes == ["first"] * 6 and "(127.0.0.1) cannot work (NotADirectoryError" in warning
    settings, starts, (killer, odd), stopped = found["mishaps"]
    assert (settings, starts, stopped) == (["http://127.0.0.1:9/v1", None], "xx", [True, "yes"])
    assert "lost its worker 1 times" in killer and odd == "Odd: this and that"
    cli(project, "fork", "killed/21/1@-3", "again")
    assert (
        cli(project, "resume", "again", "-q", env={"MARKS": str(tmp_path), "NODE": "first"}).stdout
        == "done\n"
    )
    assert cli(project, "exec", "again", "--", "cat answer").stdout == "42\n"
    cli(project, "fsck")


def test_an_address_with_no_cluster_is_refused_at_once(project, rootfs):
    make_task(project / "task")
    script = "import sys; from shepherd.cli.main import main; sys.stderr = sys.stdout; assert main(sys.argv[1:]) == 1"
    words = [
        "-C",
        project,
        "eval",
        "harbor",
        "task",
        "--agent=nop",
        "--image",
        rootfs,
        "--ray=127.0.0.1:6400",
    ]
    assert "Cannot reach Ray at 127.0.0.1:6400" in in_namespaces(
        ["--net"], "ip link set lo up", script, *words
    )


@pytest.mark.full
@pytest.mark.timeout(400)
def test_the_rollouts_of_training_at_a_server_run_on_both_nodes(project):
    pytest.importorskip("tinker")
    script = "import sys; sys.path.insert(0, sys.argv.pop()); from bridges import ray_cluster as cluster\n"
    script += "cluster.training(*sys.argv[1:])"
    flags, tests = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"], Path(__file__).parent.parent
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        output = in_namespaces(flags, "ip link set lo up", script, project, scratch, tests)
    figures, nodes = json.loads(output.splitlines()[-1])
    assert (figures["step"], figures["rollouts"], figures["errors"], nodes) == (2, 8, 0, ["first", "second"])
