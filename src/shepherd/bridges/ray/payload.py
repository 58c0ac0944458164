"""Values on their way to another node, with the commits that they hold and the user's modules that they need."""

from __future__ import annotations

import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from io import BytesIO
from types import FunctionType
from typing import Any, NamedTuple

from ray import cloudpickle

import shepherd
from shepherd.engine.code import Definition
from shepherd.errors import InvalidValue
from shepherd.runtime.references import find_code
from shepherd.runtime.scope import Scope
from shepherd.runtime.session import LOADERS
from shepherd.runtime.task import Task
from shepherd.trace import codec
from shepherd.trace.commits import Commit
from shepherd.trace.exchange.transfer import Name, name_of
from shepherd.trace.layout import is_within
from shepherd.trace.storage.objects import digest

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), shepherd.__path__[0])


class Parcel(NamedTuple):
    data: bytes
    commits: list[Name]
    files: dict[str, str]
    """By their refs, the files of its tasks and tools, as the sender has them."""
    modules: dict[str, tuple[str, bytes]]
    """By its file, each module of the user's: its path from the top of its package, and its source."""


def _own_file(module: object) -> str | None:
    file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
    if not isinstance(file, str) or not file.endswith(".py") or "site-packages" in file:
        return None
    return None if any(is_within(file, place) for place in _INSTALLED) else os.path.abspath(file)


def _top(file: str, name: str) -> str:
    """The directory from which the module is imported by that name."""
    for _ in range(name.count(".") + 1 + file.endswith("/__init__.py")):
        file = os.path.dirname(file)
    return file


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.commits: list[Name] = []
        self.files: dict[str, str] = {}
        self.tops: set[str] = set()

    def code(self, definition: Definition) -> str:
        self.files[definition.ref] = definition.file
        if definition.file and not any(is_within(definition.file, place) for place in _INSTALLED):
            self.tops.add(_top(definition.file, definition.ref.partition(":")[0]))
        return definition.ref

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Commit):
            self.commits.append(name_of(value))
            return "commit", name_of(value)
        if isinstance(value, Task):
            return "task", value._code(self), value.arguments, value.settings
        if isinstance(value, Definition):
            return "tool", {"ref": self.code(value)}
        if isinstance(value, Scope):
            raise InvalidValue("A scope cannot go to another node.", hint="Pass its head, and fork that.")
        name = value.__module__ if isinstance(value, type | FunctionType) else "__main__"
        if name != "__main__" and (file := _own_file(sys.modules.get(name))):
            self.tops.add(_top(file, name))
        return None


def pack(value: object, *, modules: bool) -> Parcel:
    """With `modules`, all that this process has imported from beside the user's code goes too."""
    packer = _Packer(file := BytesIO())
    try:
        packer.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InvalidValue(
            f"A value cannot go to another node ({error}).", hint="Give one that pickle can take."
        ) from error
    sources = {}
    names = {file: ref.partition(":")[0] for ref, file in packer.files.items() if file}
    names |= {
        path: name
        for name, each in list(sys.modules.items())
        if (path := _own_file(each)) and path not in names
    }
    for path, name in names.items() if modules else ():
        if name != "__main__" and (top := _top(path, name)) in packer.tops:
            with open(path, "rb") as source:
                sources[path] = os.path.relpath(path, top), source.read()
    return Parcel(file.getvalue(), packer.commits, packer.files, sources)


def install(parcel: Parcel, directory: str) -> dict[str, str]:
    """Write its modules under `directory`, and make them importable. Gives `files` as they are here."""
    top = os.path.join(directory, digest(codec.encode(sorted(parcel.modules.values()))).hex()[:16])
    if parcel.modules and top not in sys.path:
        for relative, source in parcel.modules.values():
            os.makedirs(os.path.dirname(path := os.path.join(top, relative)), exist_ok=True)
            with open(path, "wb") as file:
                file.write(source)
        sys.path.insert(0, top)
    sent = {ref: parcel.modules.get(file) for ref, file in parcel.files.items()}
    return {ref: os.path.join(top, module[0]) if module else "" for ref, module in sent.items()}


def unpack(parcel: Parcel, find: Callable[[Name], Commit], files: Mapping[str, str]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> object:
            kind, what, *rest = reference
            if kind == "commit":
                return find(what)
            found = find_code(what, files, LOADERS)
            return found.with_arguments(rest[0]).options(**rest[1]) if isinstance(found, Task) else found

    return Unpacker(BytesIO(parcel.data)).load()
