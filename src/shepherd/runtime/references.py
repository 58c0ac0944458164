"""Tasks, tools and scopes as recorded values. Code is recorded by name, and a scope by its handle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

from shepherd.engine import code
from shepherd.engine.code import Definition
from shepherd.engine.options import Options
from shepherd.errors import ModelError
from shepherd.models import registry
from shepherd.models.protocol import Reply, Request
from shepherd.runtime import values
from shepherd.runtime.values import REFERENCE, Handle
from shepherd.trace.commits import FOREIGN
from shepherd.trace.info import Info
from shepherd.workspace.branch import BranchRef
from shepherd.workspace.handles import OUTER, ScopeHandles


def find_code(
    reference: Mapping[str, Any], files: Mapping[str, str], loaders: Mapping[str, Callable[..., Definition]]
) -> Definition:
    """The task or tool behind a reference: rebuilt if the trace holds it whole, else found by name."""
    for key in loaders.keys() & reference.keys():
        return loaders[key]({**reference, "file": files.get(reference["ref"], "")})
    if FOREIGN.keys() <= files.keys() and reference["ref"] not in files:
        return code.already_loaded(reference["ref"])
    return code.find(reference["ref"], files.get(reference["ref"], ""))


class ReferenceCodec:
    """Within its block, values may hold tasks, tools and scopes.

    `objects` are those that one event's references stand for. Any that are not at hand are found by name or handle,
    with the help of `info`. With `foreign`, the event is another run's.
    """

    def __init__(
        self,
        handles: ScopeHandles,
        objects: Sequence[Handle] = (),
        info: Info | None = None,
        *,
        foreign: bool = False,
    ) -> None:
        self.objects = list(objects)
        self.files = dict(info.get("files", {})) if info else {}
        self.arguments: dict[str, BranchRef] = {}
        self._handles = handles
        self._heads = info.get("scopes", {}) if info else {}
        self._foreign = foreign
        self._scopes: dict[str, BranchRef] = {}

    def __enter__(self) -> Self:
        self._token = values.handles.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        values.handles.reset(self._token)

    def info(self) -> Info:
        """What finds the objects again in another process. It depends on the machine, so it is not hashed."""
        info: Info = {"files": self.files} if self.files else {}
        if heads := {handle: ref.branch.head.seq for handle, ref in self._scopes.items() if ref.attached}:
            info["scopes"] = heads
        return info

    def refer(self, value: Handle) -> dict[str, Any]:
        if value not in self.objects:
            self.objects.append(value)
        return {**value._reference(self), "n": self.objects.index(value)}

    def scope_handle(self, ref: BranchRef) -> str:
        handle = self._handles.handle(ref)
        if handle == OUTER and not self._handles.root():
            handle = f"arg{len(self.arguments)}"
            self.arguments[handle] = self._handles.bind(handle, ref)
        self._scopes[handle] = ref
        return handle

    def code(self, definition: Definition) -> str:
        # Shepherd's own code is found by name, wherever a later release is installed.
        if definition.file and not definition.ref.startswith("shepherd."):
            self.files[definition.ref] = definition.file
        return definition.ref

    def follow(self, reference: dict[str, Any]) -> Handle:
        number = reference.get("n", -1)
        found = self.objects[number] if 0 <= number < len(self.objects) else None
        # A scope among a resumed run's arguments goes by its handle: the object belongs to the original run.
        if reference[REFERENCE] == "scope" and (found is None or reference["scope"] in self._heads):
            handle, head = reference["scope"], self._heads.get(reference["scope"])
            ref = self._handles.ref(f"{handle}@{head}" if self._foreign else handle, head=head)
            return cast(Handle, ref.session.loaders["scope"](ref))
        return found or cast(Handle, self.find(reference))._restored(reference, self)

    def find(self, reference: Mapping[str, Any]) -> Definition:
        return find_code(reference, self.files, self._handles.owner.session.loaders)

    def encode_options(self, options: Options) -> dict[str, Any]:
        data: dict[str, Any] = dict(sorted(options.items()))
        if not isinstance(model := options.get("model", ""), str):
            data["model"] = {"object": registry.name_of(model)}
        if examples := options.get("examples"):
            data["examples"] = [list(pair) for pair in examples]
        if tools := options.get("tools"):
            data["tools"] = [self.refer(cast(Handle, tool)) for tool in tools]
        return data

    def decode_options(self, data: Mapping[str, Any]) -> Options:
        options: Any = dict(data)
        if isinstance(model := data.get("model"), dict):
            present = self._handles.owner.policy.model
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
