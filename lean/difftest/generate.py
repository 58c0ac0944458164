"""Random operations on scopes. A case is a function of its seed alone."""

import copy
from random import Random

from .shrink import without_runs
from .spelling import LINES, PATHS, make, split, value

NEWEST = -1

_KINDS = {"shell": 6, "write": 2, "read": 2, "ask": 2, "pure": 1, "compensable": 4, "irreversible": 1}


def moves_for(seed):
    generator = Generator(Random(seed))
    while len(generator.moves) < generator.length:
        generator.phrase()
    return generator.moves


class Generator:
    """Random single moves seldom line up to a resume or a conflict, so moves come in short phrases."""

    def __init__(self, random):
        self.moves = []
        self.length = random.randint(6, 18)
        self._random = random
        self._favourite = self.below(len(PATHS) - 1)
        self._script = self.script()
        self._phrases = {
            self.lone_move: 8,
            self.fork_and_resume: 3,
            self.run_and_replay: 3,
            self.fork_and_merge: 3,
            self.revert_and_return: 2,
            self.fork_and_discard: 1,
            self.cross_merges: 0.5,
        }

    def pick(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def below(self, limit):
        return self._random.randrange(limit)

    def chance(self, probability):
        return self._random.random() < probability

    def path(self):
        """Mostly the same one, so that branches edit each other's files."""
        return self._favourite if self.chance(0.6) else self.below(len(PATHS))

    def text(self):
        return [self.below(3) for _ in range(LINES)]

    def command(self):
        path, line, name = self.path(), self.below(LINES), self.below(3)
        kind = self.pick({"setLine": 6, "copyVariable": 2, "remove": 1, "print": 2, "assign": 2})
        fields = {
            "setLine": {"path": path, "line": line, "value": self.below(4)},
            "copyVariable": {"path": path, "line": line, "name": name},
            "assign": {"name": name, "value": 1 + self.below(2)},
        }
        return {kind: fields.get(kind, {"path": path})}

    def intent(self, kind=None):
        kind = kind or self.pick(_KINDS)
        if kind == "shell":
            return make(kind, command=self.command())
        if kind == "read":
            return make(kind, path=self.path())
        if kind == "write":
            return make(kind, path=self.path(), text=self.text())
        if kind == "ask":
            return make(kind, request=[make("prompt", text=[self.below(3)])])
        return make("tool", tier=kind, argument=self.below(7))

    def line(self):
        perform = make("perform", intent=self.intent(), salted=self.chance(0.5), caught=self.chance(0.6))
        deed = perform if self.chance(0.9) else self.pick({"fail": 2, "stop": 1})
        return {"parity": self.below(2) if self.chance(0.25) else None, "deed": deed}

    def script(self):
        if self.chance(0.2):
            return "agent"
        return make("body", lines=[self.line() for _ in range(self.below(6))])

    def edited(self):
        """The last script, changed in one place or not at all. None leaves it to the runtime to find it."""
        if self.chance(0.35):
            return None
        if self._script == "agent" or self.chance(0.1):
            return self.script() if self.chance(0.4) else self._script
        lines = copy.copy(self._script["body"]["lines"])
        place = self.below(len(lines) + 1)
        lines[place : place + self.below(2)] = [self.line() for _ in range(self.below(2))]
        return make("body", lines=lines)

    def rule(self):
        kind = self.pick(_KINDS)
        texts = {"shell": [self.below(2), self.below(9)], "read": self.text(), "write": []}
        verdicts = ["deny", make("answer", outcome=value(texts.get(kind, [self.below(9)])))]
        if kind != "ask":
            verdicts += [make("rewrite", intent=self.intent(kind))] * 2
        parity = self.below(2) if self.chance(0.5) else None
        return {"kind": kind, "parity": parity, "verdict": self._random.choice(verdicts)}

    def scope(self):
        return self._random.choice([0, NEWEST, NEWEST, self.below(8)])

    def ref(self):
        if self.chance(0.3):
            return make("any", id=self.below(200))
        return _back(self.scope(), self.below(8) if self.chance(0.6) else 0)

    def add(self, scope, verb, /, **fields):
        self.moves.append({"scope": scope, "verb": make(verb, **fields) if fields else verb})

    def run(self, scope):
        self._script = self.script()
        self.add(scope, "run", task=self._script)

    def work(self, scope):
        for _ in range(1 + self.below(2)):
            if self.chance(0.2):
                self.run(scope)
            else:
                self.add(scope, "emit", intent=self.intent())

    def edit(self, scope):
        kind = self.pick({"shell": 4, "write": 2, "compensable": 1})
        self.add(scope, "emit", intent=self.intent(kind))

    def phrase(self):
        self.pick(self._phrases)()

    def lone_move(self):
        scope = self.scope()
        verb = self.pick(
            {"work": 2, "resume": 2, "replay": 2, "fork": 2, "merge": 2, "revert": 2}
            | {"discard": 1, "intercept": 5, "watch": 2}
        )
        if verb == "work":
            self.work(scope)
        elif verb in ("resume", "replay"):
            self.add(scope, verb, task=self.edited())
        elif verb in ("fork", "merge", "revert"):
            self.add(scope, verb, ref=self.ref())
        elif verb == "intercept":
            self.add(scope, verb, rule=self.rule())
        else:
            self.add(scope, verb)

    def fork_and_resume(self):
        self.run(scope := self.scope())
        verb = self.pick({"fork": 3, "revert": 1})
        self.add(scope, verb, ref=_back(scope, self.below(7)))
        scope = NEWEST if verb == "fork" else scope
        if self.chance(0.25):
            self.add(scope, "intercept", rule=self.rule())
        if self.chance(0.2):
            self.work(scope)
        self.add(scope, self.pick({"resume": 4, "replay": 1}), task=self.edited())

    def run_and_replay(self):
        self.run(scope := self.scope())
        if self.chance(0.3):
            self.add(scope, "resume", task=self.edited())
        self.add(scope, "replay", task=self.edited())

    def fork_and_merge(self):
        parent = self.below(2)
        self.add(parent, "fork", ref=_back(parent, 0))
        for scope in [NEWEST, parent, NEWEST, parent][: 1 + self.below(4)]:
            self.edit(scope)
        self.add(parent, "merge", ref=_back(NEWEST, 0))
        if self.chance(0.4):
            self.add(NEWEST, "discard")

    def revert_and_return(self):
        self.work(scope := self.scope())
        self.add(scope, "revert", ref=_back(scope, self.below(7)))
        if self.chance(0.5):
            self.add(scope, "revert", ref=make("any", id=-1))

    def fork_and_discard(self):
        self.add(self.scope(), "fork", ref=self.ref())
        self.work(NEWEST)
        self.add(NEWEST, "discard")

    def cross_merges(self):
        """Each side merges the other's earlier head, so the last merge has two meeting points."""
        self.add(0, "fork", ref=_back(0, 0))
        for scope in (0, NEWEST):
            self.edit(scope)
        self.add(0, "merge", ref=_back(NEWEST, 0))
        self.add(NEWEST, "merge", ref=_back(0, 1))
        for scope in (0, NEWEST):
            self.edit(scope)
        self.add(0, "merge", ref=_back(NEWEST, 0))


def _back(scope, steps):
    return make("back", scope=scope, steps=steps)


def smaller_moves(moves):
    yield from without_runs(moves)
    for place, move in enumerate(moves):
        for simpler in _simpler(move):
            yield [*moves[:place], simpler, *moves[place + 1 :]]


def _simpler(move):
    kind, fields = split(move["verb"])
    if move["scope"]:
        yield {**move, "scope": 0}
    if (task := fields.get("task")) == "agent":
        yield {**move, "verb": make(kind, task=make("body", lines=[]))}
    elif task:
        for lines in without_runs(task["body"]["lines"]):
            yield {**move, "verb": make(kind, task=make("body", lines=lines))}
