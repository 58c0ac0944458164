"""Seeded terminal tasks of several steps. Each step is told only once the one before is done, so each takes a turn."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from msgspec.structs import replace

from shepherd.engine.interception import Answer, Rewrite
from shepherd.errors import InvalidValue
from shepherd.runtime.agent.task import prompted_agent, task
from shepherd.runtime.body import current
from shepherd.runtime.scope import Scope, ref_of
from shepherd.runtime.task import Task
from shepherd.suites.example import Example, Score, SuiteError, instructed
from shepherd.trace.commits import Commit
from shepherd.trace.events import Intent, ModelIntent, ModelOutcome
from shepherd.trace.layout import TMP
from shepherd.trace.messages import Message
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
LEVELS = {1: (3, 5), 2: (4, 8), 3: (6, 12)}
"""How many steps a task has, and from how many kinds they are drawn."""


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


@task
async def stepwise(agent: Task, steps: list[Step]) -> Any:
    """Runs the agent, adding the step that is due to whatever it is told. Once none is, the agent is made to end."""
    scope = current()

    async def tell(intent: Intent) -> Answer | Rewrite | None:
        if not isinstance(intent, ModelIntent) or not intent.after or not intent.messages:
            return None
        if (done := _done(ref_of(scope).branch.head, steps)) == len(steps):
            return Answer(ModelOutcome(Message("assistant", "Done.")))
        *others, last = intent.messages
        told = replace(last, content=f"{last.content}\n\n{steps[done].instruction}")
        return Rewrite(intent.replace(messages=(*others, told)))

    with scope.intercept(tell):
        return await instructed(agent, steps[0].instruction)()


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


class TerminalSuite:
    """`count` tasks of a level from 1 to 3. Another `seed` gives other tasks, such as held-out ones."""

    def __init__(self, level: int = 1, count: int = 100, seed: int | str = 0) -> None:
        if level not in LEVELS or not isinstance(count, int) or count < 1:
            raise InvalidValue(
                f"There are no {count!r} tasks of level {level!r}.",
                hint="Give a count, and a level from 1 to 3.",
            )
        self._level, self._count, self._seed = level, count, seed

    def agent(self) -> Task:
        """The built-in agent as a small model needs it: in text mode, with two examples, and with one turn to spare."""
        shown = [
            ("Create an empty file named notes.txt.", "touch notes.txt"),
            ("Output:\n[no output]\n\nCreate a directory named src.", "mkdir src"),
        ]
        return prompted_agent().options(
            text_mode=True,
            system="You use a bash shell. Reply to each request with one command, in a fenced block.",
            examples=[(request, f"```bash\n{command}\n```") for request, command in shown],
            max_turns=LEVELS[self._level][0] + 1,
            max_output_tokens=24,
        )

    def examples(self) -> list[Example]:
        return [self._task(f"terminal-{self._level}-{self._seed}-{number}") for number in range(self._count)]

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
