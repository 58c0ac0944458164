"""Runs that release 0.1.0 recorded go on from every commit, and replay. Their code is in old_runs.py."""

import lzma
from collections import Counter
from pathlib import Path

import old_runs
import pytest
from helpers import write

import shepherd as sp
from shepherd.meta import SupervisionReport

RESULTS = {
    "tiers": ["looked up a", "touched up b", "reserved 12A", "sent mail"],
    "concurrent": ["g1", ["g2", "looked up g2"], "ASK gather is done", "t1", "touched up t2"],
    "completing": ["c1", "c3", "looked up c2"],
    "waiting": ["1\n", "2\n", "w1", "w2", "looked up w3", ["w4", "looked up w4"]],
    "timeouts": ["late1", "late2", "prompt1", "looked up prompt2"],
    "returns-none": None,
    "awkward-text": "AWKWARD is done",
    "steer": ["kept is done", ["dropped", "looked up dropped"], ["kept.log"], 1, "kept\n"],
    "manager": "MANAGER is done",
    "loaded": ["l1", "l2", "ASK loaded is done"],
    "wrapped": "WRAPPED is done\n",
    "supervisor": {"merged": True, "passed": True, "problems": []},
    "handoff": {"merged": True, "passed": True, "problems": []},
}
AMID_AS_COMPLETED = range(2, 4)
"""The commits of `completing` at which only some of the tasks of `as_completed` have recorded their intents."""


@pytest.fixture
async def old(project):
    packed = (Path(__file__).parent / "format2" / "runs.db.xz").read_bytes()
    write(project / ".shepherd/locks", "")
    (project / ".shepherd/store.db").write_bytes(lzma.decompress(packed))
    async with sp.open(project, branch="main", model=old_runs.MODEL) as root:
        with sp.Store(project) as store:
            yield root, store


def comparable(result):
    """A supervisor's report also holds times and the names of branches, which differ from run to run."""
    if isinstance(result, SupervisionReport):
        return {"merged": result.merged, "passed": result.check.passed, "problems": result.problems}
    return result


def files(head, base):
    """The words in each changed file. Which of two workers gets to write first is open, so they are sorted."""
    return {path: sorted(head.read(path).split()) for path in head.diff(base).paths}


def recorded_results(store, commit):
    """The tool results and model replies up to a commit, with those that it has seen in other scopes."""
    results, seen, pending = set(), set(), [commit]
    while pending:
        commit = pending.pop()
        if commit.event.kind == "tool.outcome":
            results.add(commit.event.result)
        elif commit.event.kind == "model.outcome":
            results.add(commit.event.message.content)
        pending += [store.commit(parent) for parent in commit.parents if parent not in seen]
        seen.update(commit.parents)
    return results


def commands(log):
    return sum(commit.event.kind == "shell.outcome" for commit in log)


async def check_resuming(old, name, index):
    root, store = old
    log, where = store.log(name), f"{name}@{index}"
    old_runs.performed.clear()
    fork = await root.fork(where)
    assert comparable(await fork.resume()) == RESULTS[name], where
    assert fork.log()[: index + 1] == log[: index + 1], where
    assert not recorded_results(store, log[index]) & set(old_runs.performed), where
    assert max(Counter(old_runs.performed).values(), default=1) == 1, where
    assert commands(fork.log()) == commands(log), where
    assert files(fork.head, log[0]) == files(log[-1], log[0]), where
    await fork.close()


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore:The agent starts again and catches up")  # That release kept no images.
@pytest.mark.parametrize("name", old_runs.RUNS)
async def test_a_run_resumes_from_every_commit_and_repeats_nothing(old, name, scale):
    """The second and longer run of the supervisor gets a sample of its commits, except with --full."""
    log = old[1].log(name)
    assert (log[1].event.kind, log[-1].event.kind) == ("task.start", "task.end")
    for index in range(1, len(log), scale(13, 1) if name == "handoff" else 1):
        if name != "completing" or index not in AMID_AS_COMPLETED:
            await check_resuming(old, name, index)


async def test_a_run_resumes_while_as_completed_is_starting_its_tasks(old):
    for _ in range(10):  # The order changes from one attempt to the next.
        for index in AMID_AS_COMPLETED:
            await check_resuming(old, "completing", index)


@pytest.mark.parametrize("name", old_runs.RUNS)
async def test_a_run_replays_without_diverging(old, name):
    root, store = old
    old_runs.performed.clear()
    replayed = await (await root.fork(name)).replay()
    assert replayed.diverged_at is None and replayed.scope.head == store.commit(name)
    assert comparable(replayed.result) == RESULTS[name]
    assert old_runs.performed == []


async def test_a_finished_agent_takes_a_follow_up(old):
    fork = await old[0].fork("awkward-text")
    earlier = fork.messages()
    await fork.inject("Once more.")
    assert await fork.resume() == RESULTS["awkward-text"]
    assert fork.messages()[:-1] == [*earlier, sp.Message("user", "Once more.")]
