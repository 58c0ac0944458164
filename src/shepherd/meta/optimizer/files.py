"""The files of the project that candidates may edit, besides the workflow's own."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import shepherd as sp
from shepherd.meta.optimizer.workspace import in_project
from shepherd.meta.scratch import scratch_fork

_MOST_FILES, _MOST_BYTES = 200, 2_000_000


@dataclass(frozen=True)
class Editable:
    """`paths` are files and directories, from the project's top. A candidate may add files in the directories."""

    paths: tuple[str, ...]

    @classmethod
    def of(cls, scope: sp.Scope, given: Sequence[str | os.PathLike[str]]) -> Editable:
        if isinstance(given, str | os.PathLike):
            raise sp.InvalidValue(f"files cannot be {given!r}.", hint="Give a list of paths.")
        paths = {os.fspath(each): in_project(scope, os.fspath(each)) for each in given}
        if outside := [each for each, path in paths.items() if path is None]:
            raise sp.InvalidValue(
                f"{outside[0]} is not inside the project.", hint="Name a file or directory in it."
            )
        return cls(tuple(sorted(filter(None, paths.values()))))

    def allows(self, path: str) -> bool:
        is_plain = path == os.path.normpath(path) and "\0" not in path
        return is_plain and any(f"{path}/".startswith(f"{each}/") for each in self.paths)

    async def read(self, scope: sp.Scope, under: str = ".") -> dict[str, str]:
        """Their texts, or those of their copies in another directory. Within a directory, only text files count."""
        if not self.paths:
            return {}
        names = " ".join(shlex.quote(f"./{path}") for path in self.paths)
        async with scratch_fork(scope, scope.head) as scratch:
            listed = await scratch.sh(f'cd "$SHEPHERD_PROJECT"/{under} && find {names} -type f -print0')
        paths, texts, size = sorted(each[2:] for each in listed.stdout.split("\0")[:-1]), {}, 0
        for path in paths:
            size += len(data := scope.head.read(f"{under}/{path}"))
            if len(paths) > _MOST_FILES or size > _MOST_BYTES:
                cause = f"The files to edit are over {_MOST_FILES}, or over {_MOST_BYTES:,} bytes."
                raise sp.InvalidValue(cause, hint="Name fewer.")
            try:
                texts[path] = data.decode()
            except UnicodeDecodeError:
                if path in self.paths:
                    raise sp.InvalidValue(f"{path} is not UTF-8 text.", hint="Save it as that.") from None
        return texts


async def write_all(scope: sp.Scope, files: Mapping[str, str]) -> None:
    """Those that the scope has already are left alone, and so keep their times."""
    for path, text in files.items():
        try:
            is_there = scope.head.read(path) == text.encode()
        except sp.ShepherdError:
            is_there = False
        if not is_there:
            await scope.write(path, text)
