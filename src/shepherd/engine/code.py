"""Naming the user's functions in the trace, and finding them again in another process."""

from __future__ import annotations

import codecs
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakSet

from shepherd.errors import InvalidValue, ShepherdError

D = TypeVar("D", bound="Definition")

_defined: WeakSet[Definition] = WeakSet()


def module_name(name: str) -> str:
    """A script goes by its file's name, so that it is the same module whether it is run or loaded."""
    if name != "__main__":
        return name
    main = sys.modules[name]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return os.path.splitext(os.path.basename(getattr(main, "__file__", name)))[0]


class Definition:
    """A task or tool, which the trace knows by `ref`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__
        self.ref = f"{module_name(function.__module__)}:{function.__qualname__}"
        file = getattr(sys.modules.get(function.__module__), "__file__", None)
        self.file = os.path.abspath(file) if file else ""
        self.__doc__ = function.__doc__
        self.__name__ = function.__name__

    def register(self) -> None:
        _defined.add(self)


def load_file(path: str, name: str | None = None) -> ModuleType:
    """Import a Python file, with its directory first on the path as if it were run."""
    path = os.path.abspath(path)
    for module in list(sys.modules.values()):
        if (
            file := vars(module).get("__file__") if isinstance(module, ModuleType) else None
        ) and os.path.abspath(file) == path:
            return module
    name = name or os.path.splitext(os.path.basename(path))[0]
    directory = path
    for _ in name.split("."):
        directory = os.path.dirname(directory)
    if directory not in sys.path:
        sys.path.insert(0, directory)
    # The file may lie in the project, where no __pycache__ should appear on Shepherd's account.
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(name) if "." in name else _execute(path, name)
    finally:
        sys.dont_write_bytecode = previous


def _execute(path: str, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ShepherdError(f"{path} is not a Python file.", hint="Give a path that ends in .py.")
    with open(path, "rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise InvalidValue(
                f"{path} is saved as UTF-16, which Python cannot run.", hint="Save it as UTF-8."
            )
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        if sys.modules.get(name) is module:
            del sys.modules[name]
        raise
    return module


def named(name: str, kind: type[D]) -> D:
    """The one task or tool of that bare name in this process."""
    found = [each for each in _defined if each.name == name and isinstance(each, kind)]
    if len(found) != 1:
        raise ShepherdError(
            f"{len(found)} functions here are called {name}.", hint=f"Pass the call itself: {name}(...)."
        )
    return found[0]


def already_loaded(ref: str) -> Definition:
    """For a branch from elsewhere, which must not choose what this process imports."""
    if (found := next((each for each in _defined if each.ref == ref), None)) is None:
        raise ShepherdError(
            f"This branch was imported, so its code, {ref}, is not loaded for it.",
            hint="If you trust that code, supply it, as in scope.resume(task) or --task.",
        )
    return found


def find(ref: str, file: str = "") -> Definition:
    """The task or tool that `ref` names: one defined in this process, else by importing its module."""
    name, _, qualified = ref.partition(":")
    if "<locals>" in qualified:
        if len(candidates := [each for each in _defined if each.ref == ref]) == 1:
            return candidates[0]
        problem = "it is defined inside a function"
    else:
        try:
            found: Any = load_file(file, name) if os.path.isfile(file) else importlib.import_module(name)
            for part in qualified.split("."):
                found = getattr(found, part)
            if isinstance(found, Definition):
                return found
            problem = "it is no longer a task or tool"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    raise ShepherdError(
        f"Cannot load {ref} ({problem}).", hint="Supply the code, as in scope.resume(task) or --task."
    )
