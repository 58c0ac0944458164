"""Tasks, tools and scopes as recorded values.

Code is recorded by name. A scope is recorded by a handle: the position of the fork that made it, or its place
among the run's arguments. When a body is replayed, a handle gets a branch again only once it is really used.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from shepherd.engine import code
from shepherd.engine.code import Definition
from shepherd.engine.options import Options
from shepherd.errors import ModelError, ShepherdError
from shepherd.models import registry
from shepherd.models.protocol import Reply, Request
from shepherd.runtime import values
from shepherd.trace.commits import FOREIGN, Commit
from shepherd.trace.events import Event, Observed, ScopeIntent

if TYPE_CHECKING:
    from shepherd.engine.run import Run
    from shepherd.runtime.scope import Scope
    from shepherd.workspace.branch import LiveBranch
    from shepherd.workspace.policy import ScopePolicy

SELF, OUTER = "self", "outer"


def find_code(reference: Mapping[str, Any], files: Mapping[str, str]) -> Definition:
    """The task or tool behind a reference: rebuilt if the trace holds it whole, else found by name."""
    if "definition" in reference:
        from shepherd.runtime.defined import DefinedTask

        return DefinedTask(*reference["definition"])
    if "source" in reference:
        from shepherd.runtime.isolated.task import load_task

        return load_task(reference["source"], reference["ref"])
    if FOREIGN.keys() <= files.keys() and reference["ref"] not in files:
        return code.already_loaded(reference["ref"])
    return code.find(reference["ref"], files.get(reference["ref"], ""))


class References:
    """The scopes that one run knows."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._scopes: dict[str, Scope] = {}
        self._handles: dict[Scope, str] = {}
        self._heads: dict[str, int | None] = {}
        """Where the run last saw each scope; None once it has discarded it."""

    def handle(self, scope: Scope) -> str:
        """A scope that the body reaches through a closure is `outer`: its code finds it again by itself."""
        return SELF if scope._attached is self._run.branch else self._handles.get(scope, OUTER)

    def bind(self, handle: str, scope: Scope) -> Scope:
        self._scopes[handle], self._handles[scope] = scope, handle
        return scope

    def _key(self, handle: str) -> str:
        return f"{self._run.root}/{handle}"

    def link(self, handle: str, branch: LiveBranch) -> None:
        branch.store.refs.link(self._run.branch.id, self._key(handle), branch.id)

    def linked(self, handle: str, policy: ScopePolicy) -> LiveBranch | None:
        """The branch behind a handle, if this very branch made it and has not been reverted since."""
        owner = self._run.branch
        row = owner.store.refs.linked(owner.id, self._key(handle))
        return owner.session.attach(row, policy) if row else None

    def saw(self, asked: Event, commit: Commit) -> None:
        if isinstance(asked, ScopeIntent | Observed) and commit.other_seq is not None:
            op = asked.op if isinstance(asked, ScopeIntent) else ""
            self._heads[asked.at if op == "fork" else asked.scope] = (
                None if op == "discard" else commit.other_seq
            )

    def scope(self, handle: str, policy: ScopePolicy | None = None, head: int | None = None) -> Scope:
        """The scope behind a recorded handle: the same branch for a resumed run, a fresh fork for any other."""
        from shepherd.runtime.scope import Scope

        owner = self._run.branch
        if handle == SELF:
            return owner.scope
        if handle in self._scopes:
            return self._scopes[handle]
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
            branch = owner.session.create(None, owner.store.graph.get(seq), own, parent=owner.name)
            self.link(handle, branch)
            return branch

        return self.bind(handle, Scope(owner.session, own, attach))

    @contextmanager
    def table(
        self, objects: Sequence[values.Handle] = (), info: Mapping[str, Any] = {}, *, foreign: bool = False
    ) -> Iterator[ReferenceCodec]:
        """Within this block, values may hold tasks, tools and scopes. `foreign` ones come from another run."""
        token = values.handles.set(table := ReferenceCodec(self._run, list(objects), info, foreign))
        try:
            yield table
        finally:
            values.handles.reset(token)


class ReferenceCodec:
    """The objects behind the references in one event. Those not at hand are found by name or handle."""

    def __init__(
        self, run: Run, objects: list[values.Handle], info: Mapping[str, Any], foreign: bool
    ) -> None:
        self._foreign = foreign
        self.objects = objects
        self.files: dict[str, str] = dict(info.get("files", {}))
        self.arguments: dict[str, Scope] = {}
        self._scopes: dict[str, Scope] = {}
        self._run = run
        self._heads: Mapping[str, int] = info.get("scopes", {})

    def info(self) -> dict[str, Any]:
        """What finds the objects again in another process. It depends on the machine, so it is not hashed."""
        heads = {handle: scope._branch.head.seq for handle, scope in self._scopes.items() if scope._attached}
        return {name: value for name, value in (("files", self.files), ("scopes", heads)) if value}

    def refer(self, value: values.Handle) -> dict[str, Any]:
        if value not in self.objects:
            self.objects.append(value)
        return {**value._reference(self), "n": self.objects.index(value)}

    def scope_handle(self, scope: Scope) -> str:
        handle = self._run.references.handle(scope)
        if handle == OUTER and not self._run.root:
            handle = f"arg{len(self.arguments)}"
            self.arguments[handle] = self._run.references.bind(handle, scope)
        self._scopes[handle] = scope
        return handle

    def code(self, definition: Definition) -> str:
        # Shepherd's own code is found by name, wherever a later release is installed.
        if definition.file and not definition.ref.startswith("shepherd."):
            self.files[definition.ref] = definition.file
        return definition.ref

    def follow(self, reference: dict[str, Any]) -> values.Handle:
        kind, number = reference["$handle"], reference.get("n", -1)
        at_hand: values.Handle | None = self.objects[number] if 0 <= number < len(self.objects) else None
        # A scope among a resumed run's arguments goes by its handle: the object belongs to the original run.
        if kind == "scope" and (at_hand is None or reference["scope"] in self._heads):
            handle, head = reference["scope"], self._heads.get(reference["scope"])
            return self._run.references.scope(f"{handle}@{head}" if self._foreign else handle, head=head)
        if at_hand is not None:
            return at_hand
        from shepherd.runtime.task import Task

        found = self.find(reference)
        if isinstance(found, Task):
            bound = {
                name: found.signature.parameters[name].decode(v) for name, v in reference["args"].items()
            }
            return found.with_arguments(bound).options(**self.decode_options(reference["options"]))
        assert isinstance(found, values.Handle)
        return found

    def find(self, reference: Mapping[str, Any]) -> Definition:
        return find_code(reference, self.files)

    def encode_options(self, options: Options) -> dict[str, Any]:
        data: dict[str, Any] = dict(sorted(options.items()))
        if not isinstance(model := options.get("model", ""), str):
            data["model"] = {"object": registry.name_of(model)}
        if examples := options.get("examples"):
            data["examples"] = [list(pair) for pair in examples]
        if tools := options.get("tools"):
            data["tools"] = [self.refer(tool) for tool in tools]
        return data

    def decode_options(self, data: Mapping[str, Any]) -> Options:
        options: Any = dict(data)
        if isinstance(model := data.get("model"), dict):
            present = self._run.branch.policy.model
            options["model"] = (
                present if registry.name_of(present) == model["object"] else _Absent(model["object"])
            )
        if "tools" in data:
            options["tools"] = [self.follow(tool) for tool in data["tools"]]
        return cast(Options, options)


class _Absent:
    """Stands in for a model that was an object in another process, for as long as it is only replayed."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def complete(self, request: Request) -> Reply:
        raise ModelError(
            f"The task's model, {self.name}, was a Python object, which a trace cannot hold.",
            hint="Supply it again: scope.resume(task.options(model=...)).",
        )
