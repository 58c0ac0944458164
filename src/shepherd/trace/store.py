"""The store: finding it, creating it, and reading it without a sandbox."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any, Self
from weakref import finalize

from shepherd.errors import ShepherdError, StorageError, UnknownRef
from shepherd.trace import history
from shepherd.trace.branches import Branch, Branches
from shepherd.trace.causes import LIMITS, remedy
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.layout import Layout, PathLike, is_within
from shepherd.trace.merging.diff import Diff
from shepherd.trace.messages import Message, Usage
from shepherd.trace.storage import datahome, inuse
from shepherd.trace.storage.database import FILE_NAME, Database
from shepherd.trace.storage.ledger import Ledger
from shepherd.trace.storage.location import STORE_NAME, Location, find_store, project_of_store
from shepherd.trace.turns import turns_of

Ref = str | Commit
"""A branch name, a unique prefix of a commit id, `BRANCH@N`, `BRANCH@tN`, or a commit."""


def existing_store(project: str, chosen: PathLike | None = None) -> str:
    found = find_store(project, chosen)
    if found is not None and os.path.isfile(os.path.join(found, FILE_NAME)):
        return found
    where = f"at {found}" if found else f"for {project}"
    advice = "" if found else datahome.advice(project)
    raise ShepherdError(
        f"There is no store {where}.",
        hint=f"Start one with `shepherd run`, `wrap` or `new`, or set SHEPHERD_STORE. {advice}".rstrip(),
    )


class Store:
    """The trace of a project. `path` is the project's directory or the store's own.

    Any number of processes may read and write one store at once.
    """

    def __init__(self, path: PathLike = ".", *, store: PathLike | None = None, create: bool = False) -> None:
        project = os.path.realpath(os.fsdecode(path))
        if not create and store is None and is_store(project):
            project, store = project_of_store(project), project
        self.path = _create(project, store) if create else existing_store(project, store)
        self.location = Location(self.path, project)
        self._use = inuse.share(self.path)
        try:
            database = Database(self.path)
        except BaseException:
            self._use.close()
            raise
        self.graph = Graph(database, Layout(project))
        self.refs = Branches(database)
        self.ledger = Ledger(database, self.refs)
        finalize(self.graph, database.close)
        finalize(self.graph, self.graph.objects.writers.close)
        finalize(self.graph, self._use.close)

    def branches(self) -> dict[str, Commit]:
        """The head of each branch, oldest branch first."""
        return {branch.name: self.graph.get(branch.head) for branch in self.refs.all()}

    def branch(self, name: str) -> Branch:
        if (found := self.refs.get(name)) is None:
            raise self._unknown("branch", name)
        return found

    def commit(self, ref: Ref) -> Commit:
        """The commit that a ref names. In `BRANCH@N`, 0 is the first commit and -1 the head.

        `BRANCH@tN` is the commit just before turn N, of which 1 is the first and -1 the last.
        """
        if isinstance(ref, Commit):
            return ref if self.graph.owns(ref) else self.commit(ref.id)
        if not isinstance(ref, str):
            raise UnknownRef(
                f"{ref!r} is not a ref.", hint="Give a commit, an id, a branch name or BRANCH@N."
            )
        if branch := self.refs.get(ref):
            return self.graph.get(branch.head)
        if step := re.fullmatch(r"([^@]+)@(-?[0-9]{1,18})", ref):
            branch = self.refs.get(step[1])
            head = branch.head if branch else self.commit(step[1]).seq
            index, last = int(step[2]), self.graph.depth(head)
            if not -last - 1 <= index <= last:
                raise UnknownRef(f"There is no {ref}: the steps of {step[1]} run from 0 to {last}.")
            return self.graph.ancestor(head, index % (last + 1))
        if turn := re.fullmatch(r"([^@]+)@t(-?[0-9]{1,18})", ref):
            turns, number = turns_of(self.log(turn[1])), int(turn[2])
            if not 0 < abs(number) <= len(turns):
                known = (
                    f"the turns of {turn[1]} run from 1 to {len(turns)}"
                    if turns
                    else f"{turn[1]} has no turns"
                )
                raise UnknownRef(f"There is no {ref}: {known}.")
            return turns[number - 1 if number > 0 else number].before
        found = self.graph.starting_with(ref.lower()) if re.fullmatch(r"[0-9a-fA-F]{4,64}", ref) else []
        if len(found) > 1:
            options = ", ".join(self.graph.get(seq).id[:12] for seq in found)
            raise UnknownRef(f"The id {ref} is ambiguous: it could be {options}.", hint="Give more digits.")
        if not found:
            raise self._unknown("branch or commit", ref)
        return self.graph.get(found[0])

    def _unknown(self, what: str, name: str) -> UnknownRef:
        from difflib import get_close_matches

        close = get_close_matches(name, [branch.name for branch in self.refs.all()], n=1)
        guess = f"Did you mean {close[0]}? " if close else ""
        return UnknownRef(f"There is no {what} {name!r}.", hint=f"{guess}`shepherd ls` lists the branches.")

    def log(self, ref: Ref) -> list[Commit]:
        """The commits that lead to `ref` by first parents, oldest first."""
        return self.graph.log(self.commit(ref).seq)

    def messages(self, ref: Ref) -> list[Message]:
        """The latest conversation as of `ref`."""
        return history.conversation(self.log(ref))[0]

    def usage(self, ref: Ref) -> Usage:
        """The sum over the model calls in the log of `ref`."""
        return self.graph.usage(self.commit(ref).seq)

    def annotations(self, ref: Ref) -> dict[str, Any]:
        """The labels along the log of `ref`; a later one replaces an earlier one of the same name."""
        return {name: value for commit in self.log(ref) for name, value in commit.annotations.items()}

    def diff(self, ref: Ref, other: Ref | None = None) -> Diff:
        """The changes that lead to `ref` from `other`: by default from a branch's start, else from step 0."""
        new = self.commit(ref)
        if other is not None:
            old = self.commit(other)
        elif isinstance(ref, str) and (branch := self.refs.get(ref.partition("@")[0])):
            old = self.graph.get(branch.start)
        else:
            old = self.graph.ancestor(new.seq, 0)
        return new.diff(old)

    def divergence(self, ref: Ref, other: Ref) -> history.Divergence | None:
        """Where two logs part, or None if they are the same."""
        return history.divergence(self.log(ref), self.log(other))

    def close(self) -> None:
        self.refs.close()
        self.graph.objects.writers.close()
        self.graph.database.close()
        self._use.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def is_store(directory: str) -> bool:
    return all(os.path.isfile(os.path.join(directory, name)) for name in (FILE_NAME, "locks"))


def _create(project: str, chosen: PathLike | None) -> str:
    if not os.path.isdir(project):
        raise ShepherdError(f"{project} is not a directory.", hint="Give the path of the project.")
    try:
        directory = (
            find_store(project, chosen) or datahome.create(project) or os.path.join(project, STORE_NAME)
        )
    except OSError as error:
        raise StorageError(
            f"Cannot create a store in {datahome.stores_directory()}: {error.strerror}.",
            hint=remedy(error),
        ) from error
    _initialise(directory, project)
    return directory


def _initialise(directory: str, project: str) -> None:
    if is_within(project, directory):
        raise ShepherdError(
            f"The store {directory} would contain the project.", hint="Give it a directory of its own."
        )
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        present = set(os.listdir(directory))
        if "locks" in present:
            return
        if datahome.recorded_project(directory):
            present.discard(datahome.PROJECT_FILE)
        if present - {".gitignore"}:
            raise StorageError(
                f"{directory} holds other files and is not a store of this program.",
                hint="Set SHEPHERD_STORE to a new or empty directory.",
            )
        # A group or default ACL inherited from the project would otherwise pass to every file in a sandbox.
        os.chown(directory, -1, os.getegid())
        os.chmod(directory, 0o700)
        with suppress(OSError, AttributeError):
            os.removexattr(directory, "system.posix_acl_default")
        for name, text in ((".gitignore", "*\n"), ("locks", "")):
            with open(os.path.join(directory, name), "w") as file:
                file.write(text)
    except OSError as error:
        raise StorageError(
            f"Cannot create the store {directory}: {error.strerror}.",
            hint=LIMITS.get(error.errno or 0, "Set SHEPHERD_STORE to a directory that you can write to."),
        ) from error
