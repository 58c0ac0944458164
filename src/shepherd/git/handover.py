"""Making a branch in the user's real repository, from objects that a sandbox has packed. Nothing else there changes."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from hashlib import sha256

from shepherd.errors import InvalidValue, ShepherdError, StorageError
from shepherd.git import config
from shepherd.git.command import GitFailed, git, line
from shepherd.trace.causes import remedy

_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class NewBranch:
    """A Git branch that is about to be made. The constructor raises unless its name is free in the repository."""

    def __init__(self, project: str, name: str) -> None:
        self._project = project
        self.name = name
        self._ref = f"refs/heads/{name}"
        try:
            line(project, "rev-parse", "--show-toplevel")
        except GitFailed as error:
            raise ShepherdError(
                f"A Git branch needs a repository, and Git finds none for {project} ({error}).",
                hint="Apply without a Git branch, or take the changes with `shepherd export --format patch`.",
            ) from None
        self._check_name()

    def _check_name(self) -> None:
        name = self.name
        is_plain = isinstance(name, str) and "\0" not in name and name != "HEAD" and not name.startswith("-")
        if not (is_plain and self._succeeds("check-ref-format", self._ref)):
            raise InvalidValue(
                f"{name!r} cannot be the name of a Git branch.", hint="Choose another, such as agent/fix."
            )
        taken = line(self._project, "for-each-ref", "--format=%(refname:strip=2)", "refs/heads").split("\n")
        for other in (*taken, line(self._project, "branch", "--show-current")):
            if f"{other}/".startswith(f"{name}/") or name.startswith(f"{other}/"):
                raise ShepherdError(
                    f"The Git branch {other} exists already.", hint=f"Choose another name than {name}."
                )

    def _succeeds(self, *arguments: str) -> bool:
        try:
            git(self._project, *arguments)
        except GitFailed:
            return False
        return True

    def present(self, ids: Iterable[str]) -> list[str]:
        """The ids, among these, of the objects that the repository has."""
        asked = "".join(f"{id}\n" for id in ids if _OBJECT_ID.fullmatch(id)).encode()
        answers = (
            git(self._project, "cat-file", "--batch-check=%(objectname)", stdin=asked).decode().splitlines()
        )
        return [answer for answer in answers if _OBJECT_ID.fullmatch(answer)]

    def add_lfs_object(self, id: str, pieces: Iterable[bytes]) -> None:
        common = os.path.join(self._project, line(self._project, "rev-parse", "--git-common-dir"))
        storage = os.path.expanduser(config.last(config.read(self._project), "lfs.storage") or "lfs")
        path = os.path.join(common, storage, "objects", id[:2], id[2:4], id)
        if os.path.exists(path):
            return
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            hasher = sha256()
            partial = f"{path}.partial"
            with open(partial, "wb") as file:
                for piece in pieces:
                    hasher.update(piece)
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
            if hasher.hexdigest() != id:
                os.unlink(partial)
                raise ShepherdError(
                    f"The branch's LFS object {id} is damaged.", hint="Add its file again there."
                )
            os.rename(partial, path)
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror}.", hint=remedy(error)) from error

    def create(self, pack: Iterable[bytes], tip: str) -> None:
        """Unpack the objects and make the ref. The pack is an agent's, so Git checks that it is valid and complete."""
        try:
            if not _OBJECT_ID.fullmatch(tip):
                raise GitFailed(f"{tip[:80]!r} is no commit")
            with tempfile.TemporaryFile() as file:
                file.writelines(pack)
                file.seek(0)
                git(self._project, "unpack-objects", "--strict", "-q", stdin=file)
            git(
                self._project,
                "rev-list",
                "--quiet",
                "--objects",
                "--missing=allow-promisor",
                tip,
                "--not",
                "--all",
            )
            git(
                self._project,
                "-c",
                "core.hooksPath=/dev/null",
                "update-ref",
                "-m",
                "shepherd apply",
                self._ref,
                tip,
                "",
            )
        except GitFailed as error:
            raise ShepherdError(f"Git refused the branch {self.name}: {error}. No ref was changed.") from None


def tip_of(project: str, name: str) -> str:
    return line(project, "rev-parse", "--verify", f"refs/heads/{name}")


def delete(project: str, name: str, tip: str) -> None:
    """Delete a branch that was made here, unless the user has moved it or checked it out."""
    ref = f"refs/heads/{name}"
    try:
        if f"branch {ref}" in line(project, "worktree", "list", "--porcelain").split("\n"):
            raise GitFailed("it is checked out")
        git(project, "-c", "core.hooksPath=/dev/null", "update-ref", "-d", ref, tip)
    except GitFailed as error:
        raise ShepherdError(
            f"The Git branch {name} was not deleted: {error}.", hint="If you mean to, delete it with Git."
        ) from None
