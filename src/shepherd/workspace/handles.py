"""The scopes that one run knows, each by a handle: the position of its fork, or its place among the arguments.

When a body is replayed, a handle gets a branch again only once it is really used.
"""

from __future__ import annotations

from collections.abc import Callable

from shepherd.errors import ShepherdError
from shepherd.trace.commits import Commit
from shepherd.trace.events import Event, Observed, ScopeIntent
from shepherd.workspace.branch import BranchRef, LiveBranch
from shepherd.workspace.policy import ScopePolicy

SELF, OUTER = "self", "outer"


class ScopeHandles:
    def __init__(self, owner: LiveBranch, root: Callable[[], str]) -> None:
        """`root` gives the position of the run, once it has one."""
        self.owner = owner
        self.root = root
        self._refs: dict[str, BranchRef] = {}
        self._handles: dict[BranchRef, str] = {}
        self._heads: dict[str, int | None] = {}
        """Where the run last saw each scope; None once it has discarded it."""
        self._starts: dict[str, int] = {}
        """Where each of the run's own forks began. A fresh fork of one has to give the same `diff()`."""

    def handle(self, ref: BranchRef) -> str:
        """A scope that the body reaches through a closure is `outer`: its code finds it again by itself."""
        return SELF if ref.attached is self.owner else self._handles.get(ref, OUTER)

    def bind(self, handle: str, ref: BranchRef) -> BranchRef:
        self._refs[handle], self._handles[ref] = ref, handle
        return ref

    def link(self, handle: str, branch: LiveBranch) -> None:
        branch.store.refs.link(self.owner.id, f"{self.root()}/{handle}", branch.id)

    def linked(self, handle: str, policy: ScopePolicy) -> LiveBranch | None:
        """The branch behind a handle, if this very branch made it and has not been reverted since."""
        row = self.owner.store.refs.linked(self.owner.id, f"{self.root()}/{handle}")
        return self.owner.session.attach(row, policy) if row else None

    def track_head(self, asked: Event, commit: Commit) -> None:
        if not isinstance(asked, ScopeIntent | Observed) or (seen := commit.other_seq) is None:
            return
        match asked:
            case ScopeIntent(op="fork"):
                self._starts[asked.at] = self._heads[asked.at] = seen
            case ScopeIntent(op="discard"):
                self._heads[asked.scope] = None
            case ScopeIntent(op="watch"):  # A watcher lags behind what the run has seen by other means.
                if (known := self._heads.get(asked.scope, seen)) is not None:
                    self._heads[asked.scope] = max(known, seen)
            case _:
                self._heads[asked.scope] = seen

    def ref(self, handle: str, policy: ScopePolicy | None = None, head: int | None = None) -> BranchRef:
        """What a recorded handle stands for: the same branch for a resumed run, a fresh fork for any other."""
        owner = self.owner
        if handle == SELF:
            return owner.ref
        if handle in self._refs:
            return self._refs[handle]
        if head is not None:
            self._heads[handle] = head
        own = policy or owner.policy.fork(None)

        def attach() -> LiveBranch:
            if (branch := self.linked(handle, own)) is not None:
                return branch
            if (seq := self._heads.get(handle)) is None:
                raise ShepherdError(
                    "That scope was discarded, or belonged to another run.", hint="Fork a new one."
                )
            graph = owner.store.graph
            branch = owner.session.create(
                None, graph.get(self._starts.get(handle, seq)), own, parent=owner.name
            )
            branch.move(graph.get(seq), remember=False)
            self.link(handle, branch)
            return branch

        return self.bind(handle, BranchRef(owner.session, own, attach))
