"""What crosses between a loaded task and its host besides JSON: values that are copied, and objects that are lent."""

from __future__ import annotations

import base64
import dataclasses
import inspect
import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Literal, get_args

import msgspec

from shepherd.engine.interception import Answer, Deny, Rewrite
from shepherd.runtime import values
from shepherd.runtime.compensation import UndoReport
from shepherd.runtime.merging import MergeReport
from shepherd.runtime.scope import Replayed, Scope
from shepherd.runtime.watching import Watch
from shepherd.trace.commits import Commit
from shepherd.trace.events import AnyEvent
from shepherd.trace.history import Divergence
from shepherd.trace.merging.diff import Change, Diff
from shepherd.trace.messages import Message, Usage
from shepherd.trace.turns import Turn
from shepherd.workspace.budget import Budget

Access = Literal["value", "method", "async"]


def _members(kind: type, names: Iterable[str]) -> dict[str, Access]:
    found = {name: getattr(kind, name, None) for name in names}
    return {
        name: "async"
        if inspect.iscoroutinefunction(each)
        else "method"
        if inspect.isfunction(each)
        else "value"
        for name, each in found.items()
    }


COMMIT_FIELDS = ("id", "index", "parents", "tree", "seq", "event")
"""These come with a commit, so that reading a log takes one request."""
LENT: dict[type, dict[str, Access]] = {
    kind: _members(kind, names)
    for kind, names in {
        Scope: [name for name in vars(Scope) if not name.startswith("_")],
        Commit: ["time", "usage", "annotations", "read", "diff"],
        Diff: ["changes", "paths", "own", "own_paths", "patch", "__len__", "__contains__", "__str__"],
        Watch: ["__aiter__", "__anext__"],
        Budget: ["spent", "exceeded", "__enter__", "__exit__"],
        AbstractContextManager: ["__enter__", "__exit__"],
        AbstractAsyncContextManager: ["__aenter__", "__aexit__"],
    }.items()
}
"""The host's objects that a guest can hold, and all that it can use of each."""

_STRUCTS = (Message, Usage, Change, MergeReport, UndoReport)
_RECORDS = (Deny, Rewrite, Answer, Replayed, Divergence, Turn)
_COPIED: dict[str, Any] = {kind.__name__: kind for kind in (*get_args(AnyEvent), *_STRUCTS, *_RECORDS)}


class Marshaller:
    """A subclass says how its tasks, tools, scopes, lent objects and functions cross."""

    def refer(self, value: Any) -> dict[str, Any]:
        raise NotImplementedError

    def follow(self, reference: dict[str, Any]) -> Any:
        raise NotImplementedError

    def crosses_by_reference(self, value: object) -> bool:
        raise NotImplementedError

    def check(self, copied: object) -> None:
        """Raise if the other end may not send this."""

    def pack(self, value: object) -> Any:
        """An argument or result as JSON, for the other end to read by its own annotation."""
        from pydantic_core import to_jsonable_python

        def other(each: object) -> object:
            return (
                values.marked(self.refer(each))
                if isinstance(each, values.Handle)
                else msgspec.to_builtins(each)
            )

        if isinstance(value, str):
            return value
        return values.stored(to_jsonable_python(value, bytes_mode="base64", fallback=other))

    def unpack(self, data: Any) -> Any:
        return values.revive(values.parsed(data), self)

    def marshal(self, value: Any) -> list[Any]:
        """A value with its type, for where there is no annotation to read it by."""
        if (name := type(value).__name__) in _COPIED and type(value) is _COPIED[name]:
            if isinstance(value, msgspec.Struct):
                return ["struct", name, msgspec.to_builtins(value)]
            fields = vars(value).values() if dataclasses.is_dataclass(value) else value
            return ["record", name, [self.marshal(each) for each in fields]]
        if self.crosses_by_reference(value):
            return ["reference", self.refer(value)]
        if isinstance(value, bytes | bytearray | memoryview):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, list | tuple | set | frozenset):
            return ["list", [self.marshal(each) for each in value]]
        if isinstance(value, dict):
            return ["dict", {key: self.marshal(each) for key, each in value.items()}]
        return ["json", self.pack(os.fsdecode(value) if isinstance(value, os.PathLike) else value)]

    def unmarshal(self, data: Any) -> Any:
        match data:
            case ["struct", name, dict(fields)]:
                self.check(value := msgspec.convert(fields, _COPIED[name]))
                return value
            case ["record", name, list(fields)] if not issubclass(_COPIED[name], msgspec.Struct):
                return _COPIED[name](*map(self.unmarshal, fields))
            case ["reference", dict(reference)]:
                return self.follow(reference)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["list", items]:
                return [self.unmarshal(each) for each in items]
            case ["dict", dict(items)]:
                return {key: self.unmarshal(each) for key, each in items.items()}
            case _:
                return self.unpack(data[1])
