"""Random work by a user and by agents on one directory, compared with a model."""

import random
from itertools import count

import history_model as model
import pytest
from helpers import out, seeds, write

import shepherd as sp
from shepherd.runtime.scope import ref_of, scope_of

FILES = ("a", "b", "c", "d/e", "f")
IGNORED = ".env"
"""The model does not follow it, but the user's content in it must not be lost either."""
STEPS = 24
WEIGHTS = {
    "edit": 5,
    "new": 2,
    "exec": 6,
    "fork": 1,
    "merge": 4,
    "revert": 2,
    "sync": 2,
    "apply": 5,
    "undo": 2,
}
SIDES = {"raise": None, "ours": model.ours, "theirs": model.theirs}


def tokens_of(read):
    found = {}
    for path in (*FILES, IGNORED):
        try:
            found[path] = read(path).decode().strip()
        except FileNotFoundError:
            continue
    return found


def followed(files):
    return {path: token for path, token in files.items() if path != IGNORED}


class Sequence:
    def __init__(self, seed, project):
        self.random, self.project, self.numbers = random.Random(seed), project, count()
        self.scopes, self.past, self.told = {}, {}, []
        self.given_up = set()
        """What the user removed, or lost by choosing a side."""
        write(project / ".gitignore", IGNORED)
        write(project / "d" / "keep", "")
        for path in (*FILES[:3], IGNORED):
            write(project / path, f"user-{next(self.numbers)}\n")
        self.model = model.Model(followed(self.on_disk()))

    def on_disk(self):
        return tokens_of(lambda path: (self.project / path).read_bytes())

    def add(self, scope, state):
        self.scopes[scope.name], self.model.heads[scope.name], self.past[scope.name] = scope, state, []

    async def step(self, operation):
        for name, scope in self.scopes.items():
            if not self.past[name] or self.past[name][-1][1] is not self.model.heads[name]:
                self.past[name].append((scope.head, self.model.heads[name]))
        applied = [each.branch for each in self.model.applies if each.stands and each.wrote]
        if operation == "undo" and not applied:
            operation = "apply"
        name = self.random.choice(applied if operation == "undo" else list(self.scopes))
        how = self.random.choices(list(SIDES), (4, 1, 1))[0]
        self.told.append([operation, name, how])
        before = self.on_disk()
        await getattr(self, operation)(name, self.scopes[name], how)
        if operation != "edit":
            lost = {token for token in before.values() if token.startswith("user")} - {
                *self.on_disk().values()
            }
            applied = [self.model.heads[name]]
            if operation == "undo":  # Undoing an apply that followed a revert restores an earlier one.
                applied += [each.source for each in self.model.applies if each.branch == name and each.stands]
            removed = set().union(*(state.removed for state in model.history(*applied)))
            assert lost <= self.given_up | removed, "the user's work was lost"
        assert followed(self.on_disk()) == self.model.directory, "the directory is not the model's"

    def change(self, who):
        path = self.random.choice((*FILES, IGNORED))
        token = None if self.random.random() < 0.2 else f"{who}-{next(self.numbers)}"
        self.told[-1] += [path, token]
        return path, token

    async def edit(self, *_):
        path, token = self.change("user")
        self.given_up.add(self.on_disk().get(path))
        if token:
            write(self.project / path, f"{token}\n")
        else:
            (self.project / path).unlink(missing_ok=True)
        self.model.directory = followed(self.on_disk())

    async def new(self, name, scope, _):
        self.add(scope_of(await ref_of(scope).session.open(f"new-{next(self.numbers)}")), self.model.look())

    async def exec(self, name, scope, _):
        path, token = self.change("agent")
        old = tokens_of(scope.head.read).get(path)
        await out(scope, f"echo {token} > {path}" if token else f"rm -f {path}")
        self.model.change(name, path, None if path == IGNORED else token)
        self.model.heads[name].removed.add(old)

    async def fork(self, name, scope, _):
        commit, state = self.random.choice(self.past[name])
        self.told[-1].append(commit.index)
        self.add(await scope.fork(commit, name=f"fork-{next(self.numbers)}"), state)

    async def revert(self, name, scope, _):
        commit, self.model.heads[name] = self.random.choice(self.past[name])
        self.told[-1].append(commit.index)
        await scope.revert(commit)

    async def conflicts(self, work, how, *heads):
        sides = [self.on_disk(), *(tokens_of(head.read) for head in heads)]
        try:
            paths = set((await work).conflicts)
        except sp.MergeConflict as conflict:
            assert how == "raise"
            return set(conflict.paths)
        self.given_up |= {side.get(path) for side in sides for path in paths}
        return paths

    async def merge(self, name, scope, how):
        other = self.random.choice([each for each in self.scopes if each != name] or [name])
        for into, source in ((name, other), (other, name))[: self.random.choice((1, 2))]:
            self.told[-1].append(f"{source} into {into},")
            target, head = self.scopes[into], self.scopes[source].head
            found = await self.conflicts(target.merge(head, on_conflict=how), how, target.head, head)
            assert found == self.model.merge(source, into, SIDES[how])

    async def sync(self, name, scope, how):
        head = scope.head
        found = await self.conflicts(scope.sync(on_conflict=how), how, head)
        assert found == self.model.sync(name, SIDES[how], sees_more=scope.head != head)

    async def apply(self, name, scope, how):
        ignored, before = self.random.random() < 0.3, self.on_disk().get(IGNORED)
        self.told[-1].append(ignored)
        found = await self.conflicts(scope.apply(on_conflict=how, ignored=ignored), how)
        writes_more = self.on_disk().get(IGNORED) != before
        assert ignored or not writes_more
        assert found == self.model.apply(name, SIDES[how], writes_more=writes_more)

    async def undo(self, name, scope, how):
        expected = self.model.undo(name, SIDES[how])
        assert await self.conflicts(scope.apply(undo=True, on_conflict=how), how) == expected


async def run_sequence(seed, project, weights):
    sequence = Sequence(seed, project)
    async with sp.open(project) as root:
        sequence.add(root, sequence.model.look())
        try:
            for operation in sequence.random.choices(list(weights), list(weights.values()), k=STEPS):
                await sequence.step(operation)
            for name, scope in sequence.scopes.items():
                assert followed(tokens_of(scope.head.read)) == sequence.model.heads[name].files, name
        except AssertionError as error:
            error.add_note("\n".join(" ".join(map(str, step)) for step in sequence.told))
            raise


@pytest.mark.parametrize("seed", seeds(40, 5000))
async def test_the_directory_follows_the_model_and_loses_nothing_of_the_users(project, seed):
    await run_sequence(seed, project, WEIGHTS)


FOUND = {
    "following a revert whose merge bases conflict writes no markers": 458,
    "an ignored file that a sync and then a merge left out stays the user's": 512,
}


@pytest.mark.parametrize("seed", FOUND.values(), ids=FOUND)
async def test_what_the_long_run_found(project, seed):
    await run_sequence(seed, project, WEIGHTS)
