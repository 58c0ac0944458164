"""Random bodies start their asyncio tasks in another order each time, as `as_completed` does, and some extra ones."""

import asyncio
from contextlib import suppress
from itertools import count
from random import Random

import pytest
from helpers import print_record, seeds

import shepherd as sp

shuffler = Random()
"""Nothing records what this draws."""


def generate(random, ids, depth=0):
    if depth >= 3 or random.random() < 0.3 * depth:
        return [random.choice(["tool", "ask", "sleep"]), next(ids), []]
    kind = random.choice(["sequence", "gather", "gather", "timeout", "subtask"])
    return [kind, next(ids), [generate(random, ids, depth + 1) for _ in range(random.randint(2, 3))]]


@sp.tool(tier="reversible")
async def work(id: int) -> int:
    """Take some time."""
    await asyncio.sleep(0.001 * (id % 10))
    return id


async def in_any_order(parts):
    if shuffler.random() < 0.3:
        await asyncio.create_task(asyncio.sleep(0))
    return sorted(map(str, await asyncio.gather(*map(run, shuffler.sample(parts, len(parts))))))


async def run(program):
    kind, id, parts = program
    match kind:
        case "tool":
            return await work(id)
        case "ask":
            return await sp.ask(str(id))
        case "sleep":
            await sp.sleep(0.001 * id)
        case "sequence":
            return [await run(part) for part in parts]
        case "gather":
            return await in_any_order(parts)
        case "subtask":
            return await body(parts)
        case "timeout":
            with suppress(TimeoutError):
                async with asyncio.timeout(0.002 * (1 + id % 8)):
                    return [await run(part) for part in parts]
    return None


@sp.task
async def body(parts: list) -> list:
    return await in_any_order(parts)


@pytest.mark.parametrize("seed", seeds(12, 1000))
async def test_a_record_is_followed_and_carried_on_however_the_tasks_are_numbered(project, seed):
    random, ids = Random(seed), count()
    shuffler.seed(seed)
    async with sp.open(project, model=sp.ScriptedModel(lambda asked: asked.messages[-1].content)) as scope:
        result = await scope.run(body, [generate(random, ids, 1) for _ in range(3)])
        for _ in range(3):
            print_record(scope)
            replayed = await scope.replay()
            assert (replayed.result, replayed.diverged_at) == (result, None)
            positions = [each.event.at for each in scope.log() if isinstance(each.event, sp.events.Intent)]
            assert len(positions) == len(set(positions))
            scope = await scope.fork(random.choice(scope.log()[1:-1]))
            result = await scope.resume()
