"""Meta-agents that fork, run, merge and discard scopes, and are themselves forked at random commits."""

from bisect import bisect_right
from random import Random

import shepherd as sp
from shepherd.runtime.scope import ref_of

from . import programs, spelling
from .generate import Generator
from .harness import FILES, contents, expect, read_files
from .shrink import without_runs
from .spelling import Failed, make, numbers, split

place = "shared"
_NOT_MODELLED = 1_000_000
_EFFECTS = {"write": 4, "shell": 2, "pure": 3, "ask": 1}
_REQUESTS = {"fork": 3, "emit": 6, "run": 1, "merge": 3, "discard": 1}


def generate(seed):
    random = Random(seed)
    draw = Generator(random)

    def line(kind):
        perform = make("perform", intent=draw.intent(draw.pick(_EFFECTS)), salted=True, caught=True)
        task = make("body", lines=[{"parity": None, "deed": perform}] * random.randint(1, 2))
        fields = {"emit": {"intent": perform["perform"]["intent"]}, "run": {"task": task}}
        return make(kind, handle=draw.below(12), source=draw.below(12), **fields.get(kind, {}))

    kinds = ["fork", *(draw.pick(_REQUESTS) for _ in range(random.randint(3, 11)))]
    return {"lines": list(map(line, kinds)), "seed": seed}


def smaller(case):
    return ({**case, "lines": each} for each in without_runs(case["lines"]) if each)


def _resolved(lines):
    """The lines with handles of scopes that are live. Its own is neither discarded nor given a task."""
    live, made = [0], 1
    for kind, fields in map(split, lines):
        choices = live[1:] if kind in ("run", "discard") else live
        if not choices:
            continue
        handle, source = choices[fields["handle"] % len(choices)], live[fields["source"] % len(live)]
        yield make(kind, **{**fields, "handle": handle, "source": source})
        if kind == "fork":
            live, made = [*live, made], made + 1
        elif kind == "discard":
            live.remove(handle)


class _Twin:
    """The meta-agent of `Driver/MetaAgents.lean`, and what each of its executions did."""

    def __init__(self, lines, store):
        self.outside, self._store = programs.Outside(), store
        self.executions = []
        """The scopes of each, by handle."""
        self.ends = []
        """The index of the commit at which each request of the latest execution had ended, if it was made live."""
        tasks = {n: self.outside.task(line["run"]["task"]) for n, line in enumerate(lines) if "run" in line}

        @sp.task
        async def meta() -> list[int]:
            self.executions.append(scopes := [sp.current()])
            heard = []
            for number, line in enumerate(lines):
                heard.append(await self._request(scopes, *split(line), sum(heard) % 11, tasks.get(number)))
                if len(self.ends) == number:
                    self.ends.append(ref_of(scopes[0]).branch.head.index)
            return heard

        self.task = meta

    async def _request(self, scopes, kind, fields, memory, task):
        scope = scopes[fields["handle"]]
        try:
            if kind == "emit":
                return await self._emit(scope, programs.salt(memory, fields["intent"]))
            if kind == "run":
                return sum(numbers(await scope.run(task)))
            if kind == "merge":
                return 200 + len((await scope.merge(scopes[fields["source"]])).paths)
        except sp.MergeConflict as conflict:
            return 300 + len(conflict.paths)
        except Failed:
            return 100
        if kind == "fork":
            scopes.append(await scope.fork())
        else:
            await scope.discard()
        return 0

    async def _emit(self, scope, intent):
        if "tool" in intent:
            return sum(numbers(await scope.emit(self.outside.use(intent["tool"]))))
        return sum(
            spelling.read_outcome(await scope.emit(spelling.intent(intent)), self._store)["value"]["text"]
        )


async def check(model, project, case, counts):
    """Run the meta-agent, fork it and carry the fork on, and then do the same to that fork."""
    lines, random = list(_resolved(case["lines"])), Random(case["seed"])
    twin = _Twin(lines, project.reader)
    owners = [await project.root.fork(model=twin.outside.model)]
    try:
        start, cuts, results = owners[0].head.index + 1, [], [await owners[0].run(twin.task)]
        for _ in range(2):
            at = random.choice(owners[-1].log()[start:-1])
            cuts.append(bisect_right(twin.ends, at.index))
            del twin.ends[cuts[-1] :]
            owners.append(await owners[-1].fork(at))
            results.append(await owners[-1].resume(twin.task))
        expected = model.play("meta-agents", files=FILES, lines=lines, cuts=cuts)
        if any(_NOT_MODELLED in each["result"] for each in expected):
            counts["meta-agent", "not modelled"] += 1
            return
        expect(
            f"the results, with forks after {cuts} requests", [each["result"] for each in expected], results
        )
        for number, (each, scopes) in enumerate(zip(expected, twin.executions, strict=True)):
            for handle, (files, scope) in enumerate(zip(each["scopes"], scopes, strict=True)):
                if files is not None:
                    what = f"the files of scope {handle} of meta-agent {number}, with forks after {cuts} requests"
                    expect(what, contents(files), read_files(scope.head.read))
        counts["meta-agent", "forked"] += len(cuts)
        counts["meta-agent", "forks that went another way"] += sum(each != results[0] for each in results)
        counts.update(("request", split(line)[0]) for cut in (0, *cuts) for line in lines[cut:])
    finally:
        for scope in owners:
            await scope.close()
