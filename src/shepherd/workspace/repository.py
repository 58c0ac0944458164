"""Work on a branch's Git repository: taking in the user's commits, and handing back the agent's.

Its settings and hooks are the agent's to write, so Git runs on it only in a scratch sandbox.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

from shepherd.errors import ShepherdError
from shepherd.git.handover import NewBranch
from shepherd.sandbox.protocol import Job
from shepherd.sandbox.threads import in_thread
from shepherd.trace.commits import State
from shepherd.trace.directory.importer import without_project
from shepherd.trace.layout import PROJECT, TMP, prefix_of, project_path, work_tree_path
from shepherd.trace.merging.byproducts import WELL_KNOWN
from shepherd.trace.merging.gitdir import GIT
from shepherd.trace.merging.merge import transplant
from shepherd.trace.storage.trees import EMPTY, Entry, Trees, as_dir
from shepherd.workspace.branch import OpenBranches

_TIMEOUT = 3600
_GIT_DIR = (PROJECT, GIT)
_CHANGED_BY_GIT = re.compile(rb"[A-Z_]+|refs|packed-refs|reftable|logs|index|sharedindex\..*")
_GITLINK = "160000"
_STATUSES = {"A": "added", "D": "deleted"}


class HandedOver(NamedTuple):
    tip: str
    commits: int
    changes: dict[str, str]
    submodules: list[str]
    """Those that the agent changed. What it did inside them is not handed over."""


def git_dir_of(trees: Trees, root: Entry) -> Entry | None:
    entry = trees.find(root, (*work_tree_path(trees, root), GIT))
    return entry if entry and entry.is_dir and trees.get(entry, b"HEAD") else None


async def with_users_commits(
    session: OpenBranches, merged: Entry, base: Entry, theirs: Entry
) -> Entry | None:
    """A sync's result with the two sides' Git directories merged. None if one of the three has none."""
    trees = session.store.graph.trees
    root, base, theirs = (_on_host(trees, each) for each in (merged, base, theirs))
    own, before, now = (git_dir_of(trees, each) for each in (root, base, theirs))
    if not (own and before and now):
        return None
    unmerged = {name: entry for name, entry in trees.entries(own).items() if _CHANGED_BY_GIT.fullmatch(name)}
    plain = _merge_files(trees, before, own, now)
    absent = {name: None for name in trees.entries(plain) if _CHANGED_BY_GIT.fullmatch(name)}
    root = trees.put(root, _GIT_DIR, trees.update(plain, {**absent, **unmerged}), None)
    root, _ = await _run(session, "sync", root, {b"base": before, b"theirs": now})
    path = (*work_tree_path(trees, merged), GIT)
    return trees.put(merged, path, trees.find(transplant(trees, root, merged), path), None)


def _merge_files(trees: Trees, base: Entry, ours: Entry, theirs: Entry, *, in_objects: bool = False) -> Entry:
    """File by file, with ours winning. No object is removed, since the agent's commits may need it."""
    changes: dict[bytes, Entry | None] = {}
    for name, was, now in trees.differences(base, theirs):
        mine, keeps = trees.get(ours, name), in_objects or name == b"objects"
        if mine and mine.is_dir and (now is None or now.is_dir):
            changes[name] = _merge_files(trees, as_dir(was), mine, as_dir(now), in_objects=keeps)
        elif (keeps and mine is None) or (
            (mine and mine.identity()) == (was and was.identity()) and (now or not keeps)
        ):
            changes[name] = now
    return trees.update(ours, changes)


async def hand_over(
    session: OpenBranches, branch: NewBranch, head: Entry, seen: Entry, message: str
) -> HandedOver:
    """`seen` is the user's directory as the head last saw it, whose uncommitted work is not the agent's."""
    trees = session.store.graph.trees
    head = _on_host(trees, head)
    if git_dir_of(trees, head) is None:  # Then all its work is uncommitted, and goes on the user's HEAD.
        directory = (await session.scan()).root
        head, seen = (_with_repository_of(trees, each, directory) for each in (head, seen))
    seen = transplant(trees, seen, head)
    if (own := git_dir_of(trees, head)) is None:
        raise ShepherdError(
            "The project's repository is not recorded.", hint="Take .git out of .shepherdignore."
        )
    users = git_dir_of(trees, seen) or own
    objects = trees.overlaid(trees.get(users, b"objects"), as_dir(trees.get(own, b"objects")))
    own = trees.update(own, {b"objects": objects})
    root, output = await _run(session, "seen", trees.put(seen, _GIT_DIR, own, None), {b"seen": users})
    seen_files, *commits = output.split()
    known = await in_thread(lambda _: branch.present(commits))
    # The submodules' indexes now describe the user's files, and could hide an edit of the same size and second.
    own = trees.update(as_dir(trees.find(root, _GIT_DIR)), {b"modules": trees.get(own, b"modules")})
    root, output = await _run(
        session,
        "branch",
        trees.put(head, _GIT_DIR, own, None),
        {b"seen": users},
        {"seen_files": seen_files, "message": message},
        "".join(f"{id}\n" for id in known).encode(),
    )
    tip, count = output.split()
    await in_thread(lambda _: _deliver(trees, root, branch, tip))
    return HandedOver(tip, int(count), *_summary(trees, root))


def _with_repository_of(trees: Trees, root: Entry, directory: Entry) -> Entry:
    project = project_path(trees, directory)
    moved = trees.put(directory, project, trees.find(root, project_path(trees, root)), None)
    return trees.put(moved, _GIT_DIR, git_dir_of(trees, directory), None)


def _result(trees: Trees, root: Entry, name: bytes) -> str:
    file = trees.find(root, (TMP, name))
    return os.fsdecode(trees.content(file)) if file and file.is_file else ""


def _deliver(trees: Trees, root: Entry, branch: NewBranch, tip: str) -> None:
    for id in re.findall(r"^[0-9a-f]{64}$", _result(trees, root, b"lfs"), re.MULTILINE):
        file = trees.find(root, (*_GIT_DIR, *f"lfs/objects/{id[:2]}/{id[2:4]}/{id}".encode().split(b"/")))
        if file and file.is_file:
            branch.add_lfs_object(id, trees.objects.pieces(file.ref, file.size))
    pack = trees.find(root, (TMP, b"pack"))
    branch.create(trees.objects.pieces(pack.ref, pack.size) if pack and pack.is_file else (), tip)


def _summary(trees: Trees, root: Entry) -> tuple[dict[str, str], list[str]]:
    """From the outputs of `git diff-tree --raw` and `git status --porcelain=v2`."""
    project = os.fsdecode(b"/".join((b".", *prefix_of(trees, root))))
    changes, submodules = {}, set()
    fields = _result(trees, root, b"changes").split("\0")
    for facts, path in zip(fields[::2], fields[1::2], strict=False):
        old, new, _, _, status = facts.removeprefix(":").split()
        mode = f", mode {old[3:]} to {new[3:]}" if status == "M" and old != new else ""
        link = ", link" if new == "120000" else ""
        changes[os.path.relpath(path, project)] = _STATUSES.get(status, "modified") + mode + link
        if new == _GITLINK:
            submodules.add(path)
    for entry in _result(trees, root, b"status").split("\0"):
        if re.match(r"1 .. S.(M.|.U) ", entry):
            submodules.add(entry.split(" ", 8)[8])
    return changes, sorted(os.path.relpath(path, project) for path in submodules)


def _on_host(trees: Trees, root: Entry) -> Entry:
    """An image need not have Git, so its project is worked on with the host's."""
    return root if trees.get(root, PROJECT) else transplant(trees, root, without_project(trees))


async def _run(
    session: OpenBranches,
    script: str,
    root: Entry,
    git_dirs: Mapping[bytes, Entry],
    variables: Mapping[str, str] | None = None,
    stdin: bytes = b"",
) -> tuple[Entry, str]:
    """The files after one of the scripts, and its output. It finds the refs of `git_dirs` in $TMPDIR."""
    trees = session.store.graph.trees
    heavy = dict.fromkeys((b"objects", b"lfs", b"modules", b"worktrees"))
    others = {name: trees.update(entry, heavy) for name, entry in git_dirs.items()}
    fresh = trees.entries(without_project(trees))
    fresh |= {PROJECT: trees.get(root, PROJECT) or EMPTY, TMP: trees.update(fresh[TMP], others)}
    start = trees.update(root, fresh)
    given = {"well_known": os.fsdecode(b" ".join(sorted(WELL_KNOWN))), **(variables or {})}
    texts = [files("shepherd.git").joinpath(f"scripts/{name}.sh").read_text() for name in ("common", script)]
    command = "\n".join([*(f"{name}={shlex.quote(value)}" for name, value in given.items()), *texts])
    sandbox = (await session.backends.get(start.ref)).sandbox()
    try:
        nearby = [session.last_import, *(branch.head.snapshot for branch in session.live.values())]
        done = await sandbox.run(
            State(start.ref, start.tree), lambda: filter(None, nearby), Job(command, _TIMEOUT, stdin)
        )
    finally:
        await sandbox.stop()
    if done.exit_code:
        reason = done.stderr.decode(errors="replace").strip()[-500:]
        raise ShepherdError(
            f"Git failed on the branch's repository, so nothing was changed: {reason}\n"
            "Mend it with `shepherd shell`, or revert the step that broke it."
        )
    return trees.root(done.state.snapshot), done.stdout.decode(errors="replace")
