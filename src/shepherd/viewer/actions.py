"""What a user can do from the page. A change to files is first shown as a diff, and made only if that still holds."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from shepherd.errors import BranchBusy, InvalidValue, ShepherdError, explained
from shepherd.models.registry import ModelLike
from shepherd.presentation.overview import last_task
from shepherd.presentation.summary import call
from shepherd.runtime import directory, merging
from shepherd.runtime.leases import BranchLeases
from shepherd.runtime.resume import has_follow_up
from shepherd.runtime.scope import scope_of
from shepherd.sandbox.threads import in_thread
from shepherd.trace import codec
from shepherd.trace.commits import Commit
from shepherd.trace.directory.apply import Source
from shepherd.trace.merging.diff import Diff
from shepherd.trace.merging.merge import Merged
from shepherd.trace.storage.objects import digest
from shepherd.viewer.details import diff_data
from shepherd.viewer.outline import Json


class Actions:
    def __init__(self, leases: BranchLeases, model: ModelLike | None = None) -> None:
        """`model` is for the branches that have none of their own."""
        self._leases, self._store, self._model = leases, leases.store, model
        self._running: dict[str, asyncio.Task[None]] = {}
        self._errors: dict[str, str] = {}

    def jobs(self) -> Json:
        return {"running": list(self._running), "errors": dict(self._errors)}

    async def close(self) -> None:
        for name in list(self._running):
            await self.stop(name)

    async def fork(self, seq: int, branch: str | None, name: str, note: str, model: str, run: bool) -> Json:
        """`branch` is the one on which the user found the commit, and whose model the fork takes."""
        commit = self._store.graph.get(seq)
        ref: Commit | str = commit
        with suppress(ShepherdError):
            place = f"{branch}@{commit.index}"
            if self._store.commit(place).seq == seq:
                ref = place
        made = await self._leases.fork(ref, name.strip() or None, model.strip() or None, note.strip() or None)
        unfinished = last_task(self._store, made.head.seq)[1] in ("unfinished", "failed")
        unfinished = unfinished or has_follow_up(made)
        if run and unfinished:
            await self.resume(made.name)
        return {"branch": made.name, "unfinished": unfinished}

    async def resume(self, branch: str) -> Json:
        async def work() -> None:
            try:
                async with self._leases.branch(branch) as live:
                    live.policy.model = live.policy.model or self._model
                    await scope_of(live).resume()
            except Exception as error:
                self._errors[branch] = explained(error)

        self._check_idle(branch)
        self._errors.pop(branch, None)
        task = asyncio.create_task(work())
        self._running[branch] = task
        task.add_done_callback(lambda _: self._running.pop(branch, None))
        return {}

    async def stop(self, branch: str) -> Json:
        if (task := self._running.get(branch)) is not None:
            task.cancel()
            await asyncio.wait([task])
        return {}

    def _check_idle(self, branch: str) -> None:
        if branch in self._running:
            raise BranchBusy(f"{branch} is running.", hint="Stop it, or wait for its end.")

    def _source(self, commit: Commit, branch: str) -> Source:
        return Source(commit, self._store.refs.get(branch))

    async def preview(self, action: str, seq: int, branch: str) -> Json:
        """What an action would change. `branch` is the one to be reverted, merged into or applied.

        The reply's `seal` is a digest of that change, which `confirm` checks before it acts.
        """
        graph, source = self._store.graph, self._store.graph.get(seq)
        if action == "apply":
            before, merged, *_ = await directory.preview(self._leases.session, self._source(source, branch))
        elif action in ("merge", "revert"):
            head = graph.get(self._store.branch(branch).head)
            before, merged = head.root, Merged(source.root)
            if action == "merge":
                found = await in_thread(lambda _: merging.merged_into(self._store, head, source))
                merged = found[0] if found else Merged(before)
        else:
            raise InvalidValue(f"There is no action {action}.", hint="Use revert, merge or apply.")

        def describe(_: object) -> Json:
            diff = Diff(graph.trees, before, merged.root)
            changes = [
                (each.path, *(side and side.identity() for side in (each.old, each.new))) for each in diff.own
            ]
            seal = digest(codec.encode(changes)).hex()
            return {
                "diff": diff_data(diff),
                "conflicts": merged.conflicts,
                "left_out": merged.kept[:50],
                "seal": seal,
            }

        return await in_thread(describe)

    async def confirm(self, action: str, seq: int, branch: str, seal: str) -> Json:
        if action != "apply":
            self._check_idle(branch)
        if (await self.preview(action, seq, branch))["seal"] != seal:
            raise ShepherdError(
                "The files have changed since that diff was made, so nothing was done.", hint="Look again."
            )
        source = self._store.graph.get(seq)
        if action == "apply":
            applied = self._source(source, branch)
            count = len((await directory.apply(self._leases.session, applied, directory.Options())).paths)
            name = applied.branch.name if applied.branch else source.id[:10]
            return {"done": f"Applied {count} changes. `shepherd apply {name} --undo` takes them back."}
        async with self._leases.branch(branch) as live:
            if action == "merge":
                return {
                    "done": f"Merged {len((await scope_of(live).merge(source)).paths)} changes into {branch}."
                }
            report = await scope_of(live).revert(source)
        lasting = [call(each.name, each.args) for each in (*report.irreversible, *report.failed)]
        undo = f"`shepherd revert {branch} {report.previous[:10]}` undoes that."
        not_undone = f" Not undone: {', '.join(lasting)}." if lasting else ""
        return {"done": f"Reverted {branch}. {undo}{not_undone}"}
