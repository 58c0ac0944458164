"""Concurrent bodies with random delays. The runtime decides the order of outcomes, and the model says what must follow.

Each effect is asked for with a digest of all the outcomes heard so far. So a body that is told of an outcome too early
asks for something other than the model's does.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from random import Random

import shepherd as sp

from .harness import expect
from .spelling import make, split

place = "shared"
_THINKING = (0, 0, 0, 1, 5, 30, 200)
"""Turns of the event loop that a task takes before it asks for its effect."""


def generate(seed):
    random, ids = Random(seed), count()

    def task(depth):
        if depth >= 4 or random.random() < 0.2 * depth:
            return make("call", id=next(ids), thinking=random.choice(_THINKING))
        (kind,) = random.choices(["sequence", "gather", "race", "subtask"], [3, 3, 2, 1])
        if kind == "subtask":
            return make(kind, id=next(ids), inner=task(depth + 1))
        return make(kind, one=task(depth + 1), other=task(depth + 1))

    return {"task": task(0), "seed": seed}


def smaller(case):
    def simpler(task):
        kind, fields = split(task)
        for name in fields.keys() & {"inner", "one", "other"}:
            yield fields[name]
            yield from (make(kind, **{**fields, name: each}) for each in simpler(fields[name]))

    return ({**case, "task": each} for each in simpler(case["task"]))


@dataclass
class _Execution:
    """One run or resume of the body."""

    delays: Random
    memory: int = 0
    performed: list = field(default_factory=list)

    def hear(self, id, value):
        self.memory = (31 * self.memory + id + value + 1) % 1009


_execution = ContextVar("execution")


@sp.tool(tier="reversible")
async def effect(id: int, memory: int) -> int:
    """Take a random time, and give a random number."""
    execution = _execution.get()
    execution.performed.append(id)
    await asyncio.sleep(execution.delays.choice([0, 0, 0.001, 0.004]) * execution.delays.random())
    return execution.delays.randrange(100)


@sp.task
async def subtask(id: int, inner: dict) -> int:
    await _run(inner)
    return 0


async def _run(task):
    (kind, fields), execution = split(task), _execution.get()
    if kind == "call":
        for _ in range(fields["thinking"]):
            await asyncio.sleep(0)
        execution.hear(fields["id"], await effect(fields["id"], execution.memory))
    elif kind == "subtask":
        execution.hear(fields["id"], await subtask(**fields))
    elif kind == "sequence":
        await _run(fields["one"])
        await _run(fields["other"])
    elif kind == "gather":
        await asyncio.gather(_run(fields["one"]), _run(fields["other"]))
    else:
        racers = [asyncio.create_task(_run(fields[name])) for name in ("one", "other")]
        try:
            for winner in (await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED))[0]:
                winner.result()
        finally:
            for racer in racers:
                racer.cancel()


@sp.task
async def body(task: dict) -> int:
    await _run(task)
    return _execution.get().memory


def _for_model(task):
    kind, fields = split(task)
    if kind == "call":
        return task
    if kind == "subtask":
        return make(
            "sequence", first=_for_model(fields["inner"]), second=make("call", id=fields["id"], thinking=0)
        )
    one, other = _for_model(fields["one"]), _for_model(fields["other"])
    return make(kind, first=one, second=other) if kind == "sequence" else make(kind, one=one, other=other)


def _requests(log):
    """The intents of the effects and subtasks, by position."""
    events = (commit.event for commit in log)
    return {
        each.at: each for each in events if each.kind in ("tool.intent", "task.start") and "id" in each.args
    }


def _outcomes(log, start=0):
    requests, events = _requests(log), (commit.event for commit in log[start:])
    ends = (each for each in events if each.kind in ("tool.outcome", "task.end") and each.at in requests)
    return [[requests[each.at].args["id"], each.result] for each in ends if not each.error]


def _check(model, task, log, cut, execution, result, counts):
    """`log` is that of an execution which found the first `cut` commits recorded."""
    expected = model.play("concurrency", task=task, recorded=_outcomes(log[:cut]), later=_outcomes(log, cut))
    acts = [split(act) for act in expected["acts"]]
    requests = _requests(log).values()
    subtasks = {each.args["id"] for each in requests if each.kind == "task.start"}
    asked = {act["id"]: act["argument"] for kind, act in acts if kind == "ask" and act["id"] not in subtasks}
    real = [(each.args["id"], each.args["memory"]) for each in requests if each.kind == "tool.intent"]
    expect("the effects that were asked for, and their arguments", sorted(asked.items()), sorted(real))
    expect("the result", expected["result"], result)
    cancelled = {act["id"] for kind, act in acts if kind == "cancel"}
    needed = set(expected["performed"]) - subtasks
    performed = [id for id in execution.performed if id not in cancelled - set(expected["finished"]) - needed]
    expect("the effects that were performed", sorted(needed), sorted(performed))
    counts["effect", "asked for"] += len(asked)
    counts["effect", "taken from the record"] += len(expected["finished"])
    counts["effect", "cancelled"] += len(cancelled)
    counts["subtask", "started"] += len(subtasks)


async def check(model, project, case, counts):
    """Run the body, resume it from a random commit, and resume that in turn from just before its end."""
    random, task, scopes = Random(case["seed"]), _for_model(case["task"]), [await project.root.fork()]
    cut = scopes[0].head.index + 1
    try:
        for attempt in ("run", "resumed midway", "resumed at the end"):
            _execution.set(execution := _Execution(Random(random.random())))
            result = await (scopes[-1].run(body, case["task"]) if attempt == "run" else scopes[-1].resume())
            _check(model, task, log := scopes[-1].log(), cut, execution, result, counts)
            counts["task", attempt] += 1
            cut = random.randrange(cut + 1, len(log)) if attempt == "run" else len(log) - 1
            scopes.append(await scopes[-1].fork(log[cut - 1]))
    finally:
        for scope in scopes:
            await scope.close()
