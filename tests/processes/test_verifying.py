"""Verifiers, bisect and the supervisor's checks see the services that an agent has left running."""

from helpers import commits
from live import ask, sending, start
from roots import add_programs, make_root, make_task

import shepherd as sp
from shepherd.meta import supervise
from shepherd.suites import HarborSuite, evaluate


async def test_bisect_finds_a_step_that_changed_only_memory(root):
    await start(root)
    good = root.head
    for value in (1, 2, 30, 4):
        await ask(root, f"state = max(globals().get('state', 0), {value})")
    found = await root.bisect(sending("globals().get('state', 0) < 10") + " | grep -q True", good=good)
    assert found == commits(root, "shell.outcome")[-2]


async def test_a_verifier_sees_what_a_service_has_in_its_memory(project, tmp_path, owners):
    add_programs(image := make_root(tmp_path / "image"), ["mkfifo"])
    serve = "mkfifo /ask /said; reward=1; (read < /ask; echo $reward > /said) &> /dev/null &"
    test = "if test -p /ask; then echo > /ask; cat /said; else echo 0; fi > /logs/verifier/reward.txt"
    suite = HarborSuite(make_task(tmp_path / "tasks" / "serve", solve=serve, test=test).parent, image=image)
    reports = [await evaluate(suite, agent, path=project) for agent in ("oracle", "nop")]
    assert [report.mean_reward for report in reports] == [1, 0]


@sp.task
async def server() -> None:
    await start(sp.current())
    await ask(sp.current(), "state = 'kept'")


@sp.task
async def writer() -> None:
    await sp.sh("echo written > note")


async def test_the_supervisors_check_sees_a_workers_service_beside_the_others_files(root):
    check = sending("state, open('note').read()") + " | grep 'kept.*written'"
    report = await supervise(root, {"writer": writer, "server": server}, check=check)
    assert report.merged and report.check.passed
