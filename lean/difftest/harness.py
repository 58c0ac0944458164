"""What every kind of case uses: the compiled model, a project to run in, and the way to report a difference."""

import json
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import shepherd as sp

from .spelling import PATHS, file_bytes

FILES = [[0, [1, 2, 3]], [1, [4, 5, 6]], [2, [7, 8, 9]]]
"""The project that every case starts from."""


class Mismatch(Exception):
    pass


def expect(what, model, real):
    if model != real:
        raise Mismatch(f"{what}\n  model:   {model}\n  runtime: {real}")


class Model:
    """The compiled Lean model, which answers a line with a line."""

    def __init__(self, process):
        self._process = process

    def play(self, kind, **case):
        print(json.dumps([kind, case]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Project:
    """A directory with `FILES`, a scope on it, and a second connection to its store."""

    def __init__(self, path, root, reader):
        self.path, self.root, self.reader = path, root, reader


@asynccontextmanager
async def new_project():
    async with AsyncExitStack() as exits:
        directory = exits.enter_context(tempfile.TemporaryDirectory(prefix="difftest-"))
        path, store = Path(directory, "project"), Path(directory, "store")
        for name in PATHS:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
        for name, data in contents(FILES).items():
            (path / name).write_bytes(data)
        root = await exits.enter_async_context(sp.open(path, store=store))
        yield Project(path, root, exits.enter_context(sp.Store(path, store=store)))


def contents(files):
    """The bytes of each of the model's files."""
    return {PATHS[path]: file_bytes(path, text) for path, text in files}


def read_files(read):
    """The bytes of each real file. `read` is that of a commit, or does the same for a directory."""
    files = {}
    for path in PATHS:
        try:
            files[path] = read(path)
        except FileNotFoundError:
            continue
    return files
