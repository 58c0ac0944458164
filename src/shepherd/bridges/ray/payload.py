"""Values on their way to another node, with the commits that they hold and the user's modules that they need."""

from __future__ import annotations

import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from functools import cache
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
from shepherd.runtime.tool import Tool
from shepherd.trace import codec
from shepherd.trace.commits import Commit
from shepherd.trace.exchange.transfer import Name, name_of
from shepherd.trace.layout import is_within
from shepherd.trace.storage.objects import digest

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), shepherd.__path__[0])


class Payload(NamedTuple):
    """A pickled value, with the names of the commits and the code that it refers to."""

    data: bytes
    commits: list[Name]
    files: dict[str, str]
    """The sender's path of each task's and tool's file, by its ref."""
    modules: dict[str, tuple[str, bytes]]
    """For each of the user's modules, by the sender's path: its path below its import root, and its source."""


def _user_file(module: object) -> str | None:
    file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
    return os.path.abspath(file) if isinstance(file, str) and _is_users(file) else None


@cache  # Each job looks at every module that has been imported.
def _is_users(file: str) -> bool:
    is_installed = "site-packages" in file or any(is_within(file, place) for place in _INSTALLED)
    return file.endswith(".py") and not is_installed


def _import_root(file: str, name: str) -> str:
    """The directory from which the module is imported by that name."""
    levels = name.count(".") + (2 if file.endswith("/__init__.py") else 1)
    for _ in range(levels):
        file = os.path.dirname(file)
    return file


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.commits: list[Name] = []
        self.files: dict[str, str] = {}
        self.import_roots: set[str] = set()

    def code(self, definition: Definition) -> str:
        self.files[definition.ref] = definition.file
        if definition.file and not any(is_within(definition.file, place) for place in _INSTALLED):
            self.import_roots.add(_import_root(definition.file, definition.ref.partition(":")[0]))
        return definition.ref

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Commit):
            self.commits.append(name_of(value))
            return "commit", name_of(value)
        if isinstance(value, Task):
            return "task", value._code(self), value.arguments, value.settings
        if isinstance(value, Tool):
            return "tool", {"ref": self.code(value)}
        if isinstance(value, Scope):
            raise InvalidValue("A scope cannot go to another node.", hint="Pass its head, and fork that.")
        name = value.__module__ if isinstance(value, type | FunctionType) else "__main__"
        if name != "__main__" and (file := _user_file(sys.modules.get(name))):
            self.import_roots.add(_import_root(file, name))
        return None


def _user_modules(packer: _Packer) -> dict[str, tuple[str, bytes]]:
    """Every module that this process has imported from the same import roots as the pickled code."""
    names = {file: ref.partition(":")[0] for ref, file in packer.files.items() if file}
    names |= {
        path: name
        for name, each in list(sys.modules.items())
        if (path := _user_file(each)) and path not in names
    }
    modules = {}
    for path, name in names.items():
        root = _import_root(path, name)
        if name != "__main__" and root in packer.import_roots:
            with open(path, "rb") as source:
                modules[path] = os.path.relpath(path, root), source.read()
    return modules


def pack(value: object, *, modules: bool) -> Payload:
    """Pickle a value for another node. With `modules`, the source of the user's modules goes with it."""
    file = BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InvalidValue(
            f"A value cannot go to another node ({error}).", hint="Give one that pickle can take."
        ) from error
    sources = _user_modules(packer) if modules else {}
    return Payload(file.getvalue(), packer.commits, packer.files, sources)


def install(payload: Payload, directory: str) -> dict[str, str]:
    """Write the payload's modules under `directory` and make them importable. Returns its `files` on this node."""
    top = os.path.join(directory, digest(codec.encode(sorted(payload.modules.values()))).hex()[:16])
    if payload.modules and top not in sys.path:
        for relative, source in payload.modules.values():
            path = os.path.join(top, relative)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(source)
        sys.path.insert(0, top)
    sent = {ref: payload.modules.get(file) for ref, file in payload.files.items()}
    return {ref: os.path.join(top, module[0]) if module else "" for ref, module in sent.items()}


def unpack(payload: Payload, find: Callable[[Name], Commit], files: Mapping[str, str]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> object:
            kind, what, *rest = reference
            if kind == "commit":
                return find(what)
            found = find_code(what, files, LOADERS)
            return found.with_arguments(rest[0]).options(**rest[1]) if isinstance(found, Task) else found

    return Unpacker(BytesIO(payload.data)).load()
