"""Taking the checkpoints of one sandbox, each while its processes are held."""

from __future__ import annotations

import os
from contextlib import ExitStack

from shepherd.sandbox.checkpoint import abi, archive, credentials, descriptors, procfs, ranges, timers, tree
from shepherd.sandbox.checkpoint.abi import KCMP
from shepherd.sandbox.checkpoint.blobs import BlobSaver
from shepherd.sandbox.checkpoint.headroom import more_descriptors
from shepherd.sandbox.checkpoint.objects.context import PausedCommand, Saving
from shepherd.sandbox.checkpoint.paths import Paths
from shepherd.sandbox.checkpoint.process import LiveProcess, Visit
from shepherd.sandbox.checkpoint.refusal import Blame, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.freezer import Freezer
    from shepherd.sandbox.checkpoint.objects.inotify import Watched
    from shepherd.sandbox.checkpoint.records import Checkpoint, Command, Member
    from shepherd.sandbox.checkpoint.tracee import Tracee

DIRECTORY = f"cache/{archive.DIRECTORY}"
"""As the helper reaches it, from its own directory."""
_LONGEST_CHAIN = 200


def spread(refused: dict[str, str], joined: list[list[int]]) -> None:
    """A pipeline starts again as a whole, so none of its stages can be kept alone."""
    while more := {
        str(top): "it shares a pipe with a process that could not be kept"
        for tops in joined
        if any(str(each) in refused for each in tops)
        for top in tops
        if str(top) not in refused
    }:
        refused |= more


class Chain:
    """The latest checkpoint of a sandbox, and the files that it rests on."""

    def __init__(self, name: str, fd: int, depth: int, size: int) -> None:
        """`fd` keeps the file in the cache. `depth` counts the files under it, and `size` the chain's page bytes."""
        self.name, self.fd, self.depth, self.size = name, fd, depth, size

    @property
    def exists(self) -> bool:
        return os.fstat(self.fd).st_nlink > 0


class Saver:
    def __init__(self, freezer: Freezer, host: str, limit: int) -> None:
        """`limit` is the most bytes that one checkpoint may hold."""
        self.helper = credentials.Helper()
        self.paths = Paths(self.helper)
        self.watched: Watched = {}
        self.may_have_landlock = False
        self.live: dict[int, LiveProcess] = {}
        self.chain: Chain | None = None
        self._freezer, self._host, self._limit = freezer, host, limit
        self._latest: Checkpoint | None = None
        self._hashes: dict[str, dict[tuple[int, int], int]] = {}

    def save(self, writer: archive.Writer, outputs: set[str], command: PausedCommand | None) -> None:
        """`outputs` are the pipes that the helper drains. `command` is the one under way, if any."""
        try:
            with Blame(0), more_descriptors(), ExitStack() as stack:
                attempt = _Attempt(self, self._freezer, outputs, command, stack)
                if self.chain is None or not self.chain.exists:
                    self._forget_chain()
                has_run = attempt.find_changed(self._latest)
                checkpoint = attempt.describe(self._host)
                if self.chain and not has_run and _essence(checkpoint) == _essence(self._latest):
                    writer.become_link(self.chain.name)
                else:
                    self._write(writer, checkpoint, attempt)
        except Refusal as refusal:  # The command and its processes are worth more than the checkpoint.
            self.reset()
            writer.give_up(str(refusal))

    def _forget_chain(self) -> None:
        if self.chain is not None:
            os.close(self.chain.fd)
        self.chain = self._latest = None

    def reset(self) -> None:
        """No process is left."""
        self._forget_chain()
        while self.live:
            self.live.popitem()[1].pages.close()

    def _write(self, writer: archive.Writer, checkpoint: Checkpoint, attempt: _Attempt) -> None:
        kept = {int(pid): self.live[int(pid)].pages for pid in checkpoint["processes"]}
        whole = sum(ranges.size(each.present) for each in kept.values())
        whole += sum(ranges.size(blob["pages"]) for blob in checkpoint["blobs"].values())
        # Once half of the chain is out of date, a whole image is cheaper to load, and frees the older files.
        chain = (
            self.chain
            if self.chain and self.chain.size < 2 * whole and self.chain.depth < _LONGEST_CHAIN
            else None
        )
        if whole > self._limit:
            raise Refusal("its memory is too large for the cache; raise SHEPHERD_CACHE_LIMIT")
        for pid, pages in kept.items():
            if unsaved := pages.unsaved if chain else pages.present:
                writer.add(str(pid), unsaved, attempt.visits[pid].memory.read_into)
            pages.unsaved = []
        for key, hashes in attempt.hashes.items():
            earlier = self._hashes.get(key, {}) if chain else {}
            changed = ranges.union(chunk for chunk, value in hashes.items() if earlier.get(chunk) != value)
            writer.add(key, changed, attempt.blobs.sources[key].read_into)
        writer.finish(checkpoint, chain.name if chain else "")
        self._forget_chain()
        depth, size = (chain.depth + 1, chain.size + writer.page_bytes) if chain else (0, writer.page_bytes)
        self.chain, self._latest, self._hashes = (
            Chain(writer.name, writer.detach(), depth, size),
            checkpoint,
            attempt.hashes,
        )


def _essence(checkpoint: Checkpoint | None) -> object:
    """All but what time alone changes. An older checkpoint's timers agree with its own clocks."""
    if checkpoint is None:
        return None
    files = [{**each, "time_left": None} for each in checkpoint["files"]]
    return {**checkpoint, "clocks": None, "last_pid": None, "files": files}


class _Attempt:
    """One description of the held processes. A refusal leaves out a top process with all that descend from it."""

    def __init__(
        self,
        saver: Saver,
        freezer: Freezer,
        outputs: set[str],
        command: PausedCommand | None,
        stack: ExitStack,
    ) -> None:
        self._saver, self._freezer, self._stack = saver, freezer, stack
        self.blobs = BlobSaver(self._defer)
        self.hashes: dict[str, dict[tuple[int, int], int]] = {}
        self.visits: dict[int, Visit] = {}
        self._saving = Saving(saver.paths, self.blobs, outputs, saver.watched, command)
        self._refused: dict[str, str] = {}
        self._changed: set[int] = set()
        members = []
        for pid in procfs.numbers(""):
            try:
                members += [tree.member(pid)] if pid != tree.INIT else []
            except OSError:  # It was not held, and has ended.
                continue
        members = [
            each
            for each in members
            if each["status"] is None or each["parent"] != tree.INIT or each["pid"] in freezer.held
        ]
        self._tree, self._tops = tree.in_order(members)

    def _defer(self, action: Callable[[], object]) -> None:
        self._stack.callback(action)

    def _each(self, action: Callable[[Member], None]) -> None:
        for member in self._tree:
            pid, top = member["pid"], str(self._tops[str(member["pid"])])
            is_zombie = member["status"] is not None and not self._freezer.held.get(pid)
            if top not in self._refused and not is_zombie:
                try:
                    with Blame(pid):
                        action(member)
                except Refusal as refusal:
                    self._refused[top] = reason_for(member, int(top), refusal)

    def find_changed(self, latest: Checkpoint | None) -> bool:
        """Whether a process that the latest checkpoint kept has run, or a new one has come."""

        def visit(member: Member) -> None:
            pid = member["pid"]
            if why := self._freezer.escaped.get(
                pid, "" if self._freezer.held.get(pid) else "it could not be stopped"
            ):
                raise Refusal(why)
            self.visits[pid] = found = Visit(self._freezer.held[pid], self._saver.helper)
            self._defer(found.close)
            found.reveal()
            self._saving.links[pid] = descriptors.links_of(pid)
            if pid not in self._saver.live or not self._saver.live[pid].is_unchanged(found):
                self._changed.add(pid)

        self._each(visit)
        refused = latest["refused"] if latest else {}
        return any(str(self._tops[str(pid)]) not in refused for pid in self._changed)

    def _check_thread(self, thread: Tracee) -> None:
        if self._saver.may_have_landlock:
            credentials.check_landlock(thread)

    def describe(self, host: str) -> Checkpoint:
        saver, files = self._saver, descriptors.Saver(self._saving)

        def save_process(member: Member) -> None:
            pid, parent = member["pid"], member["parent"]
            if pid in self._changed:
                if parent != tree.INIT and any(
                    abi.is_shared(kind, pid, parent) for kind in (KCMP.VM, KCMP.FILES, KCMP.FS)
                ):
                    raise Refusal("it shares its memory, descriptors or directory with its parent")
                live = saver.live.setdefault(pid, LiveProcess(saver.paths))
                live.save(self.visits[pid], saver.helper, self._check_thread)
            files.add(pid, self.visits[pid].pidfd)

        clocks, paused = timers.read_clocks(), self._saving.command
        command: Command | None = None
        try:
            with Blame(0):
                self.blobs.add_sandbox_wide()
                self._each(save_process)
                self._each(
                    lambda member: saver.live[member["pid"]].add_blobs(self.visits[member["pid"]], self.blobs)
                )
                blobs, self.hashes = self.blobs.describe()
                if paused is not None:
                    ends = {name: files.add_own(fd) for name, fd in paused.ends.items()}
                    command = {"pid": paused.pid, "ends": ends, "state": paused.state}
        except Refusal as refusal:
            self._refused = dict.fromkeys(map(str, self._tops.values()), str(refusal))
            blobs, self.hashes = {}, {}
        joined = self._joined()
        spread(self._refused, joined)
        kept = {pid for pid in self.visits if str(self._tops[str(pid)]) not in self._refused}
        for pid in saver.live.keys() - kept:
            saver.live.pop(pid).pages.close()
        return {
            "host": host,
            "clocks": clocks,
            "last_pid": int(procfs.read("sys/kernel/ns_last_pid")),
            "tree": self._tree,
            "tops": self._tops,
            "joined": joined,
            "refused": self._refused,
            "processes": {str(pid): record for pid in sorted(kept) if (record := saver.live[pid].record)},
            "descriptors": {str(pid): files.tables[str(pid)] for pid in sorted(kept)},
            "files": files.files,
            "blobs": blobs,
            "command": command,
        }

    def _joined(self) -> list[list[int]]:
        holders: dict[str, set[int]] = {}
        for pid, links in self._saving.links.items():
            for link in links.values():
                if link.startswith("pipe:") and link not in self._saving.outputs:
                    holders.setdefault(link, set()).add(self._tops[str(pid)])
        return sorted(sorted(tops) for tops in holders.values() if len(tops) > 1)


def reason_for(member: Member, top: int, refusal: Refusal) -> str:
    return str(refusal) if member["pid"] == top else f"{refusal} (its child {member['name']})"
