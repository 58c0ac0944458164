"""Random concurrent bodies are recorded, and then resumed and replayed under other random delays.

A body notes the order in which its parts end, and every effect carries a digest of that order so far. So a replay
that delivers anything in another order either diverges or gives another result.
"""

import asyncio
import time
import zlib
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from random import Random

import pytest
from helpers import print_record, seeds

import shepherd as sp

LEAVES = {"tool": 8, "failing": 1, "sh": 1, "ask": 2, "sleep": 3, "sp.sleep": 1, "thread": 3, "yields": 2}
LEAVES |= {"busy": 1, "random": 1}
WITHOUT_RACES = {"sequence": 4, "gather": 4, "group": 2, "subtask": 2, "as_completed": 1, "locked": 1}
WITH_RACES = WITHOUT_RACES | {"timeout": 3, "wait_for": 2, "first": 2, "cancel": 2, "failing group": 1}

delays = Random()
"""Nothing records these, and each execution draws others."""
performed = []
notes = ContextVar("notes")


def delay():
    return delays.choice([0, 0.001, 0.003, 0.01, 0.03]) * delays.random()


def generate(random, branches, ids, depth=0):
    kinds = LEAVES if depth >= 4 or random.random() < 0.22 * depth else branches
    (kind,) = random.choices(list(kinds), list(kinds.values()))
    width = 0 if kinds is LEAVES else random.randint(2, 3)
    return [kind, next(ids), [generate(random, branches, ids, depth + 1) for _ in range(width)]]


@sp.tool(tier="reversible")
async def work(id: int, order: int, fails: bool) -> int:
    """Take some time."""
    performed.append(id)
    await asyncio.sleep(delay())
    if fails:
        raise ValueError(id)
    return id


def reply(request):
    id = request.messages[-1].content.split()[0]
    performed.append(int(id))
    return id


async def leaf(kind, id, order):
    match kind:
        case "tool":
            return await work(id, order, False)
        case "failing":
            with suppress(ValueError):
                await work(id, order, True)
        case "sh":
            return (await sp.sh(f"echo {id} >> ran; echo {id} # {order}")).stdout
        case "ask":
            return await sp.ask(f"{id} {order}")
        case "sleep":
            await asyncio.sleep(0.0001 + delay())
        case "sp.sleep":
            await sp.sleep(0.001 * (id % 5))
        case "thread":
            await asyncio.to_thread(time.sleep, delay())
        case "yields":
            for _ in range(id * 7 % 60):
                await asyncio.sleep(0)
        case "busy":
            time.sleep(delay() / 3)
        case "random":
            notes.get().append(sp.random().random())
    return None


async def in_turn(parts):
    return [await run(part) for part in parts]


async def fail_after(part):
    await run(part)
    raise KeyError


async def failing_group(parts):
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail_after(parts[0]))
            group.create_task(in_turn(parts[1:]))


async def branch(kind, id, parts):
    seconds = 0.002 * (1 + id % 8)
    match kind:
        case "sequence":
            return await in_turn(parts)
        case "gather":
            return await asyncio.gather(*map(run, parts))
        case "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run(part)) for part in parts]
            return [task.result() for task in tasks]
        case "subtask":
            return await subtask(parts)
        case "as_completed":
            tasks = [asyncio.create_task(run(part)) for part in parts]
            return sorted([str(await each) for each in asyncio.as_completed(tasks)])
        case "locked":
            lock = asyncio.Lock()

            async def locked(part):
                async with lock:
                    return await run(part)

            return await asyncio.gather(*map(locked, parts))
        case "timeout":
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await in_turn(parts)
        case "wait_for":
            with suppress(TimeoutError):
                return await asyncio.wait_for(in_turn(parts), seconds)
        case "first" | "cancel":
            tasks = [asyncio.create_task(run(part)) for part in parts]
            try:
                await asyncio.wait(tasks if kind == "first" else tasks[:1], return_when="FIRST_COMPLETED")
            finally:
                for task in tasks:
                    task.cancel()
            return [str(each) for each in await asyncio.gather(*tasks, return_exceptions=True)]
        case "failing group":
            # In a task of its own, as a group that fails leaves its task marked as cancelled before Python 3.13.
            await asyncio.create_task(failing_group(parts))
    return None


async def run(program):
    kind, id, parts = program
    order = notes.get()
    try:
        return await (branch(kind, id, parts) if parts else leaf(kind, id, zlib.crc32(str(order).encode())))
    finally:
        order.append(id)


@sp.task
async def subtask(parts: list) -> list:
    return await asyncio.gather(*map(run, parts))


@sp.task
async def body(program: list) -> dict:
    notes.set([])
    return {"value": await run(program), "order": notes.get()}


def events_of(scope):
    return [commit.event for commit in scope.log()]


def finished_in(log):
    """The ids of the tool and model calls that have an outcome."""
    ended = {commit.event.at for commit in log if isinstance(commit.event, sp.events.Outcome)}
    intents = [commit.event for commit in log if commit.event.at in ended]
    tools = {each.args["id"] for each in intents if each.kind == "tool.intent"}
    return tools | {
        int(each.messages[-1].content.split()[0]) for each in intents if each.kind == "model.intent"
    }


async def check_whole_record(scope, result, since=0):
    """With every outcome in the record, both ways of running again give the same, and perform nothing."""
    performed.clear()
    print_record(scope)
    if scope.log()[-2].index > since:  # Else that commit is the parent's, and leads to the parent's end.
        resumed = await scope.fork(scope.log()[-2])
        assert await resumed.resume() == result
        assert events_of(resumed) == events_of(scope)
    replayed = await scope.replay()
    assert (replayed.result, replayed.diverged_at) == (result, None)
    assert events_of(replayed.scope) == events_of(scope)
    assert performed == []


@pytest.mark.parametrize("seed", seeds(40, 2000))
async def test_a_concurrent_body_goes_the_same_way_under_other_delays(project, seed):
    random = Random(seed)
    delays.seed(seed)
    has_races = seed % 4 != 0
    program = generate(random, WITH_RACES if has_races else WITHOUT_RACES, count())
    async with sp.open(project, model=sp.ScriptedModel(reply)) as root:
        result = await root.run(body, program)
        await check_whole_record(root, result)
        log = root.log()
        for commit in random.sample(log[1:-1], min(2, len(log) - 2)):
            fork = await root.fork(commit)
            performed.clear()
            again = await fork.resume()
            assert fork.log()[: commit.index + 1] == log[: commit.index + 1]
            assert not set(performed) & finished_in(log[: commit.index + 1])
            assert len(performed) == len(set(performed))
            ran = (await (await fork.fork()).sh("cat ran")).stdout.split()
            assert len(ran) == len(set(ran))
            # Past the commit the body is live, where a race may go the other way.
            assert has_races or again["value"] == result["value"]
            await check_whole_record(fork, again, since=commit.index)
