"""A Git repository with a commit for each step that changed the project's own files."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pygit2

from shepherd.errors import ShepherdError
from shepherd.presentation.summary import summary
from shepherd.trace import history
from shepherd.trace.commits import Commit
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.layout import project_of
from shepherd.trace.merging.byproducts import ByProducts
from shepherd.trace.merging.diff import changed, git_mode
from shepherd.trace.storage.trees import EMPTY, Entry, Trees
from shepherd.trace.store import Store

_SUBJECT = 72


def write_repository(store: Store, log: Sequence[Commit], base: Commit, directory: str) -> int:
    """Write a new repository whose first commit has the files of `base`. Returns the number of its commits."""
    if os.path.lexists(directory) and not (os.path.isdir(directory) and not os.listdir(directory)):
        raise ShepherdError(f"{directory} exists already.", hint="Name a new or empty directory.")
    partial = f"{os.path.realpath(directory)}.{os.getpid()}.partial"
    try:
        writer = _Writer(store.graph.trees, pygit2.init_repository(partial, initial_head="main"))
        writer.commit(base, f"Start at step {base.index}")
        asked = history.intents(log)
        for commit in history.after(log, store.log(base)):
            writer.commit(commit, summary(asked[commit.seq].event if commit.seq in asked else commit.event))
        writer.repository.reset(writer.repository.head.target, pygit2.enums.ResetMode.HARD)
        os.replace(partial, os.path.realpath(directory))
    except pygit2.GitError as error:
        raise ShepherdError(
            f"Git cannot hold this branch ({error}).", hint="Export it as a patch or a bundle."
        ) from None
    finally:
        remove_tree(partial)
    return writer.count


class _Writer:
    def __init__(self, trees: Trees, repository: pygit2.Repository) -> None:
        self.repository = repository
        self.count = 0
        self._trees = trees
        self._project = EMPTY
        self._index = pygit2.Index()
        self._paths: set[str] = set()

    def _blob(self, entry: Entry) -> pygit2.Oid:
        return self.repository.create_blob(self._trees.content(entry))

    def commit(self, commit: Commit, cause: str) -> None:
        old, self._project = self._project, project_of(self._trees, commit.root)
        if old.tree == self._project.tree and self.count:
            return
        skip = ByProducts.of(self._trees, commit.root).matches
        found = [
            (os.fsdecode(b"/".join(path)), new)
            for path, _, new in changed(self._trees, old, self._project, skip=skip)
        ]
        for path in self._paths.intersection(path for path, _ in found):
            self._index.remove(path)
            self._paths.remove(path)
        for path, new in found:
            if new and git_mode(new):
                self._index.add(
                    pygit2.IndexEntry(path, self._blob(new), pygit2.enums.FileMode(git_mode(new)))
                )
                self._paths.add(path)
        tree = self._index.write_tree(self.repository)
        parents = [self.repository.head.target] if self.count else []
        if parents and self.repository.head.peel(pygit2.Commit).tree_id == tree:
            return
        cause = cause.encode(errors="replace").decode().replace("\0", "").strip() or commit.event.kind
        subject = " ".join(cause.split())
        text = cause if len(subject) <= _SUBJECT and subject == cause else f"{subject[:_SUBJECT]}\n\n{cause}"
        author = pygit2.Signature("Shepherd", "shepherd@localhost", int(commit.time), 0)
        message = f"{text}\n\nShepherd-Step: {commit.index}\nShepherd-Commit: {commit.id}\n"
        self.repository.create_commit("HEAD", author, author, message, tree, parents)
        self.count += 1
