"""The reference pages, generated from the source: the public modules' `__all__`, and the commands' parsers."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from textwrap import indent
from typing import get_args

from shepherd.cli.arguments import parsers
from shepherd.cli.index import COMMANDS, GROUPS
from shepherd.trace import events

SURFACE = (Path(__file__).parent.parent / "tests" / "surface.txt").read_text().splitlines()
MODULES = ("shepherd", "shepherd.meta", "shepherd.meta.treerl", "shepherd.suites", "shepherd.training")
RESULTS = (
    "shepherd.trace.merging.diff.Diff",
    "shepherd.trace.merging.diff.Change",
    "shepherd.runtime.merging.MergeReport",
    "shepherd.runtime.compensation.UndoReport",
    "shepherd.runtime.scope.Replayed",
    "shepherd.trace.history.Divergence",
)
NOT_MADE_BY_USERS = ("Change", "Commit", "Diff", "Scope", "Task", "Tool")
BRIDGES = (
    "shepherd.bridges.harbor.ShepherdEnvironment",
    "shepherd.bridges.ray.RayExecutor",
    "shepherd.bridges.trl.TreeGRPOTrainer",
)


def pinned_members(name: str) -> list[str]:
    """The public members of a class. One that the surface does not list is internal, though it has no underscore."""
    found = []
    for line in SURFACE:
        if fields := re.fullmatch(rf"{re.escape(name)}: (.*)", line):
            found += fields[1].split()
        elif member := re.match(rf"(?:async )?{re.escape(name)}(?: \(\S+\))?\.(\w+)", line):
            found.append(member[1])
    return list(dict.fromkeys(found))


def _heading(text: str, rule: str = "=") -> str:
    return f"{text}\n{rule * len(text)}\n\n"


def _class(path: str, kind: type, members: list[str]) -> str:
    options = "   :show-inheritance:\n" if issubclass(kind, Exception) else ""
    text = f".. autoclass:: {path}{'()' if kind.__name__ in NOT_MADE_BY_USERS else ''}\n{options}\n"
    for member in members:
        value = inspect.getattr_static(kind, member, None)
        is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
        directive = (
            "automethod" if is_method else "autoproperty" if isinstance(value, property) else "autoattribute"
        )
        is_field = directive == "autoattribute"
        text += f"   .. {directive}:: {member}\n" + ("      :no-value:\n\n" if is_field else "\n")
    return text


def _module(name: str, shown: dict[type, str]) -> str:
    """`shown` has the classes that an earlier module has described, each with its name there."""
    module = import_module(name)
    text = _heading(name) + f".. module:: {name}\n\n"
    for each in sorted(module.__all__, key=str.lower):
        value, path = getattr(module, each), f"{name}.{each}"
        if inspect.isclass(value) and shown.setdefault(value, path) != path:
            text += f".. class:: {each}\n\n   This is :class:`{shown[value]}`.\n\n"
            text += "".join(f"   .. attribute:: {member}\n\n" for member in pinned_members(path))
        elif inspect.isclass(value):
            text += _class(path, value, pinned_members(path))
        elif inspect.isfunction(value):
            text += f".. autofunction:: {path}\n\n"
        elif not inspect.ismodule(value):
            text += f".. autodata:: {path}\n\n"
    return text


def _events() -> str:
    text = _heading("shepherd.events") + ".. module:: shepherd.events\n\n"
    for kind in (events.Event, events.Intent, events.Outcome, *get_args(events.AnyEvent)):
        members = pinned_members(kind.__name__) or (["kind", "replace"] if kind is events.Event else [])
        text += _class(f"shepherd.trace.events.{kind.__name__}", kind, members)
        if kind in get_args(events.AnyEvent):
            text += f"   Its `kind` is `{kind.__struct_config__.tag}`.\n\n"
    return text


def _results() -> str:
    text = (
        _heading("Results and bridges") + "A scope's methods give these, and you never make one yourself.\n\n"
    )
    for path in RESULTS:
        module, _, name = path.rpartition(".")
        kind = getattr(import_module(module), name)
        text += _class(path, kind, pinned_members(name) or list(kind.__annotations__))
    text += "Each bridge needs the extra of its module's name.\n\n"
    text += "".join(f".. autoclass:: {path}\n\n" for path in BRIDGES)
    return text + ".. autofunction:: shepherd.bridges.mini.drive\n\n"


def _commands() -> str:
    text, by_name = _heading("Commands and flags"), parsers(*COMMANDS)[1]
    for job, group in GROUPS.items():
        text += _heading(job.capitalize(), "-")
        for name in group:
            text += _heading(f"shepherd {name}", "~")
            text += f".. code-block:: text\n\n{indent(by_name[name].format_help(), '   ')}\n"
    return text


def pages() -> Iterator[tuple[str, str]]:
    """Each page's name, and its text in reStructuredText."""
    yield "commands", _commands()
    shown: dict[type, str] = {}
    for name in MODULES:
        yield name, _module(name, shown)
    yield "events", _events()
    yield "results", _results()
