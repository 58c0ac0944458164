"""Seeded terminal tasks of several steps. The steps are told one at a time, so each takes a turn."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from msgspec.structs import replace

from shepherd.engine.interception import Answer, Rewrite
from shepherd.errors import InvalidValue
from shepherd.meta.transcripts import last_task
from shepherd.runtime.agent.task import prompted_agent, task
from shepherd.runtime.body import current
from shepherd.runtime.scope import Scope, ref_of
from shepherd.runtime.task import Task
from shepherd.suites.example import Example, Score, SuiteError, instructed
from shepherd.suites.terminal_chains import SPLITS, Files, chain
from shepherd.trace.commits import Commit
from shepherd.trace.events import Intent, ModelIntent, ModelOutcome
from shepherd.trace.layout import TMP
from shepherd.trace.messages import Message
from shepherd.trace.storage.trees import as_dir
from shepherd.trace.store import Ref

_PLACE = "task"
_WORDS = """acorn album apple atlas badge basket beach berry board bread brick cabin camera candle castle chart cherry
cloud coffee comet coral daisy desert diary dragon eagle engine falcon fence forest garden ginger grape harbor helmet
honey island jacket jungle kettle ladder lemon letter magnet maple meadow mirror monkey napkin ocean olive orange paper
pencil pepper piano planet pocket rabbit river rocket saddle salmon shadow silver spider stone summer table tiger timber
tomato tower turtle valley violet wagon walnut window winter yellow zebra""".split()  # noqa: SIM905
_GONE, _DIRECTORY = "<gone>", "<directory>"


@dataclass(frozen=True)
class _Kind:
    """A kind of step. {a} is a file that exists, {b} a new file, {d} a directory, and {w} a word."""

    command: str
    wants: dict[str, str]
    """For each path, its text after the step, or `_GONE` or `_DIRECTORY`. {text} is what {a} held before."""
    wordings: tuple[str, ...]
    setup: str = ""


_KINDS = (
    _Kind("touch {b}", {"{b}": ""}, ("Create an empty file named {b}.", "Make an empty file called {b}.")),
    _Kind("mkdir {d}", {"{d}": _DIRECTORY}, ("Create a directory named {d}.", "Make a folder called {d}.")),
    _Kind("rm {a}", {"{a}": _GONE}, ("Delete the file {a}.", "Remove the file {a}.")),
    _Kind(
        "mv {a} {b}",
        {"{a}": _GONE, "{b}": "{text}"},
        ("Rename {a} to {b}.", "Change the name of {a} to {b}."),
    ),
    _Kind(
        "cp {a} {b}",
        {"{a}": "{text}", "{b}": "{text}"},
        ("Copy {a} to {b}.", "Make a copy of {a} named {b}."),
    ),
    _Kind(
        "echo {w} > {b}",
        {"{b}": "{w}"},
        ("Write the word {w} to {b}.", "Save the word {w} in a new file {b}."),
    ),
    _Kind(
        "mv {a} {d}",
        {"{a}": _GONE, "{d}/{a}": "{text}"},
        ("Move {a} into the directory {d}.", "Put {a} in the folder {d}."),
        "mkdir {d}",
    ),
    _Kind(
        "rmdir {d}",
        {"{d}": _GONE},
        ("Delete the directory {d}.", "Remove the empty folder {d}."),
        "mkdir {d}",
    ),
    _Kind(
        "echo {w} >> {a}",
        {"{a}": "{text}\n{w}"},
        ("Append the line {w} to {a}.", "Add the word {w} to the end of {a}, as a line."),
    ),
    _Kind("sort {a} > {b}", {"{b}": "{sorted}"}, ("Write the lines of {a}, sorted, to {b}.",)),
    _Kind("head -n 1 {a} > {b}", {"{b}": "{first}"}, ("Save the first line of {a} as {b}.",)),
    _Kind(
        "wc -l < {a} > {b}",
        {"{b}": "{count}"},
        ("Write the number of lines in {a}, and nothing else, to {b}.",),
    ),
)
LEVELS = {1: (3, 5), 2: (4, 8), 3: (6, 12), 4: (6, 7)}
"""How many steps a task has, and from how many kinds they are drawn."""
_CHAINED = 4
"""The level whose tasks are those of `terminal_chains`."""
_EXAMPLES = (
    ("Create an empty file named notes.txt.", "touch notes.txt"),
    ("Create a directory named src.", "mkdir src"),
    ("Write the word hello to first.md.", "echo hello > first.md"),
    ("Copy first.md to second.log.", "cp first.md second.log"),
    ("Delete the file notes.txt.", "rm notes.txt"),
    ("Rename second.log to third.csv.", "mv second.log third.csv"),
    ("Move third.csv into the directory src.", "mv third.csv src"),
)
"""A chained task allows no mistake, so a small model needs to see each kind of step to be rewarded at all."""


@dataclass(frozen=True)
class Step:
    instruction: str
    command: str
    wants: dict[str, str]


def _found(commit: Commit, path: str) -> str:
    trees = commit._graph.trees
    if (entry := trees.find(commit.root, (TMP, *f"{_PLACE}/{path}".encode().split(b"/")))) is None:
        return _GONE
    if not entry.is_file or entry.size > 1000:
        return _DIRECTORY if entry.is_dir else "<other>"
    return trees.content(entry).decode(errors="replace").strip()


def _done(commit: Commit, steps: Sequence[Step]) -> int:
    """How many steps in a row, from the first, the commit's files satisfy."""
    for number, step in enumerate(steps):
        if any(_found(commit, path) != wanted for path, wanted in step.wants.items()):
            return number
    return len(steps)


def _files(commit: Commit) -> Files:
    """What the task's directory holds, two levels deep."""
    trees, paths = commit._graph.trees, []
    for name, entry in trees.entries(as_dir(trees.find(commit.root, (TMP, _PLACE.encode())))).items():
        paths += [name, *(name + b"/" + inner for inner in trees.entries(as_dir(entry)))]
    found = {path: _found(commit, path) for path in (each.decode(errors="replace") for each in paths)}
    return {path: None if text == _DIRECTORY else text for path, text in found.items()}


async def _told_in_turn(agent: Task, steps: list[Step], due: Callable[[Scope], int]) -> Any:
    """Run the agent, adding the step that is `due` to whatever it is told. Once none is, the agent is made to end."""
    scope = current()

    async def tell(intent: Intent) -> Answer | Rewrite | None:
        if not isinstance(intent, ModelIntent) or not intent.after or not intent.messages:
            return None
        if (number := due(scope)) >= len(steps):
            return Answer(ModelOutcome(Message("assistant", "Done.")))
        *others, last = intent.messages
        told = replace(last, content=f"{last.content}\n\n{steps[number].instruction}")
        return Rewrite(intent.replace(messages=(*others, told)))

    with scope.intercept(tell):
        return await instructed(agent, steps[0].instruction)()


@task
async def stepwise(agent: Task, steps: list[Step]) -> Any:
    """Tells each step once the one before is done."""
    return await _told_in_turn(agent, steps, lambda scope: _done(ref_of(scope).branch.head, steps))


@task
async def chained(agent: Task, steps: list[Step]) -> Any:
    """Tells the next step after each reply, whatever became of the one before."""

    def replies(scope: Scope) -> int:
        events = (commit.event for commit in last_task(ref_of(scope).branch.log()))
        return sum(isinstance(event, ModelOutcome) and not event.error for event in events)

    return await _told_in_turn(agent, steps, replies)


@dataclass(frozen=True, kw_only=True)
class TerminalTask(Example):
    script: str
    steps: tuple[Step, ...]

    async def setup(self, scope: Scope) -> None:
        place = f'"$TMPDIR"/{_PLACE}'
        done = await scope.sh(f"rm -rf {place} && mkdir {place} && cd {place} && {self.script}")
        if done.exit_code:
            raise SuiteError(
                f"{self.name} cannot be set up: {done.stderr.strip()}.",
                hint="Check the sandbox with `shepherd doctor`.",
            )

    def task(self, agent: Task) -> Task:
        return stepwise.bind(agent, list(self.steps))

    async def solve(self, scope: Scope) -> None:
        for step in self.steps:
            await scope.sh(step.command)

    async def check(self, scratch: Scope) -> Score:
        return await self.verify(scratch)

    async def verify(self, scope: Scope, at: Ref | None = None) -> Score:
        """Score a commit by reading its files, which needs no fork."""
        done = _done(scope.head if at is None else scope._commit(at), self.steps)
        output = f"Not done: {self.steps[done].instruction}" if done < len(self.steps) else ""
        return Score(float(not output), {"progress": done / len(self.steps)}, output)


@dataclass(frozen=True, kw_only=True)
class ChainedTask(TerminalTask):
    states: tuple[Files, ...]
    """The files at the start, and after each step."""

    def task(self, agent: Task) -> Task:
        return chained.bind(agent, list(self.steps))

    async def verify(self, scope: Scope, at: Ref | None = None) -> Score:
        """Only the last state is rewarded. Progress is 0 for files that the steps never lead to."""
        files = _files(scope.head if at is None else scope._commit(at))
        done = self.states.index(files) if files in self.states else 0
        output = "" if done == len(self.steps) else f"The files are {files}, and should be {self.states[-1]}."
        return Score(float(not output), {"progress": done / len(self.steps)}, output)


class TerminalSuite:
    """`count` tasks of a level from 1 to 4. Another `seed` gives other tasks, such as held-out ones.

    At level 4, each `split` has its own wordings and orders of steps.
    """

    def __init__(
        self, level: int = 1, count: int = 100, seed: int | str = 0, *, split: str = "train"
    ) -> None:
        if split not in SPLITS:
            raise InvalidValue(f"There is no split {split!r}.", hint=f"Give one of {', '.join(SPLITS)}.")
        if level not in LEVELS or not isinstance(count, int) or count < 1:
            raise InvalidValue(
                f"There are no {count!r} tasks of level {level!r}.",
                hint="Give a count, and a level from 1 to 4.",
            )
        self._level, self._count, self._seed, self._split = level, count, seed, split

    def agent(self) -> Task:
        """The built-in agent as a small model needs it: in text mode, with examples, and with one turn to spare."""
        first, *others = _EXAMPLES if self._level == _CHAINED else _EXAMPLES[:2]
        shown = [first, *((f"Output:\n[no output]\n\n{request}", command) for request, command in others)]
        return prompted_agent().options(
            text_mode=True,
            system="You use a bash shell. Reply to each request with one command, in a fenced block.",
            examples=[(request, f"```bash\n{command}\n```") for request, command in shown],
            max_turns=LEVELS[self._level][0] + 1,
            max_output_tokens=24,
        )

    def examples(self) -> list[Example]:
        make = self._chained_task if self._level == _CHAINED else self._task
        return [make(f"terminal-{self._level}-{self._seed}-{number}") for number in range(self._count)]

    def _chained_task(self, name: str) -> Example:
        name = f"{name}-{self._split}"
        made = chain(Random(name), _WORDS, LEVELS[_CHAINED][0], self._split)
        return ChainedTask(
            name=name,
            instruction=made.instructions[0],
            script=" && ".join(f"echo {text} > {path}" for path, text in made.states[0].items()),
            steps=tuple(Step(*each, {}) for each in zip(made.instructions, made.commands, strict=True)),
            states=tuple(made.states),
        )

    def _task(self, name: str) -> Example:
        random, (count, kinds) = Random(name), LEVELS[self._level]
        words: Iterator[str] = iter(random.sample(_WORDS, len(_WORDS)))
        bystander = f"{next(words)}.txt"
        script, steps = [f"echo keep > {bystander}"], []
        for kind in random.sample(_KINDS[:kinds], count):
            ending = random.choice(("txt", "md", "log", "csv"))
            lines = [next(words) for _ in range(random.randint(2, 5))]
            fill = partial(
                str.format,
                a=f"{next(words)}.{ending}",
                b=f"{next(words)}.{ending}",
                d=next(words),
                w=next(words),
                text="\n".join(lines),
                sorted="\n".join(sorted(lines)),
                first=lines[0],
                count=len(lines),
            )
            if "{a}" in kind.command:
                script.append(fill(f"printf '%s\\n' {shlex.join(lines)} > {{a}}"))
            if kind.setup:
                script.append(fill(kind.setup))
            wants = {bystander: "keep", **{fill(path): fill(want) for path, want in kind.wants.items()}}
            steps.append(Step(fill(random.choice(kind.wordings)), fill(kind.command), wants))
        return TerminalTask(
            name=name, instruction=steps[0].instruction, script=" && ".join(script), steps=tuple(steps)
        )
