"""Running Git on the host. Git is only ever pointed at the user's own repositories, never at an agent's."""

from __future__ import annotations

import os
import subprocess
from typing import IO

from shepherd.errors import ShepherdError
from shepherd.trace.causes import remedy

_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR")


class GitFailed(ShepherdError):
    """Git is not installed, or it refused. The message is Git's own."""


def git(directory: str, *arguments: str, stdin: bytes | IO[bytes] = b"", git_dir: str | None = None) -> bytes:
    """The output of a command. Without `git_dir`, Git finds the repository as it would for the user."""
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
    for name in env.keys() & _LOCATING:
        env[name] = os.path.abspath(env[name])
        if git_dir is not None:
            del env[name]
    options = [] if git_dir is None else [f"--git-dir={git_dir}"]
    try:
        done = subprocess.run(
            ["git", *options, *arguments],
            cwd=directory,
            env=env,
            capture_output=True,
            input=stdin if isinstance(stdin, bytes) else None,
            stdin=None if isinstance(stdin, bytes) else stdin,
        )
    except FileNotFoundError as error:
        raise GitFailed(f"there is no {error.filename}") from None
    except OSError as error:
        raise ShepherdError(f"Cannot run Git: {error.strerror}.", hint=remedy(error)) from error
    if done.returncode:
        raise GitFailed(os.fsdecode(done.stderr).strip().removeprefix("fatal: "))
    return done.stdout


def line(directory: str, *arguments: str, git_dir: str | None = None) -> str:
    return os.fsdecode(git(directory, *arguments, git_dir=git_dir)).removesuffix("\n")
