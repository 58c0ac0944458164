"""Operations on scopes, run through the real runtime and checked after every move against what the model did."""

import asyncio
from contextlib import ExitStack

import shepherd as sp
from shepherd.runtime.scope import ref_of, scope_of

from . import programs, spelling
from .generate import moves_for, smaller_moves
from .harness import FILES, Mismatch, contents, expect, read_files
from .spelling import PATHS, make, numbers, split, value

place = "shared"
generate, smaller = moves_for, smaller_moves


async def check(model, project, moves, counts):
    """Raises `Mismatch` at the first difference. The case runs in a fork of the project's scope."""
    root, store, expected = project.root, project.reader, model.play("scopes", files=FILES, moves=moves)
    outside = programs.Outside()
    case = _Case(store, outside, await root.fork(model=outside.model), expected)
    try:
        with case.interceptors:
            for number, (move, after) in enumerate(zip(moves, expected["moves"], strict=True)):
                try:
                    await case.play(move["verb"], after)
                except Mismatch as mismatch:
                    raise Mismatch(f"At move {number}: {mismatch}") from None
        await case.check_at_end()
    finally:
        for scope in case.scopes:
            await scope.close()
    for move, after in zip(moves, expected["moves"], strict=True):
        verb, (answer, fields) = split(move["verb"])[0], split(after["answer"])
        if fields.get("divergedAt") is not None:
            answer = "diverged"
        elif fields.get("compensated"):
            answer = "compensated"
        counts[verb, answer] += 1


class _Case:
    def __init__(self, store, outside, scope, expected):
        self.scopes = [scope]
        self.interceptors = ExitStack()
        self._store = store
        self._outside = outside
        self._expected = expected
        self._commits = {0: scope.head}
        """The runtime's commit for each of the model's ids."""
        self._watches = []
        self._live = [True]

    async def play(self, verb, after):
        if after["answer"] == "notModelled":
            return
        kind, fields = split(verb)
        answer = await self._answer(kind, fields, self.scopes[after["scope"]], after["commit"])
        self._check_scopes(after["scopes"])
        expect("the number of commits", after["commits"], len(self._commits))
        expect("the answer", self._translate(after["answer"]), answer)
        effects = [commit["performed"] for commit in self._expected["commits"][: after["commits"]]]
        calls = [effect for effect in effects if effect and split(effect)[0] in ("ask", "tool")]
        expect("the calls that the model and the tools received", calls, self._outside.calls)
        outcomes = [self._expected["commits"][id]["event"]["outcome"] for id in after["compensated"]]
        results = [each["outcome"]["value"]["text"] for each in outcomes]
        expect("the compensations that ran", results, self._outside.compensated)

    async def _answer(self, kind, fields, scope, commit):
        try:
            return await self._do(kind, fields, scope, self._commits.get(commit))
        except sp.MergeConflict as conflict:
            return make("conflict", paths=conflict.paths)
        except sp.Diverged:
            return "diverged"
        except Exception as error:
            if type(error) is sp.ShepherdError:
                return "refused"
            if type(error).__name__ not in spelling.ERRORS:
                raise
            return make("result", outcome=spelling.read_error(type(error).__name__))

    async def _do(self, kind, fields, scope, commit):
        task = self._outside.task(fields["task"]) if fields.get("task") else None
        if kind == "emit":
            return make("result", outcome=await self._emit(scope, fields["intent"]))
        if kind in ("run", "resume"):
            return make("result", outcome=value(numbers(await getattr(scope, kind)(task))))
        if kind == "replay":
            return await self._replay(scope, task)
        if kind == "merge":
            return make("merged", paths=sorted((await scope.merge(commit)).paths))
        if kind in ("revert", "discard"):
            return await self._undo(scope, commit)
        if kind == "fork":
            self.scopes.append(await scope.fork(commit))
        elif kind == "intercept":
            self.interceptors.enter_context(scope.intercept(programs.handler(fields["rule"], self._store)))
        else:
            self._watches.append(scope.watch())
        return "done"

    async def _emit(self, scope, intent):
        if "tool" in intent:
            return value(numbers(await scope.emit(self._outside.use(intent["tool"]))))
        return spelling.read_outcome(await scope.emit(spelling.intent(intent)), self._store)

    async def _replay(self, scope, task):
        name = f"{self.scopes[0].name}-{len(self.scopes)}"
        try:
            replayed = await scope.replay(task, approve=lambda _: True, name=name)
        except Exception:
            # The public API gives no handle to the branch of a replay whose task raised.
            self.scopes += [
                scope_of(each) for each in ref_of(scope).session.live.values() if each.name == name
            ]
            raise
        self.scopes.append(replayed.scope)
        return make("replayed", outcome=value(numbers(replayed.result)), divergedAt=replayed.diverged_at)

    async def _undo(self, scope, commit):
        before = scope.head
        report = await (scope.revert(commit) if commit else scope.discard())
        expect("the previous head", before.id, report.previous)
        expect("the failed compensations", [], report.failed)
        return make(
            "undone",
            compensated=[each.commit for each in report.compensated],
            irreversible=[each.commit for each in report.irreversible],
            alreadyCompensated=sorted(each.commit for each in report.already_compensated),
        )

    def _translate(self, answer):
        """The model's answer, with the runtime's names for paths and commits."""
        kind, fields = split(answer)
        if kind in ("merged", "conflict"):
            return make(kind, paths=sorted(PATHS[path] for path in fields["paths"]))
        if kind == "replayed" and "error" in fields["outcome"]:
            return make("result", outcome=fields["outcome"])
        if kind == "replayed":
            return make(kind, outcome=fields["outcome"], divergedAt=self._commits.get(fields["divergedAt"]))
        if kind == "undone":
            intents = {name: [self._intent_of(id) for id in ids] for name, ids in fields.items()}
            return {kind: {**intents, "alreadyCompensated": sorted(intents["alreadyCompensated"])}}
        return answer

    def _intent_of(self, id):
        outcome = self._commits[id]
        return next(each.id for each in self._store.log(outcome) if each.event.at == outcome.event.at)

    def _check_scopes(self, scopes):
        expect("the number of scopes", len(scopes), len(self.scopes))
        branches = self._store.branches()
        self._live = [model["live"] for model in scopes]
        for number, (model, scope) in enumerate(zip(scopes, self.scopes, strict=True)):
            log = scope.log()
            for id, commit in zip(model["log"], log, strict=False):
                if id not in self._commits:
                    self._commits[id] = commit
                    self._check_commit(id)
            expect(f"the length of the log of scope {number}", len(model["log"]), len(log))
            expect(f"the log of scope {number}", [self._commits[id] for id in model["log"]], log)
            expect(f"the head of scope {number}", log[-1], scope.head)
            stored = branches.get(scope.name)
            expect(f"the stored head of scope {number}", log[-1] if model["live"] else None, stored)

    def _check_commit(self, id):
        model, commit = self._expected["commits"][id], self._commits[id]
        event = "merge" if "merge" in model["event"] else model["event"]
        expect(f"the event of commit {id}", event, spelling.read_event(commit, self._store))
        parents = tuple(self._commits[parent].id for parent in model["parents"]) if id else ()
        expect(f"the parents of commit {id}", parents, commit.parents)
        expect(f"the shell of commit {id}", dict(model["shell"]), spelling.read_shell(commit.shell))
        expect(f"the files of commit {id}", contents(model["files"]), read_files(commit.read))

    async def check_at_end(self):
        """Commits have not changed, the newest sandbox shows its head, and watchers saw what was made."""
        trees = {}
        for id, commit in self._commits.items():
            files = contents(self._expected["commits"][id]["files"])
            if (key := frozenset(files.items())) not in trees:
                expect(
                    f"the files of commit {id}, at the end",
                    files,
                    read_files(self._store.commit(commit.id).read),
                )
            expect(f"the tree id of commit {id}", trees.setdefault(key, commit.tree), commit.tree)
        probes = await self._probe()
        for scope in self.scopes:
            await scope.close()
        for model, watch in zip(self._expected["watchers"], self._watches, strict=True):
            async with asyncio.timeout(10):
                seen = [commit async for commit in watch]
            made = [self._commits[id] for id in model["seen"]] + probes.get(model["scope"], [])
            expect(f"what a watcher of scope {model['scope']} saw", made, seen)

    async def _probe(self):
        """Read every file through the sandbox of the live scope that acted last. Gives the commits this makes."""
        moves = self._expected["moves"]
        number = next((move["scope"] for move in reversed(moves) if self._live[move["scope"]]), None)
        if number is None:
            return {}
        scope, head = self.scopes[number], self._expected["commits"][moves[-1]["scopes"][number]["log"][-1]]
        done = await scope.sh(
            'cd "$SHEPHERD_PROJECT"; for f in * */*; do [[ ! -f $f ]] || echo "$(<$f)"; done'
        )
        files = contents(head["files"])
        shown = b"".join(files[path] for path in PATHS if path in files).decode()
        expect(f"the files in the sandbox of scope {number}", shown, done.stdout)
        return {number: scope.log()[-2:]}
