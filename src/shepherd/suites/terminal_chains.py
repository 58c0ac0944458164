"""Chains of file operations in which later steps build on earlier ones, so that a mistake shows late or never.

Each split has wordings of its own, and orders of steps that no other split has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from zlib import crc32

Files = dict[str, str | None]
"""Each path's text, or None for a directory."""
SPLITS = ("train", "dev", "test")
_ENDINGS = ("txt", "md", "log", "csv")


@dataclass(frozen=True)
class _Operands:
    """What a step is about: `a` is a file that exists, `b` a new file, `d` a directory, and `w` a word."""

    a: str
    b: str
    d: str
    w: str


@dataclass(frozen=True)
class _Operation:
    command: str
    writes: Callable[[Files, _Operands], Files]
    wordings: tuple[str, ...]
    """Two for training, then two for dev, then two for test."""
    removes_source: bool = False


_OPERATIONS = {
    "create": _Operation(
        "touch {b}",
        lambda files, names: {names.b: ""},
        (
            *("Create an empty file named {b}.", "Create an empty file {b}."),
            *("Please create an empty file called {b}.", "I need an empty file named {b}."),
            *("Now create {b}, as an empty file.", "Make an empty file with the name {b}."),
        ),
    ),
    "mkdir": _Operation(
        "mkdir {d}",
        lambda files, names: {names.d: None},
        (
            *("Create a directory named {d}.", "Make a folder called {d}."),
            *("Please add a directory {d}.", "I need a folder named {d}."),
            *("Now set up a directory called {d}.", "Start a new folder with the name {d}."),
        ),
    ),
    "delete": _Operation(
        "rm {a}",
        lambda files, names: {},
        (
            *("Delete the file {a}.", "Remove the file {a}."),
            *("Please get rid of {a}.", "I need {a} deleted."),
            *("Now erase {a}.", "The file {a} should be removed."),
        ),
        removes_source=True,
    ),
    "rename": _Operation(
        "mv {a} {b}",
        lambda files, names: {names.b: files[names.a]},
        (
            *("Rename {a} to {b}.", "Rename the file {a} to {b}."),
            *("Please rename {a} as {b}.", "I need {a} renamed to {b}."),
            *("Now rename {a}, so that it is called {b}.", "The file {a} should be renamed {b}."),
        ),
        removes_source=True,
    ),
    "copy": _Operation(
        "cp {a} {b}",
        lambda files, names: {names.b: files[names.a]},
        (
            *("Copy {a} to {b}.", "Copy the file {a} to {b}."),
            *("Please copy {a} as {b}.", "I need {a} copied to {b}."),
            *("Now make a copy of {a} named {b}.", "The file {a} should be copied into {b}."),
        ),
    ),
    "write": _Operation(
        "echo {w} > {b}",
        lambda files, names: {names.b: names.w},
        (
            *("Write the word {w} to {b}.", "Echo {w} into {b}."),
            *("Please write {w} into {b}.", "I need the word {w} written to {b}."),
            *("Now echo the word {w} to the file {b}.", "The word {w} should be saved in {b}."),
        ),
    ),
    "move": _Operation(
        "mv {a} {d}",
        lambda files, names: {f"{names.d}/{names.a}": files[names.a]},
        (
            *("Move {a} into the directory {d}.", "Move {a} into the folder {d}."),
            *("Please move {a} to the folder {d}.", "I need {a} moved into {d}."),
            *("Now move {a} over to the directory {d}.", "The file {a} should be moved into {d}."),
        ),
        removes_source=True,
    ),
}
_WORDINGS = {"train": slice(0, 2), "dev": slice(2, 4), "test": slice(4, 6)}


@dataclass(frozen=True)
class Chain:
    instructions: list[str]
    commands: list[str]
    states: list[Files]
    """The files at the start, and after each step."""


def _order(random: Random, length: int, split: str) -> list[str]:
    """Kinds of step, each at most once. The checksum of an order says which split it belongs to."""
    while True:
        order = random.sample(list(_OPERATIONS), length)
        has_directory = "move" not in order or "mkdir" in order[: order.index("move")]
        if has_directory and SPLITS[crc32(" ".join(order).encode()) % len(SPLITS)] == split:
            return order


def _source(kind: str, files: Files, given: Files, words: Iterator[str]) -> str:
    """The latest file that a step made, if there is one. Deleting that would hide its step, so not for "delete"."""
    made = [
        path for path, text in files.items() if text is not None and "/" not in path and path not in given
    ]
    return made[-1] if made and kind != "delete" else f"{next(words)}.txt"


def chain(random: Random, vocabulary: Sequence[str], length: int, split: str) -> Chain:
    words = iter(random.sample(vocabulary, len(vocabulary)))
    directory, instructions, commands = next(words), [], []
    states: list[Files] = [{f"{next(words)}.txt": "keep"}]
    for kind in _order(random, length, split):
        operation, source = _OPERATIONS[kind], _source(kind, states[-1], states[0], words)
        if "{a}" in operation.command and source not in states[-1]:  # It has been there from the start.
            text = next(words)
            states = [{source: text, **state} for state in states]
        names = _Operands(source, f"{next(words)}.{random.choice(_ENDINGS)}", directory, next(words))
        files = states[-1] | operation.writes(states[-1], names)
        if operation.removes_source:
            del files[source]
        states.append(files)
        instructions.append(random.choice(operation.wordings[_WORDINGS[split]]).format(**vars(names)))
        commands.append(operation.command.format(**vars(names)))
    return Chain(instructions, commands, states)
