"""Making a fork, from outside a task or as one of its effects."""

from __future__ import annotations

from collections.abc import Sequence
from time import time_ns
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shepherd.engine.run import Step
from shepherd.engine.scheduler import current_lane
from shepherd.errors import InvalidValue
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.runtime.references import SELF
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit, Graph, State
from shepherd.trace.events import Detached, Imported, Observed, ScopeIntent, ScopeOutcome
from shepherd.trace.store import Ref
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.policy import ScopePolicy

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope


def ref_to_str(ref: Ref) -> str:
    return ref.id if isinstance(ref, Commit) else str(ref)


def own_commit(branch: LiveBranch, ref: Ref) -> Commit:
    """The commit that `ref` names. The id of one of the branch's former heads means that very execution."""
    commit = branch.store.commit(ref)
    if isinstance(ref, str) and commit.id.startswith(ref):
        former = map(branch.store.graph.get, reversed(branch.store.refs.reflog(branch.id)))
        return next((head for head in former if head == commit), commit)
    return commit


def start_of(scope: Scope) -> tuple[Commit, Commit]:
    """The branch's first commit of its own making, and its head, as the caller may see them."""
    graph, context = scope._session.store.graph, current_lane.get()
    if context is None:
        return graph.get(scope._branch.start), scope.head
    # A forked body has another branch under it, so even its own start is recorded.
    seen = context.run.observe(
        context, Observed("start"), lambda: ((start := graph.get(scope._branch.start)).id, start)
    )
    assert seen.other_seq is not None
    return graph.get(seen.other_seq), scope.head


def _orphan_commit(graph: Graph, head: Commit, without: Sequence[str]) -> Commit:
    """The first commit of a new history, with the state of `head` less some paths."""
    top, first = replace(head.root, tree=head.state.tree), graph.ancestor(head.seq, 0)
    layout = graph.layout.of(graph.trees, top)
    for path in without:
        target, entry = layout.resolve(graph.trees, top, path)
        if len(parts := layout.locate(target) or ()) < 2:
            raise InvalidValue(
                f"A fork cannot go without {path}.", hint="Name files or directories inside it."
            )
        top = graph.trees.put(top, parts, None, time_ns()) if entry else top
    image = None if first.other_seq is None else graph.get(first.other_seq)
    event = Imported(tuple(without), getattr(first.event, "image", ""))
    return graph.append(None, event, State(top.ref, top.tree, head.shell), other=image)


def _create(
    parent: Scope,
    at: Ref | None,
    name: str | None,
    policy: ScopePolicy,
    without: Sequence[str] | None,
    *,
    detach: bool,
) -> LiveBranch:
    session = parent._session
    if name is not None:
        check_name(name, numbered=True)
    head = parent._branch.head if at is None else session.store.commit(at)
    if without is not None:
        head = _orphan_commit(session.store.graph, head, without)
    elif detach:
        head = session.store.graph.append(head, Detached())
    return session.create(name, head, policy, parent=parent._branch.name)


async def fork(
    parent: Scope, at: Ref | None, name: str | None, model: ModelLike | None, without: Sequence[str] | None
) -> Scope:
    policy = parent._controls.fork(model)
    if (context := current_lane.get()) is None:
        return _create(parent, at, name, policy, without, detach=False).scope
    references = context.run.references
    handle = references.handle(parent)

    async def act(step: Step) -> None:
        branch = references.linked(step.at, policy) if step.resumed else None
        if branch is None:
            branch = _create(parent, at, name, policy, without, detach=at is None and handle == SELF)
            references.link(step.at, branch)
        references.bind(step.at, branch.scope)
        step.finish(ScopeOutcome(branch.head.id), other=branch.head, branch=branch.name)

    args = {"at": None if at is None else ref_to_str(at), "name": name, "without": without}
    given = {key: value for key, value in args.items() if value is not None}
    step = await context.run.perform(
        context, ScopeIntent("fork", handle, given, registry.name_of(model)), act
    )
    return references.scope(step.at, policy)
