"""Making a fork, from outside a task or as one of its effects."""

from __future__ import annotations

from collections.abc import Sequence
from time import time_ns

from msgspec.structs import replace

from shepherd.engine.options import Options
from shepherd.engine.run import Step, current_context
from shepherd.errors import InvalidValue
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit, Graph, State
from shepherd.trace.events import Detached, Imported, ScopeIntent, ScopeOutcome
from shepherd.trace.store import Ref
from shepherd.workspace.branch import BranchRef, LiveBranch
from shepherd.workspace.handles import SELF


def ref_to_str(ref: Ref) -> str:
    return ref.id if isinstance(ref, Commit) else str(ref)


def own_commit(branch: LiveBranch, ref: Ref) -> Commit:
    """The commit that `ref` names. The id of one of the branch's former heads means that very execution."""
    commit = branch.store.commit(ref)
    if isinstance(ref, str) and commit.id.startswith(ref):
        former = map(branch.store.graph.get, reversed(branch.store.refs.reflog(branch.id)))
        return next((head for head in former if head == commit), commit)
    return commit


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


async def fork(
    parent: BranchRef,
    at: Ref | None,
    name: str | None,
    model: ModelLike | None,
    without: Sequence[str] | None,
    options: Options,
) -> BranchRef:
    session, policy = parent.session, parent.policy.fork(model)
    policy.options = {**policy.options, **options}

    def create(name: str | None, *, detach: bool) -> LiveBranch:
        if name is not None:
            check_name(name, numbered=True)
        head = parent.branch.head if at is None else session.store.commit(at)
        if without is not None:
            head = _orphan_commit(session.store.graph, head, without)
        elif detach:
            head = session.store.graph.append(head, Detached())
        session.anticipate(head)
        return session.create(name, head, policy, parent=parent.branch.name)

    if (context := current_context()) is None:
        return create(name, detach=False).ref
    handles = context.run.handles
    handle = handles.handle(parent)

    async def act(step: Step[ScopeIntent]) -> None:
        branch = handles.linked(step.at, policy) if step.resumed else None
        if branch is None:
            is_taken = context.run.is_repeat and name is not None and session.store.refs.get(name)
            branch = create(f"{name}-*" if is_taken else name, detach=at is None and handle == SELF)
            handles.link(step.at, branch)
        handles.bind(step.at, branch.ref)
        step.finish(ScopeOutcome(branch.head.id), info={"branch": branch.name}, other=branch.head)

    args = {"at": None if at is None else ref_to_str(at), "name": name, "without": without, **options}
    given = {key: value for key, value in args.items() if value is not None}
    step = await context.run.perform(
        context, ScopeIntent("fork", handle, given, registry.name_of(model)), act
    )
    return handles.ref(step.at, policy)
